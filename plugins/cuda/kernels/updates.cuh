// Low-rank updates in the matmuls with few tokens, where one more launch would cost more than all
// of their arithmetic.
//
// The first blocks of a launch compute A x, and the others wait for that only when their own sums
// are complete. Blocks start in the order of their numbers, so those first ones always run. Each
// result is stored in one word with a stamp that no earlier launch used, and so needs neither a
// fence nor a flag that someone must clear.
#pragma once

#include "common.cuh"

namespace backplane::cuda {

BP_DEVICE const Expansion *expansions_of(const LinearArguments &args, const Matmul &matmul) {
    return args.updates.expansions[&matmul - args.matmuls];
}

BP_DEVICE bool is_reduction(const LinearArguments &args, const Matmul &matmul) {
    return args.updates.reduces && &matmul == args.matmuls;
}

BP_DEVICE bool is_updated(const LinearArguments &args, const Matmul &matmul) {
    return args.updates.rank != 0 &&
           (expansions_of(args, matmul)[0].rows || expansions_of(args, matmul)[1].rows);
}

// Returns how much the updates may add to a result and to its gate, where A x has this norm.
BP_DEVICE float2 update_bounds(const LinearArguments &args, const Matmul &matmul, float norm) {
    const Expansion *both = expansions_of(args, matmul);
    return {both[0].row_norm * norm, both[1].row_norm * norm};
}

BP_DEVICE bool has_column(const Expansion &expansion, uint32_t column) {
    return column >= expansion.first && column < expansion.end;
}

// Returns eight columns of a row of B, which are zero past its end and where there is no B.
BP_DEVICE uint4 load_expansion(const Updates &updates, const Expansion &expansion, uint32_t row,
                               uint32_t column) {
    return has_column(expansion, column) ? __ldg(reinterpret_cast<const uint4 *>(
                                               expansion.rows + row * updates.rank + column))
                                         : uint4{};
}

BP_DEVICE void prefetch_expansions(const LinearArguments &args, const Matmul &matmul,
                                   uint32_t row) {
    BP_UNROLL
    for (int i = 0; i < 2; ++i) {
        if (const Expansion &expansion = expansions_of(args, matmul)[i]; expansion.end != 0) {
            prefetch_near(expansion.rows + row * args.updates.rank + expansion.first);
            prefetch_near(expansion.rows + row * args.updates.rank + expansion.end - 1);
        }
    }
}

BP_DEVICE uint32_t stamp_of(const Updates &updates) {
    return *updates.step_stamp + updates.phase;
}

BP_DEVICE float mask_of(const Updates &updates, uint32_t token, uint32_t row) {
    return updates.mask ? updates.mask[token * updates.rank + row] : 1;
}

// `place` is the token or the part.
BP_DEVICE void publish_reduced(const Updates &updates, uint32_t stamp, uint32_t place, uint32_t row,
                               float sum) {
    static_cast<volatile uint64_t *>(updates.stamped)[place * updates.rank + row] =
        uint64_t{stamp} << 32 | __float_as_uint(sum);
}

// So many take seconds. A fault then ends the step with an error, and does not hang the card.
constexpr uint32_t kMaxAttempts = 1 << 24;

template <uint32_t MaxParts>
BP_DEVICE float await_reduced(const Updates &updates, uint32_t stamp, uint32_t token,
                              uint32_t row) {
    const volatile uint64_t *first = updates.stamped + token * updates.rank + row;
#pragma unroll 1
    for (uint32_t attempt = 0; attempt < kMaxAttempts; ++attempt) {
        uint64_t words[MaxParts];
        BP_UNROLL
        for (uint32_t part = 0; part < MaxParts; ++part) {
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

struct UpdateSums {
    float sums[2]; // for the matmul and for its gate
    float squares; // this lane's part of those of A x
};

// A whole warp calls it for one token, and each lane names a row.
template <uint32_t MaxParts = 1>
BP_DEVICE UpdateSums await_updates(const LinearArguments &args, const Matmul &matmul,
                                   uint32_t stamp, uint32_t token, uint32_t row) {
    const Updates &updates = args.updates;
    const Expansion *both = expansions_of(args, matmul);
    const uint32_t end = max(uint32_t{both[0].end}, uint32_t{both[1].end});
    const auto begin = [&](int i) { return both[i].end != 0 ? uint32_t{both[i].first} : end; };
    UpdateSums result{};
#pragma unroll 1
    for (uint32_t first = min(begin(0), begin(1)); first < end; first += kWarpSize) {
        uint4 eights[2][4];
        BP_UNROLL
        for (int i = 0; i < 8; ++i) {
            eights[i / 4][i % 4] = load_expansion(updates, both[i / 4], row, first + i % 4 * 8);
        }
        const uint32_t column = first + lane_index();
        const float own = column < end ? await_reduced<MaxParts>(updates, stamp, token, column) : 0;
        result.squares += own * own;
        uint32_t pairs[2][kWarpSize / 2];
        memcpy(pairs, eights, sizeof pairs);
        BP_UNROLL
        for (int eight = 0; eight < 8; ++eight) {
            if (const int i = eight / 4; has_column(both[i], first + eight % 4 * 8)) {
                BP_UNROLL
                for (int pair = eight % 4 * 4; pair < eight % 4 * 4 + 4; ++pair) {
                    const float2 weights = __half22float2(as_half2(pairs[i][pair]));
                    result.sums[i] += weights.x * __shfl_sync(kAllLanes, own, 2 * pair) +
                                      weights.y * __shfl_sync(kAllLanes, own, 2 * pair + 1);
                }
            }
        }
    }
    return result;
}

} // namespace backplane::cuda
