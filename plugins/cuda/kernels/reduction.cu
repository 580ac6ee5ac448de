// The product A x of low-rank updates for several tokens; see updates.cuh.
#include "formats.cuh"
#include "updates.cuh"

namespace backplane::cuda {

// Grid: octets of tokens; parts of A's columns; tiles of A. The warps deal out the part's slabs.
BP_KERNEL(reduce_octets, ReductionArguments, kReductionWarps *kWarpSize, 1) {
    release_next_kernel();
    const Updates &updates = args.updates;
    const std::byte *tile = args.matrix.tiles + size_t{blockIdx.z} * args.matrix.tile_bytes;
    const uint32_t stride = gridDim.y * kReductionWarps;
    const uint32_t warp = warp_index();
    uint32_t index = blockIdx.y * kReductionWarps + warp;
    uint4 left[kSlabSteps];
    const auto load_weights = [&] {
        SlabOf<BP_TYPE_F16> slab;
        slab.load(tile, min(index, args.slab_count - 1), {});
        expand(slab, 0, left);
    };
    load_weights();
    for (uint32_t later = index + stride; blockIdx.x == 0 && later < args.slab_count;
         later += stride) {
        prefetch_lines(tile + later * kSlabBytes<BP_TYPE_F16>, kSlabBytes<BP_TYPE_F16>);
    }
    const float matrix_scale = args.matrix.range->scale;
    await_previous_kernel();

    // In the end a lane of the first warp has four rows for one token.
    const uint32_t token = 8 * blockIdx.x + quad_index();
    const uint32_t first_row = blockIdx.z * kTileRows + 4 * quad_lane();
    const float4 mask =
        warp == 0 && updates.mask && token < args.tokens && first_row < updates.rank
            ? *reinterpret_cast<const float4 *>(updates.mask + token * updates.rank + first_row)
            : float4{1, 1, 1, 1};

    const uint32_t *operand = reinterpret_cast<const uint32_t *>(args.operand) +
                              operand_word(args.is_small, args.slab_count, token, 32 * quad_lane());
    float sums[4] = {};
#pragma unroll 1
    while (index < args.slab_count) {
        uint32_t right[kLanePairs];
        if (const uint32_t *words = operand + index * kSlabWords; args.is_small) {
            BP_UNROLL
            for (uint32_t pair = 0; pair < kLanePairs; pair += 4) {
                const uint4 four =
                    __ldcg(reinterpret_cast<const uint4 *>(words + pair * kWarpSize));
                memcpy(right + pair, &four, sizeof four);
            }
        } else {
            BP_UNROLL
            for (uint32_t pair = 0; pair < kLanePairs; ++pair) {
                right[pair] = __ldcg(words + pair * kWarpSize);
            }
        }
        BP_UNROLL
        for (int step = 0; step < kSlabSteps; ++step) {
            multiply_add(sums, left[step], right[2 * step], right[2 * step + 1]);
        }
        index += stride;
        if (index < args.slab_count) {
            load_weights();
        }
    }

    __shared__ float4 by_warp[kReductionWarps][kWarpSize];
    BP_UNROLL
    for (int i = 0; i < 4; ++i) {
        const uint32_t place = (2 * quad_lane() + i % 2) * kTileRows + i / 2 * 8 + quad_index();
        reinterpret_cast<float *>(by_warp[warp])[place] = sums[i];
    }
    __syncthreads();
    if (warp != 0) {
        return;
    }
    float4 y = {};
    BP_UNROLL
    for (const auto &terms : by_warp) {
        const float4 term = terms[lane_index()];
        y = {y.x + term.x * mask.x, y.y + term.y * mask.y, y.z + term.z * mask.z,
             y.w + term.w * mask.w};
    }
    const float scale =
        scale_for(root(reduce_lanes<4>(y.x * y.x + y.y * y.y + y.z * y.z + y.w * y.w, Sum{})));
    const float inverse = inverse_of_power(scale);
    ReducedOctet &out =
        updates.reduced[(blockIdx.z * gridDim.y + blockIdx.y) * updates.octet_count + blockIdx.x];
    reinterpret_cast<uint2 *>(out.halves)[lane_index()] = {to_halves(y.x * inverse, y.y * inverse),
                                                           to_halves(y.z * inverse, y.w * inverse)};
    if (quad_lane() == 0) {
        out.scales[quad_index()] = scale * matrix_scale;
    }
}

} // namespace backplane::cuda
