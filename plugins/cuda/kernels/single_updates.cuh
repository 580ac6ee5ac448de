// Low-rank updates in the matmuls with one token, where one more launch would cost more than all of
// their arithmetic.
//
// The first blocks of a launch compute A x, and the others wait for that only when their own sums
// are complete. Blocks start in the order of their numbers, so those first ones always run. Each
// result is stored in one word with a stamp that no earlier launch used, and so needs neither a
// fence nor a flag that someone must clear.
#pragma once

#include "input_slab.cuh"

namespace backplane::cuda {

BP_DEVICE bool is_updated(const LinearArguments &args, const Matmul &matmul) {
    return args.updates.rank != 0 &&
           (expansions_of(args, matmul)[0].rows || expansions_of(args, matmul)[1].rows);
}

BP_DEVICE uint32_t stamp_of(const Updates &updates) {
    return *updates.step_stamp + updates.phase;
}

// So many take seconds. A fault then ends the step with an error, and does not hang the card.
constexpr uint32_t kMaxAttempts = 1 << 24;

BP_DEVICE float await_reduced(const Updates &updates, uint32_t stamp, uint32_t row) {
    const volatile uint64_t *first = updates.stamped + row;
#pragma unroll 1
    for (uint32_t attempt = 0; attempt < kMaxAttempts; ++attempt) {
        uint64_t words[kMaxSingleParts];
        BP_UNROLL
        for (uint32_t part = 0; part < kMaxSingleParts; ++part) {
            words[part] = part < updates.parts ? first[part * updates.rank] : uint64_t{stamp} << 32;
        }
        bool has_all = true;
        float sum = 0;
        BP_UNROLL
        for (const uint64_t word : words) {
            has_all &= word >> 32 == stamp;
            sum += __uint_as_float(static_cast<uint32_t>(word));
        }
        if (has_all) {
            return sum;
        }
    }
    __trap();
    return 0;
}

// Returns the updates of a matmul and of its gate. A whole warp calls it, and each lane names a
// row. Half of the lanes wait for the part of A x that each of the two needs.
BP_DEVICE float2 await_updates(const LinearArguments &args, const Matmul &matmul, uint32_t row) {
    constexpr uint32_t kHalf = kWarpSize / 2;
    const Updates &updates = args.updates;
    const Expansion *both = expansions_of(args, matmul);
    const Expansion &awaited = both[lane_index() / kHalf];
    const uint32_t stamp = stamp_of(updates);
    float sums[2] = {};
#pragma unroll 1
    for (uint32_t done = 0;
         both[0].first + done < both[0].end || both[1].first + done < both[1].end; done += kHalf) {
        uint4 eights[2][2];
        BP_UNROLL
        for (int i = 0; i < 4; ++i) {
            eights[i / 2][i % 2] =
                load_expansion(updates, both[i / 2], row, both[i / 2].first + done + i % 2 * 8);
        }
        const uint32_t column = awaited.first + done + lane_index() % kHalf;
        const float own = column < awaited.end ? await_reduced(updates, stamp, column) : 0;
        uint32_t pairs[kHalf];
        memcpy(pairs, eights, sizeof pairs);
        BP_UNROLL
        for (uint32_t pair = 0; pair < kHalf; ++pair) {
            const float2 weights = __half22float2(as_half2(pairs[pair]));
            sums[2 * pair / kHalf] += weights.x * __shfl_sync(kAllLanes, own, 2 * pair) +
                                      weights.y * __shfl_sync(kAllLanes, own, 2 * pair + 1);
        }
    }
    return {sums[0], sums[1]};
}

// F16 that is in registers before it is needed.
struct LoadedHalves : LaneWords<2 * kLanePairs> {
    static constexpr bool kIsQuantized = false;
    static constexpr bp_type kType = BP_TYPE_F16;

    BP_DEVICE uint32_t word(int index) const { return words[index]; }
};

// Computes one part of one tile of the A of updates. All other blocks wait for it, so there are
// as many parts as the card has room for. Those others apply the norm's factor.
BP_DEVICE void reduce_single(const LinearArguments &args) {
    const Matmul &matmul = args.matmuls[0];
    const RowInput &row = args.row;
    const uint32_t warp = warp_index();
    const uint32_t parts = args.updates.parts;
    const uint32_t part = blockIdx.x % parts;
    const std::byte *tile = tile_at(matmul.main, matmul.out.width, 0, blockIdx.x / parts);
    const auto load_four = [&](const float *floats, uint32_t slab, float otherwise) {
        const uint32_t column = slab * kSlabColumns + 4 * lane_index();
        return floats && column < row.width ? *reinterpret_cast<const float4 *>(floats + column)
                                            : float4{otherwise, otherwise, otherwise, otherwise};
    };
    LoadedHalves slabs[1];
    float4 gains;
    const auto load_weights = [&](uint32_t slab) {
        slabs[0].load(tile + slab * kSlabBytes<BP_TYPE_F16>);
        gains = load_four(row.gain, slab, 1);
    };
    uint32_t slab = warp * parts + part;
    if (slab < args.slab_count) {
        load_weights(slab);
    }
    const uint32_t reduced_row = blockIdx.x / parts * kTileRows + warp;
    const bool publishes = warp < kTileRows && reduced_row < matmul.out.width;
    const float matrix_scale = matmul.main.range->scale;
    await_previous_kernel();
    const float mask = publishes && args.updates.mask ? args.updates.mask[reduced_row] : 1;
    const uint32_t stamp = stamp_of(args.updates);

    auto *inputs = reinterpret_cast<InputSlab *>(shared_memory);
    float sums[1][2] = {};
#pragma unroll 1
    while (slab < args.slab_count) {
        const float4 x = load_four(row.floats, slab, 0);
        convert<false>({x.x * gains.x, x.y * gains.y, x.z * gains.z, x.w * gains.w}, inputs[warp]);
        __syncwarp();
        add_floats(inputs[warp], slabs, sums);
        __syncwarp();
        slab += parts * warp_count();
        if (slab < args.slab_count) {
            load_weights(slab);
        }
    }

    // A warp's sums take the place of its input.
    const auto sums_of = [&](uint32_t whose) { return reinterpret_cast<float *>(inputs + whose); };
    sums_of(warp)[quad_index()] = reduce_lanes<4>(sums[0][0], Sum{});
    sums_of(warp)[8 + quad_index()] = reduce_lanes<4>(sums[0][1], Sum{});
    __syncthreads();
    if (publishes) {
        const float sum =
            reduce_lanes(lane_index() < warp_count() ? sums_of(lane_index())[warp] : 0, Sum{});
        if (lane_index() == 0) {
            volatile uint64_t *word = args.updates.stamped + part * args.updates.rank + reduced_row;
            *word = uint64_t{stamp} << 32 | __float_as_uint(sum * matrix_scale * mask);
        }
    }
}

} // namespace backplane::cuda
