// Readers for the families kCodebook and kTernary, which unpack a whole tile at once.
#pragma once

#include "backplane/codebooks.hpp"
#include "readers.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

// An entry is a word, so one load for each row gives a plane of nibbles, or of bytes where entries
// have four quants. The signs join those as top bits, and a shuffle turns them into levels.
template <bp_type Type>
class CodebookReader : public Unpacked<Type> {
public:
    using Block = StripBlock<Type>;
    using Unpacked<Type>::kBlockGroups;

    template <class Body>
    BP_INLINE static void for_tiles(const Block *blocks, uint32_t group_count, Body body) {
        for (uint32_t first = 0; first < group_count; first += kBlockGroups, ++blocks) {
            // A load that follows its store too closely would wait, so all indices come first.
            alignas(kCacheLine) WideIndices wide[kLayout.top_bits != 0 ? kBlockGroups : 1];
            if constexpr (kLayout.top_bits != 0) {
                for (uint32_t group = 0; group < kBlockGroups; ++group) {
                    widen_indices(blocks->groups[group], wide[group]);
                }
            }
#pragma GCC unroll 1
            for (uint32_t group = 0; group < kBlockGroups; ++group) {
#pragma GCC unroll 1
                for (uint32_t row = 0; row < kStripRows; row += kLanes) {
                    body(CodebookReader(*blocks, group, row, wide[group % std::size(wide)]),
                         first + group, row);
                }
            }
        }
    }

    template <int Step>
    BP_INLINE Ints quants(uint32_t /*row*/) const {
        constexpr int kOctet = Step / 2;
        Words nibbles;
        if constexpr (kCodebook.entry_length == 4) {
            nibbles = entries<Step>() | (signs_ << (3 - kOctet) >> Step % 2 * 4 & 0x08080808);
        } else {
            if constexpr (Step % 2 == 0) {
                const Words own = kCodebook.sign_bits == 1 ? signs_ : signs_ << (3 - kOctet);
                octet_ = entries<kOctet>() | (own & 0x88888888);
            }
            nibbles = octet_ >> Step % 2 * 4 & 0x0f0f0f0f;
        }
        return look_up<Unpacked<Type>::kQuants>(reinterpret_cast<Ints>(nibbles));
    }

    BP_INLINE Floats scale(int part, uint32_t row) const {
        const int stored = part % format_of(Type).parts() - kLayout.hidden_factors;
        const Words factor =
            stored < 0 ? hidden_factor_
                       : extras_ >> (kLayout.factors_at + stored * kCodebook.factor_bits) &
                             ((1U << kCodebook.factor_bits) - 1);
        constexpr float kUnit = 1.0F / kCodebook.divisor;
        return load_halves(block_.scales + row) *
               multiply_add(to_floats(reinterpret_cast<Ints>(factor)), splat(2 * kUnit),
                            splat(kUnit));
    }

private:
    static constexpr formats::CodebookFormat kCodebook = formats::codebook_format_of(Type);
    static constexpr CodebookLayout kLayout{Type};

    // Index 4p + b of a row is at [2p + b % 2][row][b / 2].
    using WideIndices = uint16_t[2 * kLayout.index_planes][kStripRows][2];

    BP_INLINE CodebookReader(const Block &block, uint32_t group, uint32_t row,
                             const WideIndices &wide)
        : block_(block), words_(block.groups[group] + row), wide_(wide), row_(row),
          extras_(extras_of<kLayout.extra_bytes>(block.groups[group], row)) {
        if constexpr (kLayout.has_sign_plane) {
            signs_ = as_words(load_words(words_ + kLayout.index_planes * kStripRows));
        } else {
            signs_ = (extras_ >> kLayout.signs_at) * (kCodebook.sign_bits == 1 ? ~0U : 0x11111111U);
        }
        if constexpr (kLayout.hidden_factors != 0) {
            Words parity = signs_ ^ signs_ << 16;
            parity ^= parity << 8;
            parity ^= parity << 4;
            hidden_factor_ = parity >> 28;
            signs_ ^= hidden_factor_ << 28;
        }
    }

    template <int Bytes>
    BP_INLINE static Words extras_of(const uint32_t *group, uint32_t row) {
        const auto *bytes = reinterpret_cast<const uint8_t *>(group + kLayout.extras_word()) + row;
        Words extras{};
        unrolled<Bytes>([&](auto byte) BP_INLINE {
            extras |= as_words(load_bytes(bytes + byte * kStripRows)) << 8 * byte;
        });
        return extras;
    }

    BP_INLINE static void widen_indices(const uint32_t *group, WideIndices &wide) {
        constexpr int kTop = kLayout.top_bits;
        for (uint32_t row = 0; row < kStripRows; row += kLanes) {
            Words tops = extras_of<(kLayout.factors_at + 7) / 8>(group, row);
            tops = tops << 8 | tops << (24 - 2 * kTop);
            unrolled<2 * kLayout.index_planes>([&](auto i) BP_INLINE {
                const Words lows = as_words(load_words(group + i / 2 * kStripRows + row));
                const Words pairs =
                    (lows >> i % 2 * 8 & 0x00ff00ff) |
                    (tops >> (i / 2 * 4 + i % 2) * kTop & ((1U << kTop) - 1) * 0x01000100);
                std::memcpy(&wide[i][row], &pairs, sizeof pairs);
            });
        }
    }

    template <int Number>
    BP_INLINE Words entries() const {
        const uint32_t *table = formats::Codebook<Type>::kEntries;
        if constexpr (kLayout.top_bits == 0) {
            const auto *bytes = reinterpret_cast<const uint8_t *>(words_ + Number / 4 * kStripRows);
            return as_words(gather<4>(table, bytes + Number % 4));
        } else {
            const auto *pairs =
                reinterpret_cast<const uint16_t *>(wide_[Number / 4 * 2 + Number % 2]);
            return as_words(gather<2>(table, pairs + 2 * row_ + Number % 4 / 2));
        }
    }

    const Block &block_;
    const uint32_t *words_;
    const WideIndices &wide_;
    size_t row_;
    Words extras_;
    Words signs_;
    Words hidden_factor_{};
    mutable Words octet_{}; // An odd step must follow the even one before it, which leaves this.
};

// Each byte is a fraction. Two comparisons give its first digit, and tripling it brings up the
// next.
template <bp_type Type>
class TernaryReader : public Unpacked<Type> {
public:
    using Block = StripBlock<Type>;

    template <class Body>
    BP_INLINE static void for_tiles(const Block *blocks, uint32_t group_count, Body body) {
        constexpr uint32_t kGroups = Unpacked<Type>::kBlockGroups;
        for (uint32_t first = 0; first < group_count; first += kGroups, ++blocks) {
#pragma GCC unroll 1
            for (uint32_t row = 0; row < kStripRows; row += kLanes) {
                TernaryReader tile;
                tile.scale_ = load_halves(blocks->scales + row);
                Bytes rests{}; // less 128, since comparisons have signs; tripling keeps that so
                unrolled<kGroups>([&](auto group) BP_INLINE {
                    unrolled<kGroupSteps>([&](auto step) BP_INLINE {
                        constexpr int kStep = decltype(group)::value * kGroupSteps + step;
                        if constexpr (kStep % kPlaneTrits == 0) {
                            const Ints plane =
                                load_words(blocks->planes[kStep / kPlaneTrits].words + row);
                            rests = reinterpret_cast<Bytes>(plane) ^ 0x80;
                        } else {
                            rests += pinned(rests + rests);
                        }
                        const auto centred = reinterpret_cast<SignedBytes>(rests);
                        tile.steps_[step] =
                            reinterpret_cast<Ints>(-pinned(centred > -43) - pinned(centred > 42));
                    });
                    body(tile, first + group, row);
                });
            }
        }
    }

    template <int Step>
    BP_INLINE Ints quants(uint32_t /*row*/) const {
        return steps_[Step];
    }

    BP_INLINE Floats scale(int /*part*/, uint32_t /*row*/) const { return scale_; }

private:
    using Bytes [[gnu::vector_size(sizeof(Ints))]] = uint8_t;
    using SignedBytes [[gnu::vector_size(sizeof(Ints))]] = int8_t;

    Ints steps_[kGroupSteps];
    Floats scale_;
};

template <bp_type Type>
using ReaderOf =
    std::conditional_t<format_of(Type).family == Family::kCodebook, CodebookReader<Type>,
                       std::conditional_t<format_of(Type).family == Family::kTernary,
                                          TernaryReader<Type>, StripReader<Type>>>;

} // namespace backplane::cpu::BP_CPU_VARIANT
