// Flash attention for the sequences that have many tokens in a step, and for encoders.
//
// A block takes 128 queries that read the same cached head: consecutive tokens, with all the query
// heads of each. Pages of keys and of values stream through shared memory in turn. Where a head
// has several parts, the block needs all of them for the scores, and sums one part of the values.
// Where a short prompt follows a long context, several blocks split its pages.
#include <type_traits>

#include "page_softmax.cuh"
#include "partials.cuh"
#include "stage_ring.cuh"
#include "tensor_cores.cuh"

namespace backplane::cuda {
namespace {

constexpr uint32_t kThreads = kAttentionWarps * kWarpSize;

// Hopper's tensor cores can sum one page's values while the warps weigh the next page's scores.
// That takes more registers than large heads leave.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kLargestOverlappedHead = kLargestWholePage;
#else
constexpr int kLargestOverlappedHead = 0;
#endif

// A stage of the ring is then a whole page.
template <int Size, class Ring>
BP_DEVICE void attend_overlapped(Ring &ring, uint32_t page_count, auto copy_queries, auto weigh,
                                 float (&weighted)[1][Size / 8][4]) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    constexpr uint32_t kLag = 3;
    constexpr uint32_t kKeyBytes = kPage * Size * sizeof(uint16_t);
    Weights weights;
    uint4 left[1][Size / 16];
    uint32_t keys = ring.template acquire<kLag>(0);
    {
        Scores scores = {};
        copy_queries(0, 0, left);
        multiply_shared(scores, left, keys, Size / 8 * kCoreBytes);
        weigh(0, scores);
        round_weights(scores, weights);
    }
#pragma unroll 1
    for (uint32_t page = 1; page < page_count; ++page) {
        Scores scores = {};
        copy_queries(page, 0, left);
        const uint32_t values = keys + kKeyBytes;
        keys = ring.template acquire<kLag>(page, 1);
        pin(scores);
        pin(weighted);
        start_matmuls<kPagePieces>(scores[0], left[0], keys, Size / 8 * kCoreBytes);
        start_matmuls<Size / 8>(weighted[0], weights[0], values, kPagePieces * kCoreBytes);
        await_matmuls<1>();
        pin(scores);
        const float2 shrink = weigh(page, scores);
        pin(scores);
        await_matmuls<0>();
        pin(weighted);
        ring.release();
        rescale(shrink, weighted);
        round_weights(scores, weights);
    }
    multiply_shared(weighted, weights, keys + kKeyBytes, kPagePieces * kCoreBytes);
#endif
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
    if (!args.out.floats && !args.out.is_small && args.head_size == args.padded_size) {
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

// The queries of a block, which is the one with this number in its run.
class BlockQueries {
public:
    // The late runs, which see the most, go first.
    BP_DEVICE BlockQueries(const AttentionArguments &args, uint32_t head, uint32_t block)
        : args_(args), head_(head), first_(block * kPrefillQueries) {
        const uint32_t run = gridDim.z - 1 - blockIdx.z;
        first_token_ = args.encodes ? run * kRunTokens : args.step.query_runs[2 * run];
        count_ = args.group_size * (args.encodes ? min(kRunTokens, args.out.rows - first_token_)
                                                 : args.step.query_runs[2 * run + 1]);
    }

    BP_DEVICE uint32_t first_token() const { return first_token_; }
    BP_DEVICE bool has(uint32_t index) const { return first_ + index < count_; }

    BP_DEVICE Query operator[](uint32_t index) const {
        const uint32_t real = min(first_ + index, count_ - 1);
        Query query{.token = first_token_ + real / args_.group_size,
                    .head = head_ * args_.group_size + real % args_.group_size,
                    .is_real = has(index)};
        find_visible_range(args_, query);
        return query;
    }

private:
    const AttentionArguments &args_;
    uint32_t head_;
    uint32_t first_;
    uint32_t first_token_;
    uint32_t count_; // of the run
};

// Returns the first of the splits of a block's query.
template <int Part>
BP_DEVICE Partial<Part> *partials_of(const AttentionArguments &args, uint32_t block,
                                     uint32_t index) {
    const uint32_t number = (blockIdx.z * args.run_blocks + block) * gridDim.x + blockIdx.x;
    return reinterpret_cast<Partial<Part> *>(args.partials) +
           (number * kPrefillQueries + index) * args.split_count;
}

template <int Part>
BP_DEVICE void write_partial(const Query &query, int row, const float (&weighted)[1][Part / 8][4],
                             Partial<Part> &partial) {
    const float total = reduce_lanes<4>(query.total, Sum{});
    if (!query.is_real) {
        return;
    }
    BP_UNROLL
    for (int piece = 0; piece < Part / 8; ++piece) {
        reinterpret_cast<float2 *>(partial.weighted)[4 * piece + quad_lane()] = {
            weighted[0][piece][2 * row], weighted[0][piece][2 * row + 1]};
    }
    partial.highest = query.highest;
    partial.total = total;
}

// Grid: the parts of the cached heads; the blocks of a run, again for each split; runs.
template <int Size>
BP_DEVICE void attention_prefill(const AttentionArguments &args) {
    constexpr int kPart = part_size(Size);
    constexpr uint32_t kParts = Size / kPart;
    constexpr bool kOverlaps = Size <= kLargestOverlappedHead;
    constexpr uint32_t kPageStages = kOverlaps ? 1 : kParts + 1;
    release_next_kernel();
    if (args.ahead) {
        await_previous_kernel(); // The pages are not known before.
    }
    const uint32_t head = blockIdx.x / kParts;
    const uint32_t own_part = blockIdx.x % kParts;
    const BlockQueries block(args, head, blockIdx.y % args.run_blocks);
    if (!block.has(0)) {
        return;
    }

    const Query earliest = block[0];
    const Query latest = block[kPrefillQueries - 1];
    const auto start_of = [&](uint32_t split) {
        const uint32_t first = earliest.oldest / kPage;
        return first + (latest.newest / kPage + 1 - first) * split / args.split_count;
    };
    const uint32_t first_page = start_of(blockIdx.y / args.run_blocks);
    const uint32_t page_count = start_of(blockIdx.y / args.run_blocks + 1) - first_page;
    const bool encodes = args.encodes;
    const CachedHead cached(args, block.first_token(), head);
    auto ring = make_ring<(kOverlaps ? 2 : 1) * kPage * kPart * sizeof(uint16_t)>(
        args.stage_count, kPageStages * page_count, [=](uint32_t index) {
            const uint32_t stage = index % kPageStages;
            const uint32_t page = first_page + index / kPageStages;
            return (encodes ? cached.page(page) : cached.keys(page * kPage)) +
                   (stage < kParts ? stage : kParts + own_part) * kPage * kPart;
        });
    await_previous_kernel();
    ring.start();

    Query queries[2] = {block[16 * warp_index() + quad_index()],
                        block[16 * warp_index() + quad_index() + 8]};
    uint4 query_words[Size / 16];
    load_queries<Size>(args, queries, query_words);

    // A fresh copy that the compiler cannot see through. ptxas 13.0 takes a register for dead once
    // wgmma has read it, though the next page needs it again.
    const auto copy_queries = [&](uint32_t page, uint32_t part, uint4(&left)[1][kPart / 16]) {
        const uint32_t zero = (page + 1) * (args.stage_count / (kMaxStages + 1));
        BP_UNROLL
        for (int step = 0; step < kPart / 16; ++step) {
            const uint4 words = query_words[(kParts > 1 ? part * (kPart / 16) : 0) + step];
            left[0][step] = {words.x ^ zero, words.y ^ zero, words.z ^ zero, words.w ^ zero};
        }
    };
    const auto weigh = [&](uint32_t page, Scores &scores) {
        const uint32_t begin = (first_page + page) * kPage;
        return weigh_page(args, queries, begin,
                          begin + kPage - 1 > earliest.newest || begin < latest.oldest, scores);
    };

    float weighted[1][kPart / 8][4] = {};
    if constexpr (kOverlaps) {
        if (page_count != 0) {
            attend_overlapped<Size>(ring, page_count, copy_queries, weigh, weighted);
        }
    }
    for (uint32_t page = 0; !kOverlaps && page < page_count; ++page) {
        Scores scores = {};
#pragma unroll 1 // so the queries of several parts stay in local memory
        for (uint32_t part = 0; part < kParts; ++part) {
            uint4 left[1][kPart / 16];
            copy_queries(page, part, left);
            multiply_shared(scores, left, ring.acquire(kPageStages * page + part),
                            kPart / 8 * kCoreBytes);
            ring.release();
        }
        rescale(weigh(page, scores), weighted);
        Weights weights;
        round_weights(scores, weights);
        multiply_shared(weighted, weights, ring.acquire(kPageStages * page + kParts),
                        kPagePieces * kCoreBytes);
        ring.release();
    }
    if (args.split_count == 1) {
        write_row(args, queries[0], 0, own_part * kPart, weighted);
        write_row(args, queries[1], 1, own_part * kPart, weighted);
        return;
    }
    Partial<kPart> *upper =
        partials_of<kPart>(args, blockIdx.y % args.run_blocks, 16 * warp_index() + quad_index()) +
        blockIdx.y / args.run_blocks;
    write_partial(queries[0], 0, weighted, upper[0]);
    write_partial(queries[1], 1, weighted, upper[8 * args.split_count]);
}

// Grid: the parts of the cached heads; the queries of a run, with a thread for each two elements;
// runs.
template <int Size>
BP_DEVICE void merge_prefill(const AttentionArguments &args) {
    constexpr int kPart = part_size(Size);
    constexpr uint32_t kParts = Size / kPart;
    begin_kernel();
    const uint32_t pair = blockIdx.y * kThreads + threadIdx.x;
    const uint32_t number = pair / (kPart / 2) / kPrefillQueries;
    const uint32_t index = pair / (kPart / 2) % kPrefillQueries;
    const BlockQueries block(args, blockIdx.x / kParts, number);
    if (!block.has(index)) {
        return;
    }
    const Query query = block[index];
    const Merged merged =
        merge(partials_of<kPart>(args, number, index), 1, args.split_count, 2 * pair % kPart);
    const float factor = normalizer(args, query.head, merged.highest, merged.total);
    const uint32_t element = blockIdx.x % kParts * kPart + 2 * pair % kPart;
    const uint32_t column = query.head * args.head_size + element;
    if (element < args.head_size) {
        write(args.out, query.token, column, factor * merged.weighted.x);
    }
    if (element + 1 < args.head_size) {
        write(args.out, query.token, column + 1, factor * merged.weighted.y);
    }
}

} // namespace

#define BP_ATTENTION_PREFILL(size)                                                                 \
    BP_KERNEL(attention_prefill_##size, AttentionArguments, kThreads, 1) {                         \
        attention_prefill<size>(args);                                                             \
    }                                                                                              \
    BP_KERNEL(merge_prefill_##size, AttentionArguments, kThreads, 2) {                             \
        merge_prefill<size>(args);                                                                 \
    }

BP_ATTENTION_PREFILL(64)
BP_ATTENTION_PREFILL(128)
BP_ATTENTION_PREFILL(256)
BP_ATTENTION_PREFILL(512)

} // namespace backplane::cuda
