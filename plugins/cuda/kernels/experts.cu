// What surrounds a matmul with experts: bringing tokens to them and back.
#include "four_pairs.cuh"
#include "routing.cuh"

namespace backplane::cuda {
namespace {

// One warp cuts each expert's choices into batches, and turns its count into its first place.
BP_DEVICE void lay_out_batches(const SortArguments &args, uint32_t *counts) {
    const uint32_t share = divide_up(args.routing.expert_count, kWarpSize);
    const uint32_t begin = lane_index() * share;
    const uint32_t end = min(begin + share, args.routing.expert_count);
    uint32_t choices = 0;
    uint32_t batches = 0;
    for (uint32_t expert = begin; expert < end; ++expert) {
        choices += counts[expert];
        batches += divide_up(counts[expert], args.batch_size);
    }

    uint32_t place = running_sum(choices) - choices;
    const uint32_t batch_end = running_sum(batches);
    Batch *batch = args.routing.batches + batch_end - batches;
    for (uint32_t expert = begin; expert < end; ++expert) {
        const uint32_t count = counts[expert];
        for (uint32_t done = 0; done < count; done += args.batch_size) {
            *batch++ = {expert, place + done, min(args.batch_size, count - done)};
        }
        counts[expert] = place;
        place += count;
    }
    const uint32_t used = __shfl_sync(kAllLanes, batch_end, kWarpSize - 1);
    for (uint32_t index = used + lane_index(); index < args.batch_count; index += kWarpSize) {
        args.routing.batches[index] = {};
    }
}

// For a whole block. The order within an expert varies from run to run, which changes no result.
// Shared memory: a word for each expert.
BP_DEVICE void sort(const SortArguments &args) {
    auto *by_expert = reinterpret_cast<uint32_t *>(shared_memory);
    const auto for_each = [](uint32_t count, auto body) {
        for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
            body(i);
        }
        __syncthreads();
    };
    const auto take_place = [&](uint32_t choice) {
        return atomicAdd(by_expert + expert_of(args.routing, choice), 1);
    };

    for_each(args.routing.expert_count, [&](uint32_t expert) { by_expert[expert] = 0; });
    for_each(args.choice_count, take_place);
    for_each(kWarpSize, [&](uint32_t) { lay_out_batches(args, by_expert); });
    for_each(args.choice_count,
             [&](uint32_t choice) { args.routing.order[take_place(choice)] = choice; });
}

} // namespace

BP_KERNEL(sort_choices, SortArguments, kSortThreads, 1) {
    begin_kernel();
    sort(args);
}

// Makes the operand of the small matmul, which finds its rows wherever they lie. Grid: one block
// that sorts the choices, and then the rows.
BP_KERNEL(convert_inputs, GatherArguments, kMaxNormThreads, 1) {
    begin_kernel();
    if (blockIdx.x == 0) {
        sort(args.sort);
        return;
    }
    const uint32_t row = blockIdx.x - 1;
    write_operand_row(args.out, row, [&](const Place &place) {
        return FourPairs<false>(args.in + size_t{row} * args.out.width, place);
    });
}

// Makes the operand of the large matmul, with a block of tokens for each batch. Grid: eight rows of
// it, whose slabs the warps deal out. The results of rows that no choice fills are never written.
BP_KERNEL(gather_inputs, GatherArguments, kMaxGatherWarps *kWarpSize, 2) {
    begin_kernel();
    const Routing &routing = args.sort.routing;
    const uint32_t slot = 8 * blockIdx.x + quad_index();
    const Batch batch = routing.batches[slot / kBlockTokens];
    const uint32_t member = slot % kBlockTokens;
    if (member - quad_index() >= batch.count) {
        return;
    }
    const uint32_t row = input_row(routing, batch, min(member, batch.count - 1));
    const uint32_t width = args.out.width;
    const uint32_t slab_count = divide_up(width, kSlabColumns);
    const uint32_t warps = blockDim.x / kWarpSize;
    auto *words = reinterpret_cast<uint32_t *>(args.out.operand);

    float elements[2 * kLanePairs];
    const auto for_own_slabs = [&](bool loads, auto body) {
        for (uint32_t slab = warp_index(); slab < slab_count; slab += warps) {
            const uint32_t first = slab * kSlabColumns + 32 * quad_lane();
            if (loads) {
                load_lane_columns(args.in + size_t{row} * width, width, first, elements);
            }
            body(first);
        }
    };

    float squares = 0;
    for_own_slabs(true, [&](uint32_t /*first*/) {
        BP_UNROLL
        for (const float x : elements) {
            squares += x * x;
        }
    });
    __shared__ float by_warp[kMaxGatherWarps][8];
    squares = reduce_lanes<4>(squares, Sum{});
    if (quad_lane() == 0) {
        by_warp[threadIdx.x / kWarpSize][quad_index()] = squares;
    }
    __syncthreads();
    squares = 0;
    for (uint32_t warp = quad_lane(); warp < warps; warp += 4) {
        squares += by_warp[warp][quad_index()];
    }
    squares = reduce_lanes<4>(squares, Sum{});
    const float scale = scale_for(root(squares));
    const float inverse = inverse_of_power(args.is_fp8 ? scale * kFp8Divisor : scale);
    if (threadIdx.x < kWarpSize && quad_lane() == 0) { // FP8 has no infinity to pass a failure on.
        args.out.scales[slot] = squares < INFINITY ? scale : NAN;
    }
    const auto pair = [&](uint32_t i) {
        return to_halves(elements[i] * inverse, elements[i + 1] * inverse);
    };
    for_own_slabs(slab_count > warps, [&](uint32_t first) {
        if (args.is_fp8) {
            BP_UNROLL
            for (uint32_t i = 0; i < 2 * kLanePairs; i += 4) {
                words[fp8_operand_word(slab_count, slot, first + i)] = to_fp8(pair(i), pair(i + 2));
            }
            return;
        }
        BP_UNROLL
        for (uint32_t i = 0; i < 2 * kLanePairs; i += 2) {
            words[operand_word(false, slab_count, slot, first + i)] = pair(i);
        }
    });
}

// Grid: tokens; columns, eight for each thread.
BP_KERNEL(mix_results, Terms, kRowThreads, 1) {
    begin_kernel();
    const Place place = Place::at(blockIdx.y * kRowThreads + threadIdx.x, args.sums.width, false);
    add_terms<false>(args, blockIdx.x, place);
}

} // namespace backplane::cuda
