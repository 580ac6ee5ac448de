// How prefill attention turns the scores of a page into the weights of its values.
#pragma once

#include "cache.cuh"

namespace backplane::cuda {

constexpr int kPagePieces = kPage / 8;

// Each lane works on two queries, the tensor cores' upper and lower row.
struct Query {
    uint32_t token;
    uint32_t head;
    uint32_t oldest; // of the positions that it sees
    uint32_t newest;
    bool is_real; // or a repeat of the last one, to fill the block
    float highest = kBelowAnyScore;
    float total = 0; // this lane's part
};

using Scores = float[1][kPagePieces][4];

// Neither end falls from one token of a run to the next.
BP_DEVICE void find_visible_range(const AttentionArguments &args, Query &query) {
    const uint32_t token = query.token;
    if (args.encodes) {
        const uint32_t *starts = args.step.sequence_starts + args.step.sequences[token];
        query.oldest = max(starts[0], oldest_visible(args, token));
        query.newest = token + min(starts[1] - 1 - token, args.window - 1);
    } else {
        const uint32_t position = args.step.positions[token];
        query.oldest = oldest_visible(args, position);
        query.newest = position + (args.ahead ? static_cast<uint32_t>(args.ahead[token]) : 0);
    }
}

BP_DEVICE void mask(const Query (&queries)[2], uint32_t page_begin, Scores &scores) {
    BP_UNROLL
    for (int i = 0; i < 4 * kPagePieces; ++i) {
        const Query &query = queries[i % 4 / 2];
        const uint32_t at = page_begin + i / 4 * 8 + 2 * quad_lane() + i % 2;
        if (at > query.newest || at < query.oldest) {
            scores[0][i / 4][i % 4] = -INFINITY;
        }
    }
}

// The bits of pages past a token's own may be anything, since `mask` hides those.
BP_DEVICE void mask_by_bits(const AttentionArguments &args, const Query (&queries)[2],
                            uint32_t page_begin, Scores &scores) {
    BP_UNROLL
    for (int row = 0; row < 2; ++row) {
        const uint32_t *words = args.visible + size_t{queries[row].token} * args.visible_stride;
        const uint2 bits = reinterpret_cast<const uint2 *>(words)[page_begin / kPage];
        BP_UNROLL
        for (int i = 0; i < 2 * kPagePieces; ++i) {
            const uint32_t own = (i < kPagePieces ? bits.x : bits.y) >> 2 * quad_lane();
            if ((own >> (i / 2 % 4 * 8 + i % 2) & 1) == 0) {
                scores[0][i / 2][2 * row + i % 2] = -INFINITY;
            }
        }
    }
}

// Turns one row's scores into weights. Returns the factor for what that row has summed so far.
BP_DEVICE float update_softmax(Query &query, int row, Scores &scores) {
    float highest[2] = {query.highest, query.highest};
    BP_UNROLL
    for (int i = 0; i < 2 * kPagePieces; ++i) {
        highest[i % 2] = fmaxf(highest[i % 2], scores[0][i / 2][2 * row + i % 2]);
    }
    const float raised = reduce_lanes<4>(fmaxf(highest[0], highest[1]), Highest{});

    const float shrink = two_to(query.highest - raised);
    query.highest = raised;
    query.total *= shrink;
    BP_UNROLL
    for (int i = 0; i < 2 * kPagePieces; ++i) {
        float &score = scores[0][i / 2][2 * row + i % 2];
        score = two_to(score - raised);
        query.total += score;
    }
    return shrink;
}

// Returns those factors for both rows.
BP_DEVICE float2 weigh_page(const AttentionArguments &args, Query (&queries)[2],
                            uint32_t page_begin, bool is_partly_hidden, Scores &scores) {
    if (args.soft_cap != 0) {
        BP_UNROLL
        for (int i = 0; i < 4 * kPagePieces; ++i) {
            scores[0][i / 4][i % 4] = capped(args, scores[0][i / 4][i % 4]);
        }
    }
    if (is_partly_hidden) {
        mask(queries, page_begin, scores);
    }
    if (args.visible) {
        mask_by_bits(args, queries, page_begin, scores);
    }
    return {update_softmax(queries[0], 0, scores), update_softmax(queries[1], 1, scores)};
}

// Past the first pages, few raise the highest score of any query of a warp.
template <int Pieces>
BP_DEVICE void rescale(float2 shrink, float (&weighted)[1][Pieces][4]) {
    if (__ballot_sync(kAllLanes, shrink.x != 1 || shrink.y != 1) != 0) {
        BP_UNROLL
        for (int i = 0; i < 4 * Pieces; ++i) {
            weighted[0][i / 4][i % 4] *= i % 4 < 2 ? shrink.x : shrink.y;
        }
    }
}

using Weights = uint4[1][kPage / 16];

BP_DEVICE void round_weights(const Scores &scores, Weights &weights) {
    BP_UNROLL
    for (int step = 0; step < kPage / 16; ++step) {
        const float(&first)[4] = scores[0][2 * step];
        const float(&second)[4] = scores[0][2 * step + 1];
        weights[0][step] = {to_halves(first[0], first[1]), to_halves(first[2], first[3]),
                            to_halves(second[0], second[1]), to_halves(second[2], second[3])};
    }
}

} // namespace backplane::cuda
