// Choosing experts. Their scores are multiplied in f32: a router has so few rows that making an
// operand would take longer than the matmul, and rounding would decide more of the near ties.
#include "../usual_layouts.hpp"
#include "matmul.cuh"
#include "ranking.cuh"

namespace backplane::cuda {
namespace {

// Grid: blocks of tokens; `Octets` times eight rows. The warps deal out the slabs, and a norm
// divides their sums.
template <bool TakesAny, int Octets>
BP_DEVICE void score(const ScoreArguments &args) {
    constexpr uint32_t kRows = 8 * Octets;
    release_next_kernel();
    const Matmul &matmul = args.matmul;
    const RowInput &in = args.in;
    const std::byte *tile =
        tile_at(matmul.main, matmul.out.width, 0, blockIdx.y * kRows / kTileRows);
    const uint32_t slab_count = divide_up(in.width, kSlabColumns);
    const uint32_t first_token = blockIdx.x * args.block_tokens;
    const uint32_t tokens = min(args.block_tokens, matmul.out.rows - first_token);
    const uint32_t warp = warp_index();
    const uint32_t warps = blockDim.x / kWarpSize;

    const float scale = matmul.main.range->scale;

    // After the sums of a token's rows comes that of its squares.
    constexpr uint32_t kSums = kRows + 1;
    __shared__ float by_warp[kMaxScoreWarps][kScoredTokens][kSums];

    // A warp's slab of one token. The pitch spreads the lanes of a quad over the banks.
    alignas(16) __shared__ float inputs[kMaxScoreWarps][4][kWarpSize + 4];
    for (uint32_t index = warp + warps; index < slab_count; index += warps) {
        prefetch_range(tile + index * matmul.main.slab_bytes, matmul.main.slab_bytes);
    }
    if (matmul.main.bias && threadIdx.x == 0) {
        prefetch_near(matmul.main.bias + blockIdx.y * kRows);
    }
    for (uint32_t index = warp; index < slab_count; index += warps) {
        float2 weights[Octets][kLanePairs];
        with_slab_type(matmul.main.layout, [&]<class Slab>(Slab slab) {
            if constexpr (!TakesAny && !is_usual(Slab::kType)) {
                __builtin_unreachable();
            }
            slab.load(tile, index, {slab_count, matmul.main.scale_shift});
            const auto expand = [&](int first_octet) {
                BP_UNROLL
                for (int i = 0; i < Octets * kLanePairs; ++i) {
                    weights[i / kLanePairs][i % kLanePairs] =
                        exact_pair(slab, first_octet + i / kLanePairs, i % kLanePairs);
                }
            };
            if (Octets == 1 && blockIdx.y % 2 != 0) {
                expand(1);
            } else {
                expand(0);
            }
        });
        const auto load = [&](const float *row, float(&own)[4]) {
            BP_UNROLL
            for (int run = 0; run < 4; ++run) {
                const uint32_t column = index * kSlabColumns + run * kWarpSize + lane_index();
                own[run] = column < in.width ? row[column] : 0;
            }
        };
        float gains[4] = {1, 1, 1, 1};
        if (in.gain) {
            load(in.gain, gains);
        }
        await_previous_kernel();

        float x[4];
        load(in.floats + size_t{first_token} * in.width, x);
#pragma unroll 1
        for (uint32_t token = 0; token < tokens; ++token) {
            float squares = 0;
            __syncwarp();
            BP_UNROLL
            for (int run = 0; run < 4; ++run) {
                squares += x[run] * x[run];
                inputs[warp][run][lane_index()] = x[run] * gains[run];
            }
            __syncwarp();
            load(in.floats + size_t{first_token + min(token + 1, tokens - 1)} * in.width, x);

            float2 sums[Octets] = {};
            BP_UNROLL
            for (int pair = 0; pair < kLanePairs; pair += 2) {
                const float4 four =
                    reinterpret_cast<const float4 *>(inputs[warp][quad_lane()])[pair / 2];
                BP_UNROLL
                for (int octet = 0; octet < Octets; ++octet) {
                    const float2 *own = weights[octet] + pair;
                    sums[octet].x = fmaf(own[1].x, four.z, fmaf(own[0].x, four.x, sums[octet].x));
                    sums[octet].y = fmaf(own[1].y, four.w, fmaf(own[0].y, four.y, sums[octet].y));
                }
            }
            const auto keep = [&](uint32_t place, bool is_writer, float sum) {
                if (float &kept = by_warp[warp][token][place]; is_writer) {
                    kept = index == warp ? sum : kept + sum;
                }
            };
            BP_UNROLL
            for (int octet = 0; octet < Octets; ++octet) {
                keep(8 * octet + quad_index(), quad_lane() == 0,
                     reduce_lanes<4>(sums[octet].x + sums[octet].y, Sum{}));
            }
            keep(kRows, lane_index() == 0, reduce_lanes(squares, Sum{}));
        }
    }
    __syncthreads();

    const auto total = [&](uint32_t token, uint32_t place) {
        return add_up(&by_warp[0][token][place], kScoredTokens * kSums, warps, false).x;
    };
    const auto inverse_rms = [&](uint32_t token) {
        return in.gain ? rsqrtf(__fdividef(total(token, kRows), in.width) + in.epsilon) : 1;
    };
    for (uint32_t i = threadIdx.x; i < tokens * kRows; i += blockDim.x) {
        const float sum = total(i / kRows, i % kRows) * inverse_rms(i / kRows) * scale;
        const uint32_t token = first_token + i / kRows;
        const uint32_t row = blockIdx.y * kRows + i % kRows;
        if (row < matmul.out.width) {
            matmul.out.floats[size_t{token} * matmul.out.width + row] =
                with_residual(matmul, finish(matmul, row, sum, 0), residual(matmul, token, row));
        }
    }

    // The blocks deal out the slabs of the normalized rows. The last warps are idle, so they begin.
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

#define BP_SCORE(name, octets, warps)                                                              \
    BP_KERNEL(name, ScoreArguments, (warps) * kWarpSize, 1) {                                      \
        score<false, octets>(args);                                                                \
    }                                                                                              \
    BP_KERNEL(name##_any, ScoreArguments, (warps) * kWarpSize, 1) {                                \
        score<true, octets>(args);                                                                 \
    }

BP_SCORE(score_experts, 2, kMaxSmallWarps)
BP_SCORE(score_halves, 1, kMaxScoreWarps)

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
