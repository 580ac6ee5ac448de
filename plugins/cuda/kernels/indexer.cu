// The indexer of sparse attention: it scores the blocks of a token's context, and chooses the best.
#include "latent.cuh"

namespace backplane::cuda {
namespace {

BP_DEVICE uint32_t complete_blocks(const StepArrays &step, uint32_t token, uint32_t block_size) {
    return (step.positions[token] + 1) / block_size;
}

// The sum over the threads before this one.
BP_DEVICE uint32_t sum_before(uint32_t count) {
    __shared__ uint32_t by_warp[kWarpSize];
    const uint32_t in_warp = running_sum(count);
    __syncthreads();
    if (lane_index() == kWarpSize - 1) {
        by_warp[threadIdx.x / kWarpSize] = in_warp;
    }
    __syncthreads();
    const uint32_t earlier = lane_index() < threadIdx.x / kWarpSize ? by_warp[lane_index()] : 0;
    return __shfl_sync(kAllLanes, running_sum(earlier), kWarpSize - 1) + in_warp - count;
}

// The chosen keys are those above `key`, and the first `ties` that equal it.
struct Cut {
    uint32_t key;
    uint32_t ties;
};

// Finds the cut a byte at a time, from the highest.
BP_DEVICE Cut find_cut(const uint32_t *keys, uint32_t size, uint32_t wanted) {
    constexpr uint32_t kBins = 256;
    __shared__ uint32_t bins[kBins];
    __shared__ Cut found;
    Cut cut{0, wanted};
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < kBins) {
            bins[threadIdx.x] = 0;
        }
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < size; i += blockDim.x) {
            if (const uint32_t bin = (keys[i] ^ cut.key) >> shift; bin < kBins) {
                atomicAdd(bins + bin, 1);
            }
        }
        __syncthreads();
        const uint32_t bin = kBins - 1 - threadIdx.x;
        const uint32_t own = threadIdx.x < kBins ? bins[bin] : 0;
        const uint32_t above = sum_before(own);
        if (above < cut.ties && cut.ties <= above + own) {
            found = {cut.key | bin << shift, cut.ties - above};
        }
        __syncthreads();
        cut = found;
    }
    return cut;
}

} // namespace

// Grid: tokens; shares of the blocks, a thread for each. Shared memory: the token's queries.
BP_KERNEL(score_blocks, IndexerArguments, kRowThreads, 1) {
    constexpr int kHeads = 4; // that share a pass over the key
    begin_kernel();
    const uint32_t token = args.first_token + blockIdx.x;
    const uint32_t complete = complete_blocks(args.step, token, args.block_size);
    if (complete <= args.count || blockIdx.y * kRowThreads >= complete) {
        return;
    }
    const uint32_t size = args.cache.width;
    auto *queries = reinterpret_cast<float *>(shared_memory);
    for (uint32_t i = threadIdx.x; i < args.head_count * size; i += kRowThreads) {
        queries[i] = args.queries[size_t{token} * args.head_count * size + i];
    }
    __syncthreads();

    const LatentRows rows(args.step, args.cache, token);
    for (uint32_t block = blockIdx.y * kRowThreads + threadIdx.x; block < complete;
         block += gridDim.y * kRowThreads) {
        const auto *key =
            reinterpret_cast<const uint4 *>(rows.at((block + 1) * args.block_size - 1));
        float score = 0;
        for (uint32_t first_head = 0; first_head < args.head_count; first_head += kHeads) {
            float dots[kHeads] = {};
#pragma unroll 2
            for (uint32_t column = 0; column < size; column += 8) {
                const uint4 words = key[column / 8];
                const float2 x[] = {
                    __half22float2(as_half2(words.x)), __half22float2(as_half2(words.y)),
                    __half22float2(as_half2(words.z)), __half22float2(as_half2(words.w))};
                BP_UNROLL
                for (int i = 0; i < 2 * kHeads; ++i) {
                    const uint32_t head = min(first_head + i / 2, args.head_count - 1);
                    const float4 q =
                        reinterpret_cast<const float4 *>(queries + head * size + column)[i % 2];
                    const float2 *four = x + i % 2 * 2;
                    dots[i / 2] +=
                        q.x * four[0].x + q.y * four[0].y + q.z * four[1].x + q.w * four[1].y;
                }
            }
            BP_UNROLL
            for (int i = 0; i < kHeads; ++i) {
                score += first_head + i < args.head_count && dots[i] > 0 ? dots[i] : 0;
            }
        }
        args.scores[size_t{blockIdx.x} * args.score_stride + block] = score;
    }
}

// Grid: tokens. No score is negative, so they order as their bits do.
BP_KERNEL(choose_blocks, IndexerArguments, kIndexerThreads, 1) {
    begin_kernel();
    const uint32_t token = args.first_token + blockIdx.x;
    const uint32_t complete = complete_blocks(args.step, token, args.block_size);
    float *out = args.out + size_t{token} * args.count;
    if (complete <= args.count) {
        for (uint32_t i = threadIdx.x; i < args.count; i += kIndexerThreads) {
            out[i] = i < complete ? static_cast<float>(i) : -1;
        }
        return;
    }
    const auto *keys =
        reinterpret_cast<const uint32_t *>(args.scores) + size_t{blockIdx.x} * args.score_stride;
    const Cut cut = find_cut(keys, complete, args.count);

    // Each thread lists the chosen ones of a run of blocks.
    const uint32_t share = divide_up(complete, kIndexerThreads);
    const uint32_t begin = threadIdx.x * share;
    const uint32_t end = min(begin + share, complete);
    uint32_t above = 0;
    uint32_t ties = 0;
    for (uint32_t block = begin; block < end; ++block) {
        above += keys[block] > cut.key;
        ties += keys[block] == cut.key;
    }
    ties = sum_before(ties);
    out += sum_before(above) + min(ties, cut.ties);
    for (uint32_t block = begin; block < end; ++block) {
        if (keys[block] > cut.key || (keys[block] == cut.key && ties++ < cut.ties)) {
            *out++ = static_cast<float>(block);
        }
    }
}

// Grid: tokens. It writes the bits of all pages up to the token's own.
BP_KERNEL(mark_blocks, MarkArguments, kRowThreads, 1) {
    begin_kernel();
    const size_t token = blockIdx.x;
    uint32_t *words = args.visible + token * args.stride;
    const uint32_t tail = complete_blocks(args.step, blockIdx.x, args.block_size) * args.block_size;
    const uint32_t end = (args.step.positions[token] / kPage + 1) * kPage;
    for (uint32_t first = 32 * threadIdx.x; first < end; first += 32 * kRowThreads) {
        words[first / 32] = first >= tail ? ~0U : tail - first < 32 ? ~0U << (tail - first) : 0;
    }
    __syncthreads();
    const uint32_t bits = args.block_size < 32 ? (1U << args.block_size) - 1 : ~0U;
    for (uint32_t i = threadIdx.x; i < args.count; i += kRowThreads) {
        const float block = args.lists[token * args.count + i];
        if (block >= 0 && block * args.block_size < tail) {
            const uint32_t begin = static_cast<uint32_t>(block) * args.block_size;
            for (uint32_t first = begin; first < begin + args.block_size; first += 32) {
                atomicOr(words + first / 32, bits << first % 32);
            }
        }
    }
}

} // namespace backplane::cuda
