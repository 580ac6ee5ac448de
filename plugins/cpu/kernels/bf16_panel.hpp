// Strips of every type as BF16, in the form that tiles load.
#pragma once

#include "codebook_readers.hpp"
#include "float_rows.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

// One group of a strip: a tile for each half of its rows.
struct alignas(kCacheLine) Bf16Group {
    uint32_t pairs[kStripRows / kLanes][kGroupPairs][kLanes];
};

// Rounds to BF16, and joins the two in each word. Ties go down in one and up in the other, so they
// have no bias.
inline Ints bf16_pairs(Floats low, Floats high) {
    const Ints lows = _mm512_add_epi32(_mm512_castps_si512(low), splat_word(0x7fff));
    const Ints highs = _mm512_add_epi32(_mm512_castps_si512(high), splat_word(0x8000));
    const Ints upper_halves = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
    return _mm512_mask_shuffle_epi8(highs, 0x3333333333333333, lows, upper_halves);
}

// Likewise, of what that rounding leaves out.
inline Ints remainder_pairs(Floats low, Floats high) {
    const Ints pairs = bf16_pairs(low, high);
    return bf16_pairs(low - _mm512_castsi512_ps(shift_left(pairs, 16)),
                      high - _mm512_castsi512_ps(pairs & splat_word(0xffff0000)));
}

// A quant becomes a float in one instruction, as a byte of the mantissa of a power of two. The
// smaller that is, the less is lost in taking it off again, but it must exceed the quants.
template <int Bits>
struct BiasedQuant {
    static constexpr int kPlace = Bits == 8 ? 1 : 2;
    static constexpr float kBias = Bits == 8 ? 32768 : 128;

    static Floats of(Ints quants, int byte) {
        constexpr int kEveryByte = 0x01010101;
        const Ints sources = _mm512_set4_epi32((12 + byte) * kEveryByte, (8 + byte) * kEveryByte,
                                               (4 + byte) * kEveryByte, byte * kEveryByte);
        return _mm512_castsi512_ps(_mm512_mask_shuffle_epi8(
            _mm512_castps_si512(splat(kBias)), 0x1111111111111111ULL << kPlace, quants, sources));
    }
};

template <class Reader>
BP_INLINE inline void expand_tile(const Reader &reader, uint32_t row, Bf16Group &out) {
    using Quant = BiasedQuant<Reader::kBits>;
    constexpr float kZero = Quant::kBias + centre_of(Reader::kBits) + Reader::kZero;
    Floats scales[Reader::kParts];
    Floats offsets[Reader::kParts];
    unrolled<Reader::kParts>([&](auto part) BP_INLINE {
        scales[part] = reader.scale(part, row);
        if constexpr (Reader::kHasOffset) {
            offsets[part] = multiply_add(scales[part], splat(-kZero), reader.offset(part, row));
        } else {
            offsets[part] = scales[part] * splat(-kZero);
        }
    });
    const auto weights = [&](Ints quants, int byte, int part) BP_INLINE {
        return multiply_add(Quant::of(quants, byte), scales[part], offsets[part]);
    };
    Ints steps[kGroupSteps];
    unrolled<kGroupSteps>([&](auto step)
                              BP_INLINE { steps[step] = reader.template quants<step>(row); });
    unrolled<kGroupSteps / 2>([&](auto step) BP_INLINE {
        const Ints low = steps[step];
        const Ints high = steps[step + kGroupSteps / 2];
        unrolled<4>([&](auto byte) BP_INLINE {
            store_words(out.pairs[row / kLanes][4 * step + byte],
                        bf16_pairs(weights(low, byte, 0), weights(high, byte, Reader::kParts - 1)));
        });
    });
}

// Some columns of a strip that has `width` in all.
struct StripPart {
    const std::byte *strip;
    uint32_t width;
    uint32_t first;
    uint32_t count;
};

// Expands one part, and asks memory for as many columns of the next.
using Expander = void (*)(const StripPart &part, const StripPart &next, Bf16Group *panel);

template <size_t GroupBytes>
BP_INLINE inline void prefetch_group(const void *groups, size_t group) {
    unrolled<(GroupBytes + kCacheLine - 1) / kCacheLine>([&](auto line) BP_INLINE {
        prefetch(groups, static_cast<ptrdiff_t>(group * GroupBytes + line * kCacheLine));
    });
}

template <class Reader>
void expand_quantized(const StripPart &part, const StripPart &next, Bf16Group *panel) {
    const auto blocks_of = [](const StripPart &of) {
        return reinterpret_cast<const typename Reader::Block *>(of.strip) +
               of.first / kGroupColumns / Reader::kBlockGroups;
    };
    const auto *blocks = blocks_of(part);
    const void *wanted = blocks_of(next);
    Reader::for_tiles(blocks, part.count / kGroupColumns,
                      [&](const Reader &tile, uint32_t group, uint32_t row) BP_INLINE {
                          if (row == 0) {
                              prefetch_group<sizeof *blocks / Reader::kBlockGroups>(wanted, group);
                          }
                          expand_tile(tile, row, panel[group]);
                      });
}

// Zeros fill the last group.
template <bp_type Type, bool Remainder = false>
void expand_floats(const StripPart &part, const StripPart &next, Bf16Group *panel) {
    for (uint32_t first_row = 0; first_row < kStripRows; first_row += kLanes) {
        for (uint32_t group = 0; group * kGroupColumns < part.count; ++group) {
            const uint32_t column = part.first + group * kGroupColumns;
            Floats square[kLanes];
            unrolled<kLanes>([&](auto i) BP_INLINE {
                using Row = FloatRow<Type>;
                prefetch_group<Row::bytes_of(kGroupColumns)>(
                    Row(next.strip, part.width, first_row + i).start() + Row::bytes_of(next.first),
                    group);
                const Row row(part.strip, part.width, first_row + i);
                const Floats low = row.padded(column);
                const Floats high = row.padded(column + kGroupPairs);
                square[i] = _mm512_castsi512_ps(Remainder ? remainder_pairs(low, high)
                                                          : bf16_pairs(low, high));
            });
            transpose(square);
            std::memcpy(panel[group].pairs[first_row / kLanes], square, sizeof square);
        }
    }
}

// Weights are the sum of these panels.
struct Terms {
    Expander rounded;
    Expander remainder; // may be null
    bool are_floats;    // then they also meet the remainders of the activations
};

inline Terms terms_of(bp_type type) {
    return formats::with_type(type, []<bp_type Type>() -> Terms {
        if constexpr (formats::has_integers(Type)) {
            return {expand_quantized<ReaderOf<Type>>};
        } else if constexpr (Type == BP_TYPE_F32 || Type == BP_TYPE_F16) {
            return {expand_floats<Type>, expand_floats<Type, true>, true};
        } else {
            return {expand_floats<Type>, nullptr, !formats::is_quantized(Type)};
        }
    });
}

} // namespace backplane::cpu::BP_CPU_VARIANT
