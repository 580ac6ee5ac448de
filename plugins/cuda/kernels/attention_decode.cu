// Attention for the sequences that have one token in a step, or a few. Where all have one, it also
// does the norms of heads and the write to the cache.
//
// It takes as long as reading the cache does, so keys and values go straight into registers, as the
// tensor cores' left operand. The query heads that share the cached head are the right one's
// columns.
//
// The context is split over blocks, and a block takes its part in rounds, with a chunk of 32
// positions for each warp. Each warp scores its chunk. Then each sums the values of all chunks for
// its own elements of the head, so the warps have no results to merge.
#include "cache.cuh"
#include "tensor_cores.cuh"

namespace backplane::cuda {
namespace {

constexpr uint32_t kChunk = 32;

// Merging splits takes about as long as a round of four pages does.
constexpr uint32_t kSplitPages = 4;

// A softmax before its division, for one query head.
template <int Size>
struct Partial {
    float weighted[Size];
    float highest;
    float total;
};

// What the warps tell each other of their chunks.
template <uint32_t Warps>
struct RoundWeights {
    static constexpr uint32_t kPitch = Warps * kChunk + 32; // spreads the heads over the banks
    alignas(16) uint16_t weights[kDecodeHeads][kPitch]; // relative to the highest of their chunk
    float2 highest[Warps][kDecodeHeads / 2];
    float2 totals[Warps][kDecodeHeads / 2];
};

BP_DEVICE uint32_t decoded_token(const AttentionArguments &args) {
    return args.decoded_tokens ? args.decoded_tokens[blockIdx.x] : blockIdx.x;
}

// Over the lanes that have the same place in their quads.
template <class Combine>
BP_DEVICE float2 reduce_quads(float2 x, Combine combine) {
    BP_UNROLL
    for (uint32_t distance = 4; distance < kWarpSize; distance *= 2) {
        const float2 other = exchange_lanes(x, distance);
        x = {combine(x.x, other.x), combine(x.y, other.y)};
    }
    return x;
}

// A lane always loads 16 bytes, one row of an 8x8 matrix. So lane t of a quad has elements 8t to
// 8t + 7 of each 32 of a key, and slots 8t to 8t + 7 of a chunk's values. It reads the queries and
// the weights in the order that matches, and has the sums of heads 2t and 2t + 1.
template <int Size, bool IsQuantized, uint32_t Warps>
class BlockSoftmax {
public:
    static constexpr uint32_t kRound = Warps * kChunk;
    static constexpr uint32_t kRoundPages = kRound / kPage;

    // Registers hold this many elements of a warp's keys, or its spans of 16 elements of all the
    // round's values.
    static constexpr int kHeld = Size < 128 ? Size : 128;
    static constexpr int kSpans = kHeld > 16 * Warps ? kHeld / (16 * Warps) : 1;
    static constexpr int kPasses = Size / kHeld;

    BP_DEVICE BlockSoftmax(const AttentionArguments &args, const CachedHead &cached,
                           uint32_t position, uint32_t begin, uint32_t end)
        : args_(args), cached_(cached), warp_(warp_index()), position_(position), begin_(begin),
          end_(end), page_(page_in_round(begin)), next_page_(page_in_round(begin + kRound)) {}

    BP_DEVICE bool has_round() const { return begin_ < end_; }

    BP_DEVICE void load_keys(int pass) {
        constexpr int kPart = part_size(Size);
        const PageReader<IsQuantized> page = reader(warp_ / 2);
        if (!has_chunk(warp_)) {
            return;
        }
        const uint32_t first_octet = warp_ % 2 * 4;
        const uint32_t first_row = first_octet * kPart + quad_lane() * 8 + quad_index();
        BP_UNROLL
        for (int i = 0; i < kHeld / 8; ++i) {
            const uint32_t first = pass * kHeld + i / 4 * 32;
            held_[i] = page.key_row(first_row + first / kPart * kPart * (kPage / 8) +
                                        i % 4 * kPart + first % kPart,
                                    8 * (first_octet + i % 4) + quad_index(), first);
        }
    }

    // Loads the first keys again in the warps whose positions this step may have stored.
    BP_DEVICE void reload_newest_keys() {
        const uint32_t earlier = args_.decoded_tokens ? kMaxDecodedTokens - 1 : 0;
        if (position_ - (begin_ + warp_ * kChunk) < kChunk + earlier) {
            load_keys(0);
        }
    }

    // The first keys must have been asked for. All threads of the block call it.
    BP_DEVICE void add_round(const uint4 *queries, RoundWeights<Warps> &round) {
        float scores[2][4] = {};
        for (int pass = 0; pass < kPasses && has_chunk(warp_); ++pass) {
            if (pass > 0) {
                load_keys(pass);
            }
            BP_UNROLL
            for (int step = 0; step < kHeld / 32; ++step) {
                const uint4 query = queries[quad_index() * kQueryPitch + pass * (kHeld / 8) +
                                            4 * step + quad_lane()];
                multiply_rows(scores[0], held_[4 * step], held_[4 * step + 1], query);
                multiply_rows(scores[1], held_[4 * step + 2], held_[4 * step + 3], query);
            }
        }
        load_values(0);
        share_weights(scores, round);
        __syncthreads();
        if (has_elements()) {
            add_values(round);
        }

        begin_ += kRound;
        if (has_round()) {
            page_ = next_page_;
            load_keys(0);
            next_page_ = page_in_round(begin_ + kRound);
        }
    }

    // Calls body(head, highest, total, for_each_element) for both of this lane's heads. The last
    // calls its argument with each element and its weighted sum.
    template <class Body>
    BP_DEVICE void for_each_head(Body body) const {
        BP_UNROLL
        for (int head = 0; head < 2 && has_elements(); ++head) {
            body(2 * quad_lane() + head, head == 0 ? highest_.x : highest_.y,
                 head == 0 ? total_.x : total_.y, [&](auto take) {
                     BP_UNROLL
                     for (int i = 0; i < 2 * kPasses * kSpans; ++i) {
                         take(first_element(i / 2) + i % 2 * 8 + quad_index(),
                              weighted_[i / 2][i % 2 * 2 + head]);
                     }
                 });
        }
    }

    static constexpr uint32_t kQueryPitch = Size / 8 + 4; // in 16 bytes

private:
    // Lane i has page i % 4 of the round. Past the end it has the last again.
    BP_DEVICE uint32_t page_in_round(uint32_t begin) const {
        return cached_.page_number(min(begin + lane_index() % kRoundPages * kPage, end_ - 1));
    }

    BP_DEVICE PageReader<IsQuantized> reader(uint32_t page) const {
        return {cached_.page(__shfl_sync(kAllLanes, page_, page)), Size};
    }

    BP_DEVICE bool has_chunk(uint32_t chunk) const { return begin_ + chunk * kChunk < end_; }
    BP_DEVICE bool has_elements() const { return kHeld >= 16 * Warps || 16 * warp_ < kHeld; }

    // Spans are counted through all passes.
    BP_DEVICE uint32_t first_element(int span) const { return 16 * (span * Warps + warp_); }

    // Slots past the end are not read.
    BP_DEVICE void load_values(int pass) {
        BP_UNROLL
        for (int index = 0; index < kRoundPages && has_elements() && has_chunk(2 * index);
             ++index) {
            const PageReader<IsQuantized> page = reader(index);
            BP_UNROLL
            for (int i = 0; i < 4 * kSpans; ++i) {
                const uint32_t slot = i % 4 / 2 * kChunk + 8 * quad_lane();
                const uint32_t element = first_element(pass * kSpans + i / 4) + i % 2 * 8;
                held_[4 * (i / 4 * kRoundPages + index) + i % 4] =
                    begin_ + index * kPage + slot < end_
                        ? page.value_row((Size + element) / 8 * kPage + slot + quad_index(), slot,
                                         element)
                        : uint4{};
            }
        }
    }

    // Score i of a lane is that of position i / 2 * 8 + its quad's index, and of head i % 2.
    BP_DEVICE void share_weights(float (&scores)[2][4], RoundWeights<Warps> &round) const {
        const uint32_t first = warp_ * kChunk + quad_index();
        if (args_.soft_cap != 0) {
            BP_UNROLL
            for (int i = 0; i < 8; ++i) {
                scores[i / 4][i % 4] = capped(args_, scores[i / 4][i % 4]);
            }
        }
        if (args_.visible && has_chunk(warp_)) {
            const uint32_t bits = args_.visible[decoded_token(args_) * args_.visible_stride +
                                                begin_ / kChunk + warp_] >>
                                  quad_index();
            BP_UNROLL
            for (int i = 0; i < 8; ++i) {
                scores[i / 4][i % 4] = bits >> i / 2 * 8 & 1 ? scores[i / 4][i % 4] : -INFINITY;
            }
        }
        const uint32_t oldest = oldest_visible(args_, position_);
        float2 highest = {kBelowAnyScore, kBelowAnyScore};
        BP_UNROLL
        for (int i = 0; i < 8; ++i) {
            float &score = scores[i / 4][i % 4];
            score = begin_ + first + i / 2 * 8 - oldest < end_ - oldest ? score : -INFINITY;
            float &own = i % 2 == 0 ? highest.x : highest.y;
            own = fmaxf(own, score);
        }
        highest = reduce_quads(highest, Highest{});

        float2 totals = {};
        BP_UNROLL
        for (int i = 0; i < 8; ++i) {
            const float weight =
                two_to(scores[i / 4][i % 4] - (i % 2 == 0 ? highest.x : highest.y));
            (i % 2 == 0 ? totals.x : totals.y) += weight;
            round.weights[2 * quad_lane() + i % 2][first + i / 2 * 8] = to_half(weight);
        }
        totals = reduce_quads(totals, Sum{});
        if (quad_index() == 0) {
            round.highest[warp_][quad_lane()] = highest;
            round.totals[warp_][quad_lane()] = totals;
        }
    }

    // Each quad works out the share of one chunk.
    BP_DEVICE void add_values(const RoundWeights<Warps> &round) {
        const float2 own = round.highest[quad_index() % Warps][quad_lane()];
        const float2 highest =
            reduce_quads({fmaxf(own.x, highest_.x), fmaxf(own.y, highest_.y)}, Highest{});
        const float2 share = {two_to(own.x - highest.x), two_to(own.y - highest.y)};
        const float2 shrink = {two_to(highest_.x - highest.x), two_to(highest_.y - highest.y)};
        const float2 own_total =
            quad_index() < Warps ? round.totals[quad_index()][quad_lane()] : float2{};
        const float2 total = reduce_quads({own_total.x * share.x, own_total.y * share.y}, Sum{});
        highest_ = highest;
        total_ = {total_.x * shrink.x + total.x, total_.y * shrink.y + total.y};

        BP_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
            if (pass > 0) {
                load_values(pass);
            }
            BP_UNROLL
            for (int i = 0; i < 4 * kSpans; ++i) {
                weighted_[pass * kSpans + i / 4][i % 4] *= i % 2 == 0 ? shrink.x : shrink.y;
            }
            BP_UNROLL
            for (int chunk = 0; chunk < Warps; ++chunk) {
                if (chunk % 2 == 0 && !has_chunk(chunk)) {
                    break;
                }
                const uint4 weights = reinterpret_cast<const uint4 *>(
                    round.weights[quad_index()])[4 * chunk + quad_lane()];
                const float shares[] = {__shfl_sync(kAllLanes, share.x, 4 * chunk + quad_lane()),
                                        __shfl_sync(kAllLanes, share.y, 4 * chunk + quad_lane())};
                BP_UNROLL
                for (int span = 0; span < kSpans; ++span) {
                    const uint4 *values = held_ + 2 * (span * Warps + chunk);
                    float sums[4] = {};
                    multiply_rows(sums, values[0], values[1], weights);
                    BP_UNROLL
                    for (int i = 0; i < 4; ++i) {
                        weighted_[pass * kSpans + span][i] += sums[i] * shares[i % 2];
                    }
                }
            }
        }
    }

    const AttentionArguments &args_;
    const CachedHead &cached_;
    uint32_t warp_;
    uint32_t position_;
    uint32_t begin_; // of this round
    uint32_t end_;
    uint32_t page_;
    uint32_t next_page_;
    uint4 held_[16];
    float weighted_[kPasses * kSpans][4] = {};
    float2 highest_ = {kBelowAnyScore, kBelowAnyScore};
    float2 total_ = {};
};

struct Merged {
    float2 weighted;
    float highest;
    float total;
};

// Two elements of `count` partials that lie `stride` apart. The whole warp works on one head. All
// loads are asked for before any is used, so that they take the time of one.
template <int Size>
BP_DEVICE Merged merge(const Partial<Size> *partials, uint32_t stride, uint32_t count,
                       uint32_t element) {
    const auto pair_at = [&](const float *from) {
        return __ldcg(reinterpret_cast<const float2 *>(from));
    };
    const auto [own_highest, own_total] =
        pair_at(&partials[min(lane_index(), count - 1) * stride].highest);
    float2 pairs[kMaxSplits];
    BP_UNROLL
    for (uint32_t i = 0; i < kMaxSplits; ++i) {
        pairs[i] = i < count ? pair_at(&partials[i * stride].weighted[element]) : float2{};
    }

    Merged merged{.highest = reduce_lanes(own_highest, Highest{})};
    const float own_share = lane_index() < count ? two_to(own_highest - merged.highest) : 0;
    merged.total = reduce_lanes(own_share * own_total, Sum{});
    BP_UNROLL
    for (uint32_t i = 0; i < kMaxSplits; ++i) {
        const float share = __shfl_sync(kAllLanes, own_share, i);
        merged.weighted.x += share * pairs[i].x;
        merged.weighted.y += share * pairs[i].y;
    }
    return merged;
}

// Returns what an RMS norm multiplies a head by. Each quad of the warp works on a head of its own.
template <int Size>
BP_DEVICE float inverse_rms(const float *head, uint32_t size, float epsilon) {
    float squares = 0;
#pragma unroll 8
    for (uint32_t element = 0; element < Size; element += 16) {
        const uint32_t own = element + 4 * quad_lane();
        const float4 x = own < size ? *reinterpret_cast<const float4 *>(head + own) : float4{};
        squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    }
    return rsqrtf(__fdividef(reduce_lanes<4>(squares, Sum{}), size) + epsilon);
}

// Half of the block stores the token's key and value. `page` is the head's keys at `position`.
// Neither this function nor the next has a branch between its loads, so that they take the time of
// one.
template <int Size, bool IsQuantized, uint32_t HalfBlock, bool HasNorms>
BP_DEVICE void store_newest(const AttentionArguments &args, uint16_t *page, uint32_t token,
                            uint32_t position, uint32_t head) {
    HeadFactors of_key;
    HeadFactors of_value;
    if constexpr (HasNorms) {
        const bool is_key = quad_index() == 0;
        const float inverse = inverse_rms<Size>(
            (is_key ? args.keys : args.values) +
                (size_t{token} * args.head_count + head) * args.head_size,
            args.head_size, is_key ? args.norms[1].epsilon : args.norms[2].epsilon);
        const float own = (is_key ? args.norms[1].gain : args.norms[2].gain) ? inverse : 1;
        of_key = {args.norms[1].gain, __shfl_sync(kAllLanes, own, 0)};
        of_value = {args.norms[2].gain, __shfl_sync(kAllLanes, own, 4)};
    }
    BP_UNROLL
    for (uint32_t first = 0; first < Size; first += HalfBlock) {
        store_element(args, page, token, position, head, first + threadIdx.x % HalfBlock, Size,
                      IsQuantized, of_key, of_value);
    }
}

// The other half brings `Heads` queries into shared memory as f16, `pitch` apart. The last head
// stands in for those that the group lacks. The columns of further heads hold anything, and are
// never written out.
template <int Size, uint32_t HalfBlock, uint32_t Heads, bool HasNorm>
BP_DEVICE void stage_queries(const AttentionArguments &args, uint32_t token, uint32_t first_head,
                             uint32_t head_count, uint16_t *queries, uint32_t pitch) {
    constexpr uint32_t kHeadStride = Size < HalfBlock ? HalfBlock / Size : 1;
    const float *first = query_head(args, token, first_head);
    const auto head_of = [&](uint32_t member) {
        return first + min(member, head_count - 1) * args.head_size;
    };
    const float inverse =
        HasNorm ? inverse_rms<Size>(head_of(quad_index()), args.head_size, args.norms[0].epsilon)
                : 1;
    BP_UNROLL
    for (uint32_t part = 0; part < Size; part += HalfBlock) {
        const uint32_t element = part + threadIdx.x % Size;
        const QueryElement query(args, token, element);
        const auto member_of = [](uint32_t i) { return threadIdx.x / Size + i * kHeadStride; };
        float own[Heads / kHeadStride];
        BP_UNROLL
        for (uint32_t i = 0; i < Heads / kHeadStride; ++i) {
            own[i] = query(head_of(member_of(i)),
                           HasNorm ? HeadFactors{args.norms[0].gain,
                                                 __shfl_sync(kAllLanes, inverse, 4 * member_of(i))}
                                   : HeadFactors{});
        }
        BP_UNROLL
        for (uint32_t i = 0; i < Heads / kHeadStride; ++i) {
            queries[member_of(i) * pitch + element] = to_half(own[i]);
        }
    }
}

// Grid: tokens; cached heads, again for every kDecodeHeads of a group; splits, which only blocks
// of all the warps take.
template <int Size, bool IsQuantized, uint32_t Warps>
BP_DEVICE void attention_decode(const AttentionArguments &args) {
    using Softmax = BlockSoftmax<Size, IsQuantized, Warps>;
    constexpr uint32_t kThreads = Warps * kWarpSize;
    constexpr uint32_t kHalfBlock = kThreads / 2;
    constexpr uint32_t kRound = Softmax::kRound;
    constexpr bool kCanSplit = Warps == kAttentionWarps;
    release_next_kernel();
    const uint32_t token = decoded_token(args);
    const uint32_t head = blockIdx.y % args.head_count;
    const uint32_t heads_before = blockIdx.y / args.head_count * kDecodeHeads;
    const uint32_t head_count = min(kDecodeHeads, args.group_size - heads_before);
    const uint32_t first_head = head * args.group_size + heads_before;

    // Splits get equal numbers of pages.
    const uint32_t position = args.step.positions[token];
    const uint32_t first_page = oldest_visible(args, position) / kPage;
    const uint32_t page_count = position / kPage + 1 - first_page;
    const uint32_t split_pages = !kCanSplit || page_count <= 2 * kSplitPages
                                     ? page_count
                                     : max(kSplitPages, divide_up(page_count, gridDim.z));
    const uint32_t split_count = kCanSplit ? divide_up(page_count, split_pages) : 1;
    if (blockIdx.z >= split_count) {
        return;
    }
    const uint32_t begin = (first_page + blockIdx.z * split_pages) * kPage;
    const uint32_t end = min(begin + split_pages * kPage, position + 1);

    // Earlier steps have written all of the cache but the newest positions. The first keys go into
    // registers, and the rest of the first two rounds into the L2 cache. Small blocks keep
    // the memory busy without that.
    const CachedHead cached(args, token, head);
    Softmax softmax(args, cached, position, begin, end);
    softmax.load_keys(0);
    if (const uint32_t at = begin + warp_index() * kPage;
        kCanSplit && at < end && (end - begin <= 2 * kRound || at < begin + kRound)) {
        const uint16_t *page = cached.keys(at);
        if (IsQuantized || at >= begin + kRound) {
            prefetch_lines(page, cached_head_halves(Size, IsQuantized) * sizeof(uint16_t));
        } else if (at + lane_index() % 8 * 8 < end) { // a line has eight slots of eight elements
            prefetch_lines(page + kPage * Size, kPage * Size * sizeof(uint16_t));
        }
    }
    uint16_t *newest_page = cached.keys(position);
    BP_UNROLL
    for (const HeadNorm &norm : args.norms) {
        if (norm.gain && 8 * threadIdx.x < args.head_size) {
            prefetch_near(norm.gain + 8 * threadIdx.x);
        }
    }
    await_previous_kernel();

    __shared__ uint4 queries[kDecodeHeads * Softmax::kQueryPitch];
    __shared__ RoundWeights<Warps> rounds[2];
    const auto stage = [&]<uint32_t Heads, bool HasNorm>() {
        stage_queries<Size, kHalfBlock, Heads, HasNorm>(args, token, first_head, head_count,
                                                        reinterpret_cast<uint16_t *>(queries),
                                                        8 * Softmax::kQueryPitch);
    };
    if (threadIdx.x < kHalfBlock) {
        if (args.norms[0].gain) {
            stage.template operator()<kDecodeHeads, true>();
        } else if (head_count > kDecodeHeads / 2) {
            stage.template operator()<kDecodeHeads, false>();
        } else {
            stage.template operator()<kDecodeHeads / 2, false>();
        }
    } else if (args.keys && end == position + 1 && threadIdx.x - kHalfBlock < Size) {
        if (args.norms[1].gain || args.norms[2].gain) {
            store_newest<Size, IsQuantized, kHalfBlock, true>(args, newest_page, token, position,
                                                              head);
        } else {
            store_newest<Size, IsQuantized, kHalfBlock, false>(args, newest_page, token, position,
                                                               head);
        }
    }
    __syncthreads();
    softmax.reload_newest_keys();
#pragma unroll 1
    for (uint32_t round = 0; softmax.has_round(); ++round) {
        softmax.add_round(queries, rounds[round % 2]);
    }
    const auto finish = [&](uint32_t member, float highest, float total, auto for_each_element) {
        if (member >= head_count) {
            return;
        }
        const float factor = normalizer(args, first_head + member, highest, total);
        const uint32_t first_column = (first_head + member) * args.head_size;
        const auto write_to = [&](const ValueForms &out) {
            for_each_element([&](uint32_t element, float weighted) {
                if (element < args.head_size) {
                    write(out, token, first_column + element, weighted * factor);
                }
            });
        };
        if (args.out.floats) { // most of `write` then disappears
            write_to({.floats = args.out.floats, .width = args.out.width});
        } else {
            write_to({.operand = args.out.operand, .rows = args.out.rows, .width = args.out.width});
        }
    };
    if (split_count == 1) {
        softmax.for_each_head(finish);
        return;
    }

    const uint32_t head_group = blockIdx.x * gridDim.y + blockIdx.y;
    auto *by_split =
        reinterpret_cast<Partial<Size> *>(args.partials) + head_group * gridDim.z * kDecodeHeads;
    softmax.for_each_head([&](uint32_t member, float highest, float total, auto for_each_element) {
        if (member < head_count) {
            Partial<Size> &partial = by_split[blockIdx.z * head_count + member];
            for_each_element(
                [&](uint32_t element, float weighted) { partial.weighted[element] = weighted; });
            if (threadIdx.x < 4) {
                partial.highest = highest;
                partial.total = total;
            }
        }
    });
    if (is_last_to_arrive(args.arrivals + head_group, split_count)) {
        for (uint32_t i = 2 * threadIdx.x; i < head_count * Size; i += 2 * kThreads) {
            const Merged merged = merge(by_split + i / Size, head_count, split_count, i % Size);
            finish(i / Size, merged.highest, merged.total, [&](auto take) {
                take(i % Size, merged.weighted.x);
                take(i % Size + 1, merged.weighted.y);
            });
        }
    }
}

} // namespace

#define BP_ATTENTION_DECODE(name, size, warps, blocks)                                             \
    BP_KERNEL(name##_##size, AttentionArguments, (warps) * kWarpSize, blocks) {                    \
        attention_decode<size, false, warps>(args);                                                \
    }                                                                                              \
    BP_KERNEL(name##_quantized_##size, AttentionArguments, (warps) * kWarpSize, blocks) {          \
        attention_decode<size, true, warps>(args);                                                 \
    }

BP_ATTENTION_DECODE(attention_decode, 64, kAttentionWarps, 2)
BP_ATTENTION_DECODE(attention_decode, 128, kAttentionWarps, 2)
BP_ATTENTION_DECODE(attention_decode, 256, kAttentionWarps, 2)
BP_ATTENTION_DECODE(attention_decode, 512, kAttentionWarps, 1)
BP_ATTENTION_DECODE(attention_batched, 64, kBatchedAttentionWarps, 4)
BP_ATTENTION_DECODE(attention_batched, 128, kBatchedAttentionWarps, 4)

} // namespace backplane::cuda
