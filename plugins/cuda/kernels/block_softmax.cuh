// How a block of decode attention goes through its part of a token's context.
//
// It takes as long as reading the cache does, so keys and values go straight into registers, as the
// tensor cores' left operand. The query heads that share the cached head are the right one's
// columns.
//
// The context is split over blocks, and a block takes its part in rounds, with a chunk of 32
// positions for each warp. Each warp scores its chunk. Then each sums the values of all chunks for
// its own elements of the head, so the warps have no results to merge.
//
// In sparse attention, positions count through the token's OctetList.
#pragma once

#include "listed_octets.cuh"
#include "tensor_cores.cuh"

namespace backplane::cuda {

constexpr uint32_t kChunk = 32;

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
template <int Size, bool IsQuantized, uint32_t Warps, bool IsSparse>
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
        if (!has_chunk(warp_)) {
            return;
        }
        const Octet first_octet = octet_at(warp_ / 2, warp_ % 2 * 4);
        BP_UNROLL
        for (int member = 0; member < 4; ++member) {
            const Octet octet = later_octet(first_octet, warp_ / 2, warp_ % 2 * 4, member);
            const uint32_t first_row = octet.in_page * kPart + quad_lane() * 8 + quad_index();
            BP_UNROLL
            for (int step = 0; step < kHeld / 32; ++step) {
                const uint32_t first = pass * kHeld + step * 32;
                held_[4 * step + member] =
                    octet.page.row(first_row + first / kPart * kPart * (kPage / 8) + first % kPart);
                key_scales_[4 * step + member] =
                    octet.page.key_scale(8 * octet.in_page + quad_index(), first);
            }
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
                const auto key = [&](int i) {
                    return widened(held_[4 * step + i], key_scales_[4 * step + i]);
                };
                multiply_rows(scores[0], key(0), key(1), query);
                multiply_rows(scores[1], key(2), key(3), query);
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
    using Row = typename PageReader<IsQuantized>::Row;

    struct Octet {
        PageReader<IsQuantized> page;
        uint32_t in_page;
    };

    // Lane i has page i % 4 of the round, and past the end the last again. In sparse attention it
    // has the round's ListedOctet i.
    BP_DEVICE uint32_t page_in_round(uint32_t begin) const {
        if constexpr (IsSparse) {
            return OctetList(args_, decoded_token(args_))
                .at(begin / 8 + lane_index(), cached_)
                .word;
        } else {
            return cached_.page_number(min(begin + lane_index() % kRoundPages * kPage, end_ - 1));
        }
    }

    BP_DEVICE ListedOctet listed(uint32_t index) const {
        return {__shfl_sync(kAllLanes, page_, index)};
    }

    // Returns where the cache has an octet of one of the round's pages.
    BP_DEVICE Octet octet_at(uint32_t page, uint32_t octet) const {
        if constexpr (IsSparse) {
            const ListedOctet own = listed(page * kPage / 8 + octet);
            return {{cached_.page(own.page()), Size}, own.in_page()};
        } else {
            return {{cached_.page(__shfl_sync(kAllLanes, page_, page)), Size}, octet};
        }
    }

    // Returns octet_at(page, octet + distance), given octet_at(page, octet).
    BP_DEVICE Octet later_octet(const Octet &known, uint32_t page, uint32_t octet,
                                uint32_t distance) const {
        return IsSparse && distance != 0 ? octet_at(page, octet + distance)
                                         : Octet{known.page, known.in_page + distance};
    }

    BP_DEVICE bool has_chunk(uint32_t chunk) const { return begin_ + chunk * kChunk < end_; }
    BP_DEVICE bool has_elements() const { return kHeld >= 16 * Warps || 16 * warp_ < kHeld; }

    // Spans are counted through all passes. Those of one pass share their scales.
    static_assert(kSpans <= 2);
    BP_DEVICE uint32_t first_element(int span) const {
        return 16 * (kSpans * (span / kSpans * Warps + warp_) + span % kSpans);
    }

    // Slots past the end are not read.
    BP_DEVICE void load_values(int pass) {
        BP_UNROLL
        for (int index = 0; index < kRoundPages && has_elements() && has_chunk(2 * index);
             ++index) {
            const Octet early = octet_at(index, quad_lane());
            const Octet octets[] = {early, later_octet(early, index, quad_lane(), kChunk / 8)};
            BP_UNROLL
            for (int i = 0; i < 4 * kSpans; ++i) {
                const Octet &octet = octets[i % 4 / 2];
                const uint32_t slot = 8 * octet.in_page;
                const uint32_t element = first_element(pass * kSpans + i / 4) + i % 2 * 8;
                const bool is_inside =
                    begin_ + index * kPage + i % 4 / 2 * kChunk + 8 * quad_lane() < end_;
                held_[4 * (i / 4 * kRoundPages + index) + i % 4] =
                    is_inside ? octet.page.row((Size + element) / 8 * kPage + slot + quad_index())
                              : Row{};
                if (i == 0 || i == 2) {
                    value_scales_[2 * index + i / 2] =
                        is_inside ? octet.page.value_scales(slot, element) : uint4{};
                }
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
        if constexpr (IsSparse) {
            BP_UNROLL
            for (int i = 0; i < 8; i += 2) {
                if (!listed(4 * warp_ + i / 2).shows(quad_index())) {
                    scores[i / 4][i % 4] = scores[i / 4][i % 4 + 1] = -INFINITY;
                }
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
                    const Row *values = held_ + 2 * (span * Warps + chunk);
                    float sums[4] = {};
                    multiply_rows(sums, widened(values[0], value_scales_[chunk]),
                                  widened(values[1], value_scales_[chunk]), weights);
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
    Row held_[16];
    uint32_t key_scales_[16];
    uint4 value_scales_[Warps];
    float weighted_[kPasses * kSpans][4] = {};
    float2 highest_ = {kBelowAnyScore, kBelowAnyScore};
    float2 total_ = {};
};

} // namespace backplane::cuda
