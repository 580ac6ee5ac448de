// Flash attention for the sequences that have many tokens in a step, and for encoders.
//
// A block takes 128 queries that read the same cached head: consecutive tokens, with all the query
// heads of each. Pages of keys and of values stream through shared memory in turn. Where a head
// has several parts, the block needs all of them for the scores, and sums one part of the values.
#include <type_traits>

#include "cache.cuh"
#include "stage_ring.cuh"
#include "tensor_cores.cuh"

namespace backplane::cuda {
namespace {

constexpr uint32_t kThreads = kAttentionWarps * kWarpSize;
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

// Turns one row's scores into weights, and rescales what that row has summed.
template <int Pieces>
BP_DEVICE void update_softmax(Query &query, int row, Scores &scores,
                              float (&weighted)[1][Pieces][4]) {
    float highest = query.highest;
    BP_UNROLL
    for (int i = 0; i < 2 * kPagePieces; ++i) {
        highest = fmaxf(highest, scores[0][i / 2][2 * row + i % 2]);
    }
    highest = reduce_lanes<4>(highest, Highest{});

    const float shrink = two_to(query.highest - highest);
    query.highest = highest;
    query.total *= shrink;
    BP_UNROLL
    for (int i = 0; i < 2 * Pieces; ++i) {
        weighted[0][i / 2][2 * row + i % 2] *= shrink;
    }
    BP_UNROLL
    for (int i = 0; i < 2 * kPagePieces; ++i) {
        float &score = scores[0][i / 2][2 * row + i % 2];
        score = two_to(score - highest);
        query.total += score;
    }
}

// Returns whether heads have no padding, and RoPE turns all of a head or none of it.
template <int Size>
BP_DEVICE bool is_regular(const AttentionArguments &args) {
    const uint32_t pair_count = args.query_rotation.pair_count;
    return args.head_size == Size && (pair_count == 0 || 2 * pair_count == Size);
}

// Gives this lane's pair of each eight elements of a regular head, as QueryElement would.
template <int Size>
BP_DEVICE void load_regular_query(const AttentionArguments &args, const Query &query,
                                  uint32_t (&pairs)[Size / 8]) {
    const Rotation &rotation = args.query_rotation;
    const auto *floats =
        reinterpret_cast<const float2 *>(query_head(args, query.token, query.head)) + quad_lane();
    const float *angles = rotation.angles + query.token * 2 * rotation.pair_count;
    const float scale = kLog2E * args.scale * (rotation.pair_count != 0 ? rotation.scale : 1);
    const auto rounded = [&](float first, float second) {
        return checked_halves(first * scale, second * scale);
    };
    if (rotation.pair_count != 0 && rotation.pairing == BP_ROPE_HALVES) {
        BP_UNROLL
        for (int i = 0; i < Size / 16; ++i) {
            const float2 a = floats[4 * i];
            const float2 b = floats[4 * i + Size / 4];
            const float4 turns = reinterpret_cast<const float4 *>(angles)[4 * i + quad_lane()];
            pairs[i] = rounded(a.x * turns.x - b.x * turns.y, a.y * turns.z - b.y * turns.w);
            pairs[i + Size / 16] =
                rounded(a.x * turns.y + b.x * turns.x, a.y * turns.w + b.y * turns.z);
        }
        return;
    }
    BP_UNROLL
    for (int i = 0; i < Size / 8; ++i) {
        const float2 x = floats[4 * i];
        const float2 turn = rotation.pair_count != 0
                                ? reinterpret_cast<const float2 *>(angles)[4 * i + quad_lane()]
                                : float2{1, 0};
        pairs[i] = rounded(x.x * turn.x - x.y * turn.y, x.x * turn.y + x.y * turn.x);
    }
}

// Brings both queries into registers, as the tensor cores' left operand.
template <int Size>
BP_DEVICE void load_queries(const AttentionArguments &args, const Query (&queries)[2],
                            uint4 (&words)[Size / 16]) {
    if constexpr (Size == part_size(Size)) {
        if (is_regular<Size>(args)) {
            uint32_t pairs[2][Size / 8];
            load_regular_query<Size>(args, queries[0], pairs[0]);
            load_regular_query<Size>(args, queries[1], pairs[1]);
            BP_UNROLL
            for (int i = 0; i < Size / 8; i += 2) {
                words[i / 2] = {pairs[0][i], pairs[1][i], pairs[0][i + 1], pairs[1][i + 1]};
            }
            return;
        }
    }
#pragma unroll(Size > part_size(Size) ? 1 : Size / 16)
    for (int step = 0; step < Size / 16; ++step) {
        const auto pair = [&](const Query &query, uint32_t offset) {
            const uint32_t element = 16 * step + offset + 2 * quad_lane();
            const float *floats = query_head(args, query.token, query.head);
            return to_halves(QueryElement(args, query.token, element)(floats),
                             QueryElement(args, query.token, element + 1)(floats));
        };
        words[step] = {pair(queries[0], 0), pair(queries[1], 0), pair(queries[0], 8),
                       pair(queries[1], 8)};
    }
}

// In the large form of an operand, the same pairs of a slab's four runs of 32 columns lie together.
template <int Pieces>
BP_DEVICE void write_whole_slabs(const ValueForms &out, uint32_t token, uint32_t first_column,
                                 int row, float factor, const float (&weighted)[1][Pieces][4]) {
    constexpr int kRuns = Pieces < 16 ? Pieces / 4 : 4;
    using Words = std::conditional_t<kRuns == 4, uint4, uint2>;
    uint32_t *first = reinterpret_cast<uint32_t *>(out.operand) +
                      operand_word(out, token, first_column + 2 * quad_lane());
    BP_UNROLL
    for (int i = 0; i < Pieces / kRuns; ++i) {
        uint32_t pairs[kRuns];
        BP_UNROLL
        for (int run = 0; run < kRuns; ++run) {
            const float(&sums)[4] = weighted[0][i / 4 * 16 + 4 * run + i % 4];
            pairs[run] = to_halves(factor * sums[2 * row], factor * sums[2 * row + 1]);
        }
        Words words;
        memcpy(&words, pairs, sizeof words);
        *reinterpret_cast<Words *>(first + i / 4 * kSlabWords + i % 4 * 4 * kWarpSize) = words;
    }
}

template <int Pieces>
BP_DEVICE void write_row(const AttentionArguments &args, const Query &query, int row,
                         uint32_t first_element, const float (&weighted)[1][Pieces][4]) {
    const float factor =
        normalizer(args, query.head, query.highest, reduce_lanes<4>(query.total, Sum{}));
    if (!args.out.floats && args.out.rows > kMaxSmallTokens && args.head_size == args.padded_size) {
        if (query.is_real) {
            write_whole_slabs(args.out, query.token, query.head * args.head_size + first_element,
                              row, factor, weighted);
        }
        return;
    }
    const bool in_pairs = !args.out.floats && args.head_size % 2 == 0;
    BP_UNROLL
    for (int piece = 0; piece < Pieces; ++piece) {
        const uint32_t element = first_element + 8 * piece + 2 * quad_lane();
        const uint32_t column = query.head * args.head_size + element;
        const float2 pair{factor * weighted[0][piece][2 * row],
                          factor * weighted[0][piece][2 * row + 1]};
        if (!query.is_real || element >= args.head_size) {
            continue;
        }
        if (in_pairs) {
            write_operand_pair(args.out, query.token, column, pair);
        } else {
            write(args.out, query.token, column, pair.x);
            if (element + 1 < args.head_size) {
                write(args.out, query.token, column + 1, pair.y);
            }
        }
    }
}

// Grid: the parts of the cached heads; the blocks of a run; runs. The late runs, which see the
// most, go first.
template <int Size>
BP_DEVICE void attention_prefill(const AttentionArguments &args) {
    constexpr int kPart = part_size(Size);
    constexpr uint32_t kParts = Size / kPart;
    constexpr uint32_t kPageStages = kParts + 1;
    begin_kernel();
    const uint32_t head = blockIdx.x / kParts;
    const uint32_t own_part = blockIdx.x % kParts;
    const uint32_t run = gridDim.z - 1 - blockIdx.z;
    const uint32_t first_token = args.encodes ? run * kRunTokens : args.step.query_runs[2 * run];
    const uint32_t query_count =
        args.group_size * (args.encodes ? min(kRunTokens, args.out.rows - first_token)
                                        : args.step.query_runs[2 * run + 1]);
    const uint32_t first_query = blockIdx.y * kPrefillQueries;
    if (first_query >= query_count) {
        return;
    }
    const auto query_at = [&](uint32_t index) {
        const uint32_t real = min(first_query + index, query_count - 1);
        Query query{.token = first_token + real / args.group_size,
                    .head = head * args.group_size + real % args.group_size,
                    .is_real = first_query + index < query_count};
        find_visible_range(args, query);
        return query;
    };

    const Query earliest = query_at(0);
    const Query latest = query_at(kPrefillQueries - 1);
    const uint32_t first_page = earliest.oldest / kPage;
    const uint32_t page_count = latest.newest / kPage + 1 - first_page;
    const bool encodes = args.encodes;
    const CachedHead cached(args, first_token, head);
    auto ring = make_ring<kPage * kPart * sizeof(uint16_t)>(
        args.stage_count, kPageStages * page_count, [=](uint32_t index) {
            const uint32_t stage = index % kPageStages;
            const uint32_t page = first_page + index / kPageStages;
            return (encodes ? cached.page(page) : cached.keys(page * kPage)) +
                   (stage < kParts ? stage : kParts + own_part) * kPage * kPart;
        });
    ring.start();

    Query queries[2] = {query_at(16 * warp_index() + quad_index()),
                        query_at(16 * warp_index() + quad_index() + 8)};
    uint4 query_words[Size / 16];
    load_queries<Size>(args, queries, query_words);

    float weighted[1][kPart / 8][4] = {};
    for (uint32_t page = 0; page < page_count; ++page) {
        // A fresh copy that the compiler cannot see through. ptxas 13.0 takes a register for dead
        // once wgmma has read it, though the next page needs it again.
        const uint32_t zero = page * (args.stage_count / (kMaxStages + 1));
        Scores scores = {};
#pragma unroll 1 // so the queries of several parts stay in local memory
        for (uint32_t part = 0; part < kParts; ++part) {
            uint4 left[1][kPart / 16];
            BP_UNROLL
            for (int step = 0; step < kPart / 16; ++step) {
                const uint4 words = query_words[(kParts > 1 ? part * (kPart / 16) : 0) + step];
                left[0][step] = {words.x ^ zero, words.y ^ zero, words.z ^ zero, words.w ^ zero};
            }
            multiply_shared(scores, left, ring.acquire(kPageStages * page + part),
                            kPart / 8 * kCoreBytes);
            ring.release();
        }

        if (args.soft_cap != 0) {
            BP_UNROLL
            for (int i = 0; i < 4 * kPagePieces; ++i) {
                scores[0][i / 4][i % 4] = capped(args, scores[0][i / 4][i % 4]);
            }
        }
        const uint32_t page_begin = (first_page + page) * kPage;
        if (page_begin + kPage - 1 > earliest.newest || page_begin < latest.oldest) {
            mask(queries, page_begin, scores);
        }
        if (args.visible) {
            mask_by_bits(args, queries, page_begin, scores);
        }
        update_softmax(queries[0], 0, scores, weighted);
        update_softmax(queries[1], 1, scores, weighted);

        uint4 weights[1][kPage / 16];
        BP_UNROLL
        for (int step = 0; step < kPage / 16; ++step) {
            const float(&first)[4] = scores[0][2 * step];
            const float(&second)[4] = scores[0][2 * step + 1];
            weights[0][step] = {to_halves(first[0], first[1]), to_halves(first[2], first[3]),
                                to_halves(second[0], second[1]), to_halves(second[2], second[3])};
        }
        multiply_shared(weighted, weights, ring.acquire(kPageStages * page + kParts),
                        kPagePieces * kCoreBytes);
        ring.release();
    }
    write_row(args, queries[0], 0, own_part * kPart, weighted);
    write_row(args, queries[1], 1, own_part * kPart, weighted);
}

} // namespace

#define BP_ATTENTION_PREFILL(size)                                                                 \
    BP_KERNEL(attention_prefill_##size, AttentionArguments, kThreads, 1) {                         \
        attention_prefill<size>(args);                                                             \
    }

BP_ATTENTION_PREFILL(64)
BP_ATTENTION_PREFILL(128)
BP_ATTENTION_PREFILL(256)
BP_ATTENTION_PREFILL(512)

} // namespace backplane::cuda
