// Choosing experts. Their scores are multiplied in f32: a router has so few rows that making an
// operand would take longer than the matmul, and rounding would decide more of the near ties.
#include "../usual_layouts.hpp"
#include "matmul.cuh"
#include "ranking.cuh"

namespace backplane::cuda {
namespace {

// Grid: blocks of tokens; tiles. The warps deal out the slabs, and a norm divides their sums.
template <bool TakesAny>
BP_DEVICE void score(const ScoreArguments &args) {
    release_next_kernel();
    const Matmul &matmul = args.matmul;
    const RowInput &in = args.in;
    const std::byte *tile = tile_at(matmul.main, matmul.out.width, 0, blockIdx.y);
    const uint32_t slab_count = divide_up(in.width, kSlabColumns);
    const uint32_t first_token = blockIdx.x * args.block_tokens;
    const uint32_t tokens = min(args.block_tokens, matmul.out.rows - first_token);
    const uint32_t warp = warp_index();
    const uint32_t warps = blockDim.x / kWarpSize;

    const float scale = matmul.main.range->scale;

    // After the sums of a token's rows comes that of its squares.
    constexpr uint32_t kSums = kTileRows + 1;
    __shared__ float by_warp[kMaxSmallWarps][kScoredTokens][kSums];
    for (uint32_t index = warp + warps; index < slab_count; index += warps) {
        prefetch_range(tile + index * matmul.main.slab_bytes, matmul.main.slab_bytes);
    }
    if (matmul.main.bias && threadIdx.x == 0) {
        prefetch_near(matmul.main.bias + blockIdx.y * kTileRows);
    }
    for (uint32_t index = warp; index < slab_count; index += warps) {
        const uint32_t first_column = index * kSlabColumns + 32 * quad_lane();
        float2 weights[2][kLanePairs];
        with_slab_type(matmul.main.layout, [&]<class Slab>(Slab slab) {
            if constexpr (!TakesAny && !is_usual(Slab::kType)) {
                __builtin_unreachable();
            }
            slab.load(tile, index, {slab_count, matmul.main.scale_shift});
            BP_UNROLL
            for (int i = 0; i < 2 * kLanePairs; ++i) {
                weights[i / kLanePairs][i % kLanePairs] =
                    exact_pair(slab, i / kLanePairs, i % kLanePairs);
            }
        });
        float x[2 * kLanePairs];
        if (in.gain) {
            load_lane_columns(in.gain, in.width, first_column, x);
            BP_UNROLL
            for (int i = 0; i < 2 * kLanePairs; ++i) {
                weights[i / kLanePairs][i % kLanePairs].x *= x[i % kLanePairs * 2];
                weights[i / kLanePairs][i % kLanePairs].y *= x[i % kLanePairs * 2 + 1];
            }
        }
        await_previous_kernel();

        for (uint32_t token = 0; token < tokens; ++token) {
            load_lane_columns(in.floats + size_t{first_token + token} * in.width, in.width,
                              first_column, x);
            const auto add_dot = [&](uint32_t place, bool is_writer, auto pair_at) {
                float2 sums = {};
                BP_UNROLL
                for (int pair = 0; pair < kLanePairs; ++pair) {
                    sums.x += pair_at(pair).x * x[2 * pair];
                    sums.y += pair_at(pair).y * x[2 * pair + 1];
                }
                const float sum = reduce_lanes<4>(sums.x + sums.y, Sum{});
                if (is_writer) {
                    float &kept = by_warp[warp][token][place];
                    kept = index == warp ? sum : kept + sum;
                }
            };
            add_dot(quad_index(), quad_lane() == 0, [&](int pair) { return weights[0][pair]; });
            add_dot(8 + quad_index(), quad_lane() == 0, [&](int pair) { return weights[1][pair]; });
            add_dot(kTileRows, lane_index() == 0,
                    [&](int pair) { return float2{x[2 * pair], x[2 * pair + 1]}; });
        }
    }
    __syncthreads();

    const auto total = [&](uint32_t token, uint32_t place) {
        return add_up(&by_warp[0][token][place], kScoredTokens * kSums, warps, false).x;
    };
    const auto inverse_rms = [&](uint32_t token) {
        return in.gain ? rsqrtf(__fdividef(total(token, kTileRows), in.width) + in.epsilon) : 1;
    };
    for (uint32_t i = threadIdx.x; i < tokens * kTileRows; i += blockDim.x) {
        const float sum = total(i / kTileRows, i % kTileRows) * inverse_rms(i / kTileRows) * scale;
        const uint32_t token = first_token + i / kTileRows;
        const uint32_t row = blockIdx.y * kTileRows + i % kTileRows;
        if (row < matmul.out.width) {
            matmul.out.floats[size_t{token} * matmul.out.width + row] =
                residual(matmul, token, row) + finish(matmul, row, sum, 0);
        }
    }

    // The tiles deal out the slabs of the normalized rows. The last warps are idle, so they begin.
    const uint32_t own_slabs = divide_up(slab_count, gridDim.y);
    for (uint32_t i = warps - 1 - warp; args.normalized && i < tokens * own_slabs; i += warps) {
        const uint32_t first = (blockIdx.y * own_slabs + i / tokens) * kSlabColumns + lane_index();
        const size_t row_start = size_t{first_token + i % tokens} * in.width;
        float gained[kSlabColumns / kWarpSize];
        BP_UNROLL
        for (uint32_t j = 0; j < kSlabColumns / kWarpSize; ++j) {
            const uint32_t column = min(first + j * kWarpSize, in.width - 1);
            gained[j] = in.floats[row_start + column] * in.gain[column];
        }
        const float inverse = inverse_rms(i % tokens);
        BP_UNROLL
        for (uint32_t j = 0; j < kSlabColumns / kWarpSize; ++j) {
            if (first + j * kWarpSize < in.width) {
                args.normalized[row_start + first + j * kWarpSize] = gained[j] * inverse;
            }
        }
    }
}

// Returns the keys of the experts that a warp chooses, best first. An expert whose key is 0 is out.
BP_DEVICE const Key *choose_experts(const RouteArguments &args, auto key_at) {
    __shared__ Key winners[BP_MAX_TOP_K];
    rank_keys<4>(args.chosen, args.expert_count, key_at, [&](uint32_t rank, Key key) {
        if (threadIdx.x == 0) {
            winners[rank] = key;
        }
    });
    __syncwarp();
    return winners;
}

// An expert's share is its weight over `total`.
BP_DEVICE void write_route(const RouteArguments &args, const Key *winners, auto weight_of,
                           float total) {
    float *route = args.routes + size_t{blockIdx.x} * 2 * args.chosen;
    for (uint32_t rank = threadIdx.x; rank < args.chosen; rank += kWarpSize) {
        const uint32_t expert = index_of(winners[rank]);
        route[rank] = static_cast<float>(expert);
        route[args.chosen + rank] =
            __fdividef(weight_of(winners[rank]), total) * (args.factors ? args.factors[expert] : 1);
    }
}

BP_DEVICE float warp_sum(uint32_t count, auto term) {
    float total = 0;
    for (uint32_t i = threadIdx.x; i < count; i += kWarpSize) {
        total += term(i);
    }
    return reduce_lanes(total, Sum{});
}

BP_DEVICE void write_softmax_route(const RouteArguments &args, const float *scores,
                                   const Key *winners) {
    const float highest = value_of(winners[0]);
    const auto weight_of = [&](Key key) { return __expf(value_of(key) - highest); };
    write_route(args, winners, weight_of,
                warp_sum(args.shares_among_all ? args.expert_count : args.chosen, [&](uint32_t i) {
                    return args.shares_among_all ? __expf(scores[i] - highest)
                                                 : weight_of(winners[i]);
                }));
}

// Returns whether each group is chosen.
BP_DEVICE const bool *choose_groups(const RouteArguments &args, const float *ranks) {
    __shared__ Key group_keys[kMaxExpertGroups];
    __shared__ bool is_chosen[kMaxExpertGroups];
    const uint32_t size = args.expert_count / args.group_count;
    for (uint32_t group = 0; group < args.group_count; ++group) {
        const auto best_below = [&](Key limit) {
            Key best = 0;
            for (uint32_t i = threadIdx.x; i < size; i += kWarpSize) {
                const Key key = make_key(ranks[group * size + i], i);
                best = key < limit ? max(best, key) : best;
            }
            return reduce_warp(best, Highest{});
        };
        const Key best = best_below(~Key{0});
        const float second = args.by_sigmoid ? value_of(best_below(best)) : 0;
        group_keys[group] = make_key(value_of(best) + second, group);
    }
    __syncwarp();
    for (uint32_t group = threadIdx.x; group < args.group_count; group += kWarpSize) {
        uint32_t better = 0;
        for (uint32_t other = 0; other < args.group_count; ++other) {
            better += group_keys[other] > group_keys[group];
        }
        is_chosen[group] = better < args.chosen_groups;
    }
    __syncwarp();
    return is_chosen;
}

} // namespace

BP_KERNEL(score_experts, ScoreArguments, kMaxSmallWarps *kWarpSize, 1) {
    score<false>(args);
}
BP_KERNEL(score_experts_any, ScoreArguments, kMaxSmallWarps *kWarpSize, 1) {
    score<true>(args);
}

// Grid: tokens, a warp each.
BP_KERNEL(route, RouteArguments, kWarpSize, 1) {
    begin_kernel();
    const float *scores = args.scores + size_t{blockIdx.x} * args.expert_count;
    write_softmax_route(args, scores,
                        choose_experts(args, [&](uint32_t i) { return make_key(scores[i], i); }));
}

// The same with the sigmoid or with groups. Shared memory: a float for each expert.
BP_KERNEL(route_general, RouteArguments, kWarpSize, 1) {
    begin_kernel();
    const float *scores = args.scores + size_t{blockIdx.x} * args.expert_count;
    auto *ranks = reinterpret_cast<float *>(shared_memory);
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < args.expert_count; i += kWarpSize) {
        ranks[i] = (args.by_sigmoid ? sigmoid(scores[i]) : scores[i]) +
                   (args.choice_biases ? args.choice_biases[i] : 0);
    }
    __syncwarp();
    const bool *is_chosen = args.group_count != 0 ? choose_groups(args, ranks) : nullptr;
    const uint32_t group_size = args.expert_count / max(args.group_count, 1U);
    const Key *winners = choose_experts(args, [&](uint32_t i) {
        return !is_chosen || is_chosen[i / group_size] ? make_key(ranks[i], i) : 0;
    });
    if (!args.by_sigmoid) {
        write_softmax_route(args, scores, winners);
        return;
    }
    const auto weight_of = [&](Key key) { return sigmoid(scores[index_of(key)]); };
    const float total =
        warp_sum(args.chosen, [&](uint32_t rank) { return weight_of(winners[rank]); });
    write_route(args, winners, weight_of, args.shares_among_all ? 1 : fmaxf(total, 0x1p-126f));
}

} // namespace backplane::cuda
