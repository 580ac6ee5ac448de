// Top-k on the device, so that a step sends back a few numbers instead of a vocabulary. Each block
// ranks a slice of a row, and the last to finish ranks what they all found.
#include "ranking.cuh"

namespace backplane::cuda {

// Grid: rows, slices.
BP_KERNEL(top_k, TopKArguments, kRowThreads, 1) {
    begin_kernel();
    const uint32_t row = blockIdx.x;
    const uint32_t slice_count = gridDim.y;
    const auto begin = static_cast<uint32_t>(uint64_t{args.width} * blockIdx.y / slice_count);
    const auto size =
        static_cast<uint32_t>(uint64_t{args.width} * (blockIdx.y + 1) / slice_count) - begin;
    const float *in = args.in + size_t{row} * args.width + begin;
    TopKSlice *slices = args.slices + row * slice_count;

    float highest = 0;
    rank_keys<8>(
        args.count, size, [&](uint32_t i) { return make_key(in[i], begin + i); },
        [&](uint32_t rank, Key key) {
            highest = rank == 0 ? fmaxf(value_of(key), -3e38f) : highest;
            if (threadIdx.x == 0) {
                slices[blockIdx.y].keys[rank] = key;
            }
        });
    float total = 0;
    for (uint32_t i = threadIdx.x; i < size; i += blockDim.x) {
        total += __expf(in[i] - highest);
    }
    total = reduce_block(total, Sum{});
    if (threadIdx.x == 0) {
        slices[blockIdx.y].highest = highest;
        slices[blockIdx.y].total = total;
    }
    if (!is_last_to_arrive(args.arrivals + row, slice_count)) {
        return;
    }

    float *out = args.out + size_t{row} * (2 * args.count + 1);
    rank_keys<8>(
        args.count, slice_count * args.count,
        [&](uint32_t i) { return Key{__ldcg(&slices[i % slice_count].keys[i / slice_count])}; },
        [&](uint32_t rank, Key key) {
            highest = rank == 0 ? value_of(key) : highest;
            if (threadIdx.x == 0) {
                out[rank] = static_cast<float>(index_of(key));
                out[args.count + rank] = value_of(key);
                if (rank == 0 && args.choices) {
                    args.choices[row] = static_cast<int32_t>(index_of(key));
                }
            }
        });
    const TopKSlice *slice = threadIdx.x < slice_count ? &slices[threadIdx.x] : nullptr;
    total = slice ? __ldcg(&slice->total) * __expf(__ldcg(&slice->highest) - highest) : 0;
    total = reduce_block(total, Sum{});
    if (threadIdx.x == 0) {
        out[2 * args.count] = highest + logf(total);
    }
}

} // namespace backplane::cuda
