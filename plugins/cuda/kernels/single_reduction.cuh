// The product A x of low-rank updates for one token; see updates.cuh.
#pragma once

#include "input_slab.cuh"

namespace backplane::cuda {

// F16 that is in registers before it is needed.
struct LoadedHalves : LaneWords<2 * kLanePairs> {
    static constexpr bool kIsQuantized = false;
    static constexpr bp_type kType = BP_TYPE_F16;

    BP_DEVICE uint32_t word(int index) const { return words[index]; }
};

// Computes one part of one tile of the A of updates. All other blocks wait for it, so its warps
// have one slab each where the card has room for so many blocks. Those others apply the norm's
// factor.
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
        slabs[0].load(tile + min(slab, args.slab_count - 1) * kSlabBytes<BP_TYPE_F16>);
        gains = load_four(row.gain, slab, 1);
    };
    uint32_t slab = part * warp_count() + warp;
    load_weights(slab);
    const uint32_t reduced_row = blockIdx.x / parts * kTileRows + warp;
    const bool publishes = warp < kTileRows && reduced_row < matmul.out.width;
    const float matrix_scale = matmul.main.range->scale;
    await_previous_kernel();
    const float mask = publishes ? mask_of(args.updates, 0, reduced_row) : 0;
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
            publish_reduced(args.updates, stamp, part, reduced_row, sum * matrix_scale * mask);
        }
    }
}

} // namespace backplane::cuda
