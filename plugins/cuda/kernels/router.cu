// Choosing experts. Their scores are multiplied in f32: a router has so few rows that making an
// operand would take longer than the matmul, and rounding would decide more of the near ties.
#include "matmul.cuh"
#include "ranking.cuh"

namespace backplane::cuda {

// Grid: blocks of tokens; tiles. The warps deal out the slabs.
BP_KERNEL(score_experts, ScoreArguments, kMaxSmallWarps *kWarpSize, 1) {
    release_next_kernel();
    const Matmul &matmul = args.matmul;
    const std::byte *tile = tile_at(matmul.main, matmul.out.width, 0, blockIdx.y);
    const uint32_t slab_count = divide_up(args.width, kSlabColumns);
    const uint32_t first_token = blockIdx.x * args.block_tokens;
    const uint32_t tokens = min(args.block_tokens, matmul.out.rows - first_token);
    const uint32_t warp = warp_index();
    const uint32_t warps = blockDim.x / kWarpSize;

    const float scale = matmul.main.range->scale;

    __shared__ float by_warp[kMaxSmallWarps][kScoredTokens][kTileRows];
    for (uint32_t index = warp; index < slab_count; index += warps) {
        float2 weights[2][kLanePairs];
        with_slab_type(matmul.main.type, [&]<class Slab>(Slab slab) {
            slab.load(tile, index, slab_count);
            BP_UNROLL
            for (int i = 0; i < 2 * kLanePairs; ++i) {
                weights[i / kLanePairs][i % kLanePairs] =
                    exact_pair(slab, i / kLanePairs, i % kLanePairs);
            }
        });
        await_previous_kernel();

        for (uint32_t token = 0; token < tokens; ++token) {
            float x[2 * kLanePairs];
            load_lane_columns(args.in + size_t{first_token + token} * args.width, args.width,
                              index * kSlabColumns + 32 * quad_lane(), x);
            BP_UNROLL
            for (int row = 0; row < 2; ++row) {
                float sum = 0;
                BP_UNROLL
                for (int pair = 0; pair < kLanePairs; ++pair) {
                    sum +=
                        weights[row][pair].x * x[2 * pair] + weights[row][pair].y * x[2 * pair + 1];
                }
                sum = reduce_lanes<4>(sum, Sum{});
                if (quad_lane() == 0) {
                    float &kept = by_warp[warp][token][8 * row + quad_index()];
                    kept = index == warp ? sum : kept + sum;
                }
            }
        }
    }
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < tokens * kTileRows; i += blockDim.x) {
        const float sum = add_up(&by_warp[0][0][0] + i, kScoredTokens * kTileRows, warps, false).x;
        const uint32_t token = first_token + i / kTileRows;
        const uint32_t row = blockIdx.y * kTileRows + i % kTileRows;
        if (row < matmul.out.width) {
            matmul.out.floats[size_t{token} * matmul.out.width + row] =
                residual(matmul, token, row) + finish(matmul, row, sum * scale, 0);
        }
    }
}

// Grid: tokens, a warp each.
BP_KERNEL(route, RouteArguments, kWarpSize, 1) {
    begin_kernel();
    const float *scores = args.scores + size_t{blockIdx.x} * args.expert_count;
    __shared__ Key winners[BP_MAX_TOP_K];
    rank_keys<4>(
        args.chosen, args.expert_count, [&](uint32_t i) { return make_key(scores[i], i); },
        [&](uint32_t rank, Key key) {
            if (threadIdx.x == 0) {
                winners[rank] = key;
            }
        });
    __syncwarp();

    const float highest = value_of(winners[0]);
    float total = 0;
    const uint32_t count = args.shares_among_all ? args.expert_count : args.chosen;
    for (uint32_t i = threadIdx.x; i < count; i += kWarpSize) {
        total += __expf((args.shares_among_all ? scores[i] : value_of(winners[i])) - highest);
    }
    total = reduce_lanes(total, Sum{});

    float *route = args.routes + size_t{blockIdx.x} * 2 * args.chosen;
    for (uint32_t rank = threadIdx.x; rank < args.chosen; rank += kWarpSize) {
        const uint32_t expert = index_of(winners[rank]);
        route[rank] = static_cast<float>(expert);
        route[args.chosen + rank] = __fdividef(__expf(value_of(winners[rank]) - highest), total) *
                                    (args.factors ? args.factors[expert] : 1);
    }
}

} // namespace backplane::cuda
