// Attention for steps in which each sequence has one token, with RoPE and the write to the cache.
//
// It takes as long as reading the cache does, so keys and values go straight into registers. The
// context is split over blocks, and within a block over warps, 32 positions at a time. The query
// heads that share the cached head are the upper 8 rows of the tensor cores' left operand.
#include "cache.cuh"
#include "tensor_cores.cuh"

namespace backplane::cuda {
namespace {

constexpr uint32_t kThreads = kAttentionWarps * kWarpSize;
constexpr uint32_t kChunk = 32;

// A softmax before its division, for one query head.
template <int Size>
struct Partial {
    float weighted[Size];
    float highest;
    float total;
};

// A lane always loads 16 bytes, one row of an 8x8 matrix. So lane t of a quad has elements 8t to
// 8t + 7 of each 32 of a key, and slots 8t to 8t + 7 of a chunk's values. The queries' elements and
// the scores' slots are put in the order that matches.
template <int Size>
class WarpSoftmax {
public:
    template <class Reader>
    BP_DEVICE void add_chunk(const AttentionArguments &args, const uint4 *queries, Reader page,
                             uint32_t begin, uint32_t position) {
        constexpr int kPart = part_size(Size);
        const uint32_t first_octet = begin % kPage / 8;
        const uint32_t key_octet = first_octet + quad_index() / 2;
        const uint32_t key_row = key_octet * kPart + quad_lane() * 8 + quad_index() % 2;
        float scores[4][4] = {};
        BP_UNROLL
        for (int first = 0; first < Size; first += 32) {
            const uint4 query = queries[quad_index() * (Size / 8) + first / 8 + quad_lane()];
            BP_UNROLL
            for (int piece = 0; piece < 4; ++piece) {
                const uint4 key = page.key_row(key_row + first / kPart * kPart * (kPage / 8) +
                                                   first % kPart + 2 * piece,
                                               8 * key_octet + quad_index() % 2 + 2 * piece, first);
                multiply_add(scores[piece], {query.x, 0, query.y, 0}, key.x, key.y);
                multiply_add(scores[piece], {query.z, 0, query.w, 0}, key.z, key.w);
            }
        }

        float highest = highest_;
        BP_UNROLL
        for (int i = 0; i < 8; ++i) {
            float &score = scores[i / 2][i % 2];
            const uint32_t at = begin + 8 * quad_lane() + i;
            score = args.soft_cap != 0 ? capped(args, score) : score;
            score = at > position || at < oldest_visible(args, position) ? -INFINITY : score;
            highest = fmaxf(highest, score);
        }
        highest = reduce_lanes<4>(highest, Highest{});
        const float shrink = two_to(highest_ - highest);
        highest_ = highest;
        total_ *= shrink;
        uint32_t weights[4];
        BP_UNROLL
        for (int piece = 0; piece < 4; ++piece) {
            const float first = two_to(scores[piece][0] - highest);
            const float second = two_to(scores[piece][1] - highest);
            total_ += first + second;
            weights[piece] = to_halves(first, second);
        }

        const uint32_t value_slot = 8 * (first_octet + quad_lane());
        const uint32_t value_row = kPage * Size / 8 + value_slot + quad_index();
        BP_UNROLL
        for (int piece = 0; piece < Size / 8; ++piece) {
            const uint4 value = page.value_row(value_row + piece * kPage, value_slot, 8 * piece);
            float sums[4] = {weighted_[piece].x * shrink, weighted_[piece].y * shrink};
            multiply_add(sums, {weights[0], 0, weights[1], 0}, value.x, value.y);
            multiply_add(sums, {weights[2], 0, weights[3], 0}, value.z, value.w);
            weighted_[piece] = {sums[0], sums[1]};
        }
    }

    // `by_head` has `head_count` entries.
    BP_DEVICE void save(Partial<Size> *by_head, uint32_t head_count) const {
        const float total = reduce_lanes<4>(total_, Sum{});
        if (quad_index() < head_count) {
            Partial<Size> &partial = by_head[quad_index()];
            BP_UNROLL
            for (int piece = 0; piece < Size / 8; ++piece) {
                reinterpret_cast<float2 *>(partial.weighted)[4 * piece + quad_lane()] =
                    weighted_[piece];
            }
            if (quad_lane() == 0) {
                partial.highest = highest_;
                partial.total = total;
            }
        }
    }

private:
    float2 weighted_[Size / 8] = {};
    float highest_ = kBelowAnyScore;
    float total_ = 0;
};

struct Merged {
    float2 weighted;
    float highest;
    float total;
};

// Two elements of `count` <= Most partials that lie `stride` apart. The whole warp works on one
// head. All loads are asked for before any is used, so that they take the time of one.
template <uint32_t Most, int Size, class Load>
BP_DEVICE Merged merge(const Partial<Size> *partials, uint32_t stride, uint32_t count,
                       uint32_t element, Load load) {
    const auto pair_at = [&](const float *from) {
        return load(reinterpret_cast<const float2 *>(from));
    };
    const auto [own_highest, own_total] =
        pair_at(&partials[min(lane_index(), count - 1) * stride].highest);
    float2 pairs[Most];
    BP_UNROLL
    for (uint32_t i = 0; i < Most; ++i) {
        pairs[i] = i < count ? pair_at(&partials[i * stride].weighted[element]) : float2{};
    }

    Merged merged{.highest = reduce_lanes(own_highest, Highest{})};
    const float own_share = lane_index() < count ? two_to(own_highest - merged.highest) : 0;
    merged.total = reduce_lanes(own_share * own_total, Sum{});
    BP_UNROLL
    for (uint32_t i = 0; i < Most; ++i) {
        const float share = __shfl_sync(kAllLanes, own_share, i);
        merged.weighted.x += share * pairs[i].x;
        merged.weighted.y += share * pairs[i].y;
    }
    return merged;
}

// Grid: tokens; cached heads, again for every decode_heads() of a group; splits.
// Shared memory: the queries as f16, and later in their place a Partial for each warp and head.
template <int Size, bool IsQuantized>
BP_DEVICE void attention_decode(const AttentionArguments &args) {
    release_next_kernel();
    const uint32_t token = blockIdx.x;
    const uint32_t head = blockIdx.y % args.head_count;
    const uint32_t heads_before = blockIdx.y / args.head_count * decode_heads(Size);
    const uint32_t head_count = min(decode_heads(Size), args.group_size - heads_before);
    const uint32_t first_head = head * args.group_size + heads_before;

    // Splits get equal numbers of chunks, and at least one for each warp.
    const uint32_t position = args.step.positions[token];
    const uint32_t first_chunk = oldest_visible(args, position) / kChunk;
    const uint32_t chunk_count = position / kChunk + 1 - first_chunk;
    const uint32_t split_chunks = max(kAttentionWarps, divide_up(chunk_count, gridDim.z));
    const uint32_t split_count = divide_up(chunk_count, split_chunks);
    if (blockIdx.z >= split_count) {
        return;
    }
    const uint32_t begin = (first_chunk + blockIdx.z * split_chunks) * kChunk;
    const uint32_t end = min(begin + split_chunks * kChunk, position + 1);

    // Each chunk asks for one half of its page's bytes, and its neighbour for the other.
    const CachedHead cached(args, token, head);
    const auto prefetch = [&](uint32_t at) {
        if (at / kPage * kPage < end) {
            constexpr uint32_t kHalf = cached_head_halves(Size, IsQuantized) / 2;
            prefetch_range(cached.keys(at) + at / kChunk % 2 * kHalf, kHalf * sizeof(uint16_t));
        }
    };
    const uint32_t warp_begin = begin + warp_index() * kChunk;
    prefetch(warp_begin);
    uint16_t *newest_page = cached.keys(position);
    await_previous_kernel();

    auto *queries = reinterpret_cast<uint16_t *>(shared_memory);
    constexpr uint32_t kOwnElements = 8 * Size / kThreads;
    float own_elements[kOwnElements];
    BP_UNROLL
    for (uint32_t own = 0; own < kOwnElements; ++own) {
        const uint32_t i = own * kThreads + threadIdx.x;
        own_elements[own] =
            query_element(args, token, first_head + min(i / Size, head_count - 1), i % Size);
    }
    if (args.keys && end == position + 1) {
        for (uint32_t element = threadIdx.x; element < Size; element += kThreads) {
            store_element(args, newest_page, token, position, head, element);
        }
    }
    BP_UNROLL
    for (uint32_t own = 0; own < kOwnElements; ++own) {
        queries[own * kThreads + threadIdx.x] = to_half(own_elements[own]);
    }
    __syncthreads();

    WarpSoftmax<Size> softmax;
    for (uint32_t at = warp_begin; at < end; at += kAttentionWarps * kChunk) {
        prefetch(at + kAttentionWarps * kChunk);
        softmax.add_chunk(args, reinterpret_cast<const uint4 *>(queries),
                          PageReader<IsQuantized>{cached.keys(at), Size}, at, position);
    }
    __syncthreads();
    auto *by_warp = reinterpret_cast<Partial<Size> *>(shared_memory);
    softmax.save(by_warp + warp_index() * head_count, head_count);
    __syncthreads();

    const uint32_t team = token * gridDim.y + blockIdx.y;
    auto *by_split =
        reinterpret_cast<Partial<Size> *>(args.partials) + team * gridDim.z * decode_heads(Size);
    const auto finish = [&](uint32_t i, Merged merged) {
        const uint32_t query_head = first_head + i / Size;
        const float factor = normalizer(args, query_head, merged.highest, merged.total);
        const uint32_t column = query_head * args.head_size + i % Size;
        if (i % Size < args.head_size) {
            write(args.out, token, column, merged.weighted.x * factor);
        }
        if (i % Size + 1 < args.head_size) {
            write(args.out, token, column + 1, merged.weighted.y * factor);
        }
    };
    for (uint32_t i = 2 * threadIdx.x; i < head_count * Size; i += 2 * kThreads) {
        const Merged merged =
            merge<kAttentionWarps>(by_warp + i / Size, head_count, kAttentionWarps, i % Size,
                                   [](const float2 *from) { return *from; });
        if (split_count == 1) {
            finish(i, merged);
            continue;
        }
        Partial<Size> &partial = by_split[blockIdx.z * head_count + i / Size];
        *reinterpret_cast<float2 *>(partial.weighted + i % Size) = merged.weighted;
        if (i % Size == 0) {
            partial.highest = merged.highest;
            partial.total = merged.total;
        }
    }
    if (split_count > 1 && is_last_to_arrive(args.arrivals + team, split_count)) {
        for (uint32_t i = 2 * threadIdx.x; i < head_count * Size; i += 2 * kThreads) {
            finish(i, merge<kMostSplits>(by_split + i / Size, head_count, split_count, i % Size,
                                         [](const float2 *from) { return __ldcg(from); }));
        }
    }
}

} // namespace

#define BP_ATTENTION_DECODE(size, blocks)                                                          \
    BP_KERNEL(attention_decode_##size, AttentionArguments, kThreads, blocks) {                     \
        attention_decode<size, false>(args);                                                       \
    }                                                                                              \
    BP_KERNEL(attention_decode_quantized_##size, AttentionArguments, kThreads, blocks) {           \
        attention_decode<size, true>(args);                                                        \
    }

BP_ATTENTION_DECODE(64, 2)
BP_ATTENTION_DECODE(128, 2)
BP_ATTENTION_DECODE(256, 1)
BP_ATTENTION_DECODE(512, 1)

} // namespace backplane::cuda
