// What surrounds a matmul with experts: bringing tokens to them and back.
#include "operand.cuh"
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
    Batch *batch = args.routing.batches + running_sum(batches) - batches;
    for (uint32_t expert = begin; expert < end; ++expert) {
        const uint32_t count = counts[expert];
        for (uint32_t done = 0; done < count; done += args.batch_size) {
            *batch++ = {expert, place + done, min(args.batch_size, count - done)};
        }
        counts[expert] = place;
        place += count;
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
    for_each(args.batch_count, [&](uint32_t index) { args.routing.batches[index] = {}; });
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

// Grid: eight rows of the operand, whose slabs the warps deal out. The results of rows that no
// choice fills are never written. Where the rows do not depend on the batches, one more block
// sorts the choices.
BP_KERNEL(gather_inputs, GatherArguments, kMaxGatherWarps *kWarpSize, 2) {
    begin_kernel();
    if (!args.by_batch && blockIdx.x == gridDim.x - 1) {
        sort(args.sort);
        return;
    }
    const Routing &routing = args.sort.routing;
    const uint32_t slot = 8 * blockIdx.x + quad_index();
    const Batch batch =
        args.by_batch ? routing.batches[slot / kBlockTokens] : Batch{.count = args.rows};
    const uint32_t member = args.by_batch ? slot % kBlockTokens : slot;
    if (member - quad_index() >= batch.count) {
        return;
    }
    const uint32_t real_member = min(member, batch.count - 1);
    const uint32_t row = args.by_batch ? input_row(routing, batch, real_member) : real_member;
    const uint32_t slab_count = divide_up(args.width, kSlabColumns);
    const uint32_t warps = blockDim.x / kWarpSize;

    float elements[2 * kLanePairs];
    const auto for_own_slabs = [&](bool loads, auto body) {
        for (uint32_t slab = warp_index(); slab < slab_count; slab += warps) {
            const uint32_t first = slab * kSlabColumns + 32 * quad_lane();
            if (loads) {
                load_lane_columns(args.in + size_t{row} * args.width, args.width, first, elements);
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
    const float scale = scale_for(root(reduce_lanes<4>(squares, Sum{})));
    const float inverse = inverse_of_power(scale);
    if (threadIdx.x < kWarpSize && quad_lane() == 0) {
        args.scales[slot] = scale;
    }
    for_own_slabs(slab_count > warps, [&](uint32_t first) {
        BP_UNROLL
        for (uint32_t i = 0; i < 2 * kLanePairs; i += 2) {
            args.operand[operand_word(!args.by_batch, slab_count, slot, first + i)] =
                to_halves(elements[i] * inverse, elements[i + 1] * inverse);
        }
    });
}

// Grid: tokens, and columns a thread each.
BP_KERNEL(mix_results, MixArguments, kRowThreads, 1) {
    begin_kernel();
    const size_t token = blockIdx.x;
    const uint32_t column = blockIdx.y * kRowThreads + threadIdx.x;
    const uint32_t chosen = args.routing.chosen;
    const uint32_t width = args.out.width;
    if (column >= width) {
        return;
    }
    float sum = args.residual ? args.residual[token * width + column] : 0;
#pragma unroll 4
    for (uint32_t rank = 0; rank < chosen; ++rank) {
        sum += share_of(args.routing, blockIdx.x, rank) *
               args.results[(token * chosen + rank) * width + column];
    }
    args.out.floats[token * width + column] = sum;
}

} // namespace backplane::cuda
