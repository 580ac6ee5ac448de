// A matmul for each head. The matrices are small, so no operand is made: a warp reads the floats of
// eight tokens itself, and scales each slab of each token into the range of f16.
#include "../latent_arguments.hpp"
#include "matmul.cuh"

namespace backplane::cuda {
namespace {

// Grid: warps, each with eight tokens and `Tiles` tiles; heads. The warps of a block share their
// tiles where there are enough tokens.
template <int Tiles>
BP_DEVICE void head_matmul(const HeadMatmulArguments &args) {
    using Slab = FloatSlab<BP_TYPE_F16, FloatLoads::kCached>;
    release_next_kernel();
    const uint32_t head = blockIdx.y;
    const uint32_t index = blockIdx.x * kHeadMatmulWarps + warp_index();
    const uint32_t octets = divide_up(args.tokens, 8);
    const uint32_t first_token = index % octets * 8;
    const uint32_t first_tile = index / octets * Tiles;
    const uint32_t slab_count = divide_up(args.columns, kSlabColumns);
    if (first_tile * kTileRows >= args.rows) {
        return;
    }
    if constexpr (Tiles == 1) {
        prefetch_lines(tile_at(args.matrices, args.rows, head, first_tile),
                       args.matrices.tile_bytes);
    }
    await_previous_kernel();

    const size_t token = min(first_token + quad_index(), args.tokens - 1);
    const float *in = args.in + (token * gridDim.y + head) * args.columns;
    float sums[Tiles][4] = {};
#pragma unroll 2
    for (uint32_t slab = 0; slab < slab_count; ++slab) {
        float x[2 * kLanePairs];
        load_lane_columns(in, args.columns, slab * kSlabColumns + 32 * quad_lane(), x);
        float highest = 0;
        BP_UNROLL
        for (const float element : x) {
            highest = fmaxf(highest, fabsf(element));
        }
        const float scale = scale_for(reduce_lanes<4>(highest, Highest{}));
        uint32_t right[kLanePairs];
        BP_UNROLL
        for (uint32_t pair = 0; pair < kLanePairs; ++pair) {
            right[pair] = to_halves(x[2 * pair] * inverse_of_power(scale),
                                    x[2 * pair + 1] * inverse_of_power(scale));
        }
        const float scales[] = {__shfl_sync(kAllLanes, scale, 8 * quad_lane()),
                                __shfl_sync(kAllLanes, scale, 8 * quad_lane() + 4)};
        BP_UNROLL
        for (int tile = 0; tile < Tiles; ++tile) {
            Slab weights;
            weights.load(tile_at(args.matrices, args.rows, head, first_tile + tile), slab, {});
            float unscaled[4] = {};
            BP_UNROLL
            for (int step = 0; step < kSlabSteps; ++step) {
                multiply_add(unscaled, fragment(weights, step), right[2 * step],
                             right[2 * step + 1]);
            }
            BP_UNROLL
            for (int i = 0; i < 4; ++i) {
                sums[tile][i] += unscaled[i] * scales[i % 2];
            }
        }
    }
    BP_UNROLL
    for (int i = 0; i < 4 * Tiles; ++i) {
        const size_t own_token = first_token + 2 * quad_lane() + i % 2;
        const uint32_t row = first_tile * kTileRows + i / 2 * 8 + quad_index();
        if (own_token < args.tokens && row < args.rows) {
            args.out[(own_token * gridDim.y + head) * args.rows + row] = sums[i / 4][i % 4];
        }
    }
}

} // namespace

// Named for the rows of a warp.
BP_KERNEL(head_matmul_16, HeadMatmulArguments, kHeadMatmulWarps *kWarpSize, 1) {
    head_matmul<1>(args);
}
BP_KERNEL(head_matmul_64, HeadMatmulArguments, kHeadMatmulWarps *kWarpSize, 1) {
    head_matmul<4>(args);
}

} // namespace backplane::cuda
