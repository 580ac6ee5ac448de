// Low-rank updates in the matmuls; see backplane/updates.hpp, and single_updates.cuh for one token.
//
// For several tokens an earlier launch has left A x in pieces, each for 16 rows of A and a part of
// its columns. Nothing adds up the parts, since B may as well multiply each by itself. For the same
// reason, the warps that share out the slabs of the same rows can share out the pieces.
#pragma once

#include "common.cuh"

namespace backplane::cuda {

BP_DEVICE const Expansion *expansions_of(const LinearArguments &args, const Matmul &matmul) {
    return args.updates.expansions[&matmul - args.matmuls];
}

BP_DEVICE bool has_column(const Expansion &expansion, uint32_t column) {
    return column >= expansion.first && column < expansion.end;
}

// Returns four or eight columns of a row of B, which are zero past its end and where there is no B.
template <class Words = uint4>
BP_DEVICE Words load_expansion(const Updates &updates, const Expansion &expansion, uint32_t row,
                               uint32_t column) {
    return has_column(expansion, column) ? __ldg(reinterpret_cast<const Words *>(
                                               expansion.rows + row * updates.rank + column))
                                         : Words{};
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

// Adds B times a warp's pieces to the sums of its tiles, from `first_row` on. The warp is `member`
// of so many. Bringing the pieces into the L1 cache beforehand costs more than it saves.
template <int Tiles, int Octets>
BP_DEVICE void add_updates(const LinearArguments &args, const Matmul &matmul, bool of_gate,
                           uint32_t first_row, uint32_t first_token, uint32_t member,
                           uint32_t members, float (&sums)[Tiles][Octets][4]) {
    const Updates &updates = args.updates;
    const Expansion &expansion = expansions_of(args, matmul)[of_gate];
    const uint32_t end = divide_up(expansion.end, kTileRows) * updates.parts;
#pragma unroll 1
    for (uint32_t piece = expansion.first / kTileRows * updates.parts + member; piece < end;
         piece += members) {
        const uint32_t column = piece / updates.parts * kTileRows + 4 * quad_lane();
        const ReducedOctet *octets =
            updates.reduced + piece * updates.octet_count + first_token / 8;
        const float inverse = inverse_of_power((of_gate ? matmul.gate : matmul.main).range->scale);
        const auto load = [&](uint32_t below) {
            const uint32_t row = min(first_row + below + quad_index(), matmul.out.width - 1);
            return load_expansion<uint2>(updates, expansion, row, column);
        };
        uint4 left[Tiles];
        BP_UNROLL
        for (int tile = 0; tile < Tiles; ++tile) {
            const uint2 upper = load(tile * kTileRows);
            const uint2 lower = load(tile * kTileRows + 8);
            left[tile] = {upper.x, lower.x, upper.y, lower.y};
        }
        BP_UNROLL
        for (int octet = 0; octet < Octets; ++octet) {
            const ReducedOctet &own = octets[octet];
            const uint2 right = reinterpret_cast<const uint2 *>(own.halves)[lane_index()];
            const float2 scale = reinterpret_cast<const float2 *>(own.scales)[quad_lane()];
            BP_UNROLL
            for (int tile = 0; tile < Tiles; ++tile) {
                float products[4] = {};
                multiply_add(products, left[tile], right.x, right.y);
                BP_UNROLL
                for (int i = 0; i < 4; ++i) {
                    sums[tile][octet][i] +=
                        products[i] * ((i % 2 == 0 ? scale.x : scale.y) * inverse);
                }
            }
        }
    }
}

// Returns how much the updates may add to a token's result and to its gate, where the token's input
// has this scale.
BP_DEVICE float2 update_bounds(const LinearArguments &args, const Matmul &matmul, uint32_t token,
                               float scale) {
    const Updates &updates = args.updates;
    if (updates.rank == 0) {
        return {};
    }
    const ReducedOctet *first = updates.reduced + token / 8;
    float norm = 0;
#pragma unroll 4
    for (uint32_t piece = 0; piece < divide_up(updates.rank, kTileRows) * updates.parts; ++piece) {
        norm += first[piece * updates.octet_count].scales[token % 8];
    }
    norm *= scale * kScaledBound;
    const Expansion *both = expansions_of(args, matmul);
    return {both[0].row_norm * norm, both[1].row_norm * norm};
}

} // namespace backplane::cuda
