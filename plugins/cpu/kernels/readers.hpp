// How each packed block turns into vectors. A tile is the kLanes rows of a strip that start at
// `row`. For a tile, a reader gives
//
//     weight = scale * (quant - kZero) + offset
//
// with one scale and offset for each of the kParts parts of a group. Quants of 5 and 6 bits count
// as centred: the matmul subtracts 16 or 32 from them in integers (see Dot). A reader's kBits is
// the width that it unpacks to, so that types can share the kernels of a panel.
//
// A reader's for_tiles calls body(tile, group, row) for each tile of some groups, which are whole
// blocks. The tile's `quants`, `scale` and `offset` take that row.
#pragma once

#include "kernels.hpp"
#include "simd.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

// Ints, with the operators of unsigned lanes of 32 bits.
using Words [[gnu::vector_size(sizeof(Ints))]] = uint32_t;

inline Words as_words(Ints x) {
    return reinterpret_cast<Words>(x);
}

constexpr int centre_of(int bits) {
    return bits == 5 || bits == 6 ? 1 << (bits - 1) : 0;
}

inline Floats load_halves(const bp_f16 *from) {
    return load_finite(reinterpret_cast<const Half *>(from));
}

template <int Step, int Bits>
BP_INLINE inline Ints unpack(const Quants<Bits> &quants, uint32_t row) {
    // The `count` bits at `from` in each byte of a plane, moved to `to`.
    const auto bits = [&](int plane, int from, int count, int to) BP_INLINE {
        const Ints bytes = load_words(quants.planes[plane].words + row);
        const Ints moved =
            from >= to ? shift_right(bytes, from - to) : shift_left(bytes, to - from);
        return moved & splat_byte(((1 << count) - 1) << to);
    };
    if constexpr (Bits == 8) {
        const Ints bytes = load_words(quants.planes[Step].words + row);
        return Dot<8>::kSignedQuants ? bytes : bytes ^ splat_byte(0x80);
    } else if constexpr (Bits == 6) {
        constexpr int kFirst = Step / 4 * 3;
        if constexpr (Step % 4 < 3) {
            return bits(kFirst + Step % 4, 0, 6, 0);
        } else {
            return bits(kFirst, 6, 2, 0) | bits(kFirst + 1, 6, 2, 2) | bits(kFirst + 2, 6, 2, 4);
        }
    } else if constexpr (Bits == 3) { // times 8, which gives them the centre of 6 bits
        if constexpr (Step < 6) {
            return bits(Step / 2, Step % 2 == 0 ? 3 : 0, 3, 3);
        } else {
            return bits(Step - 6, 6, 2, 3) | bits(2, Step, 1, 5);
        }
    } else if constexpr (Bits == 2) {
        return bits(Step / 4, Step % 4 * 2, 2, 0);
    } else if constexpr (Bits == 1) { // times 2, so that 1 lies in the middle
        return bits(0, Step, 1, 1);
    } else {
        const Ints nibbles = bits(Step % 4, Step / 4 * 4, 4, 0);
        if constexpr (Bits == 5) {
            return nibbles | bits(4, Step, 1, 4);
        }
        return nibbles;
    }
}

// Quants of 1 bit unpack to 2, and those of 3 bits to 6. Levels become the narrowest quants that
// hold them; Dot can centre those of 5 bits only in whole groups.
consteval int unpacked_bits(const Format &format) {
    if (format.bits == 4 && format.has_levels()) {
        const int largest =
            std::max(-1 - std::ranges::min(format.levels), +std::ranges::max(format.levels));
        return largest < 16 && format.parts() == 1 ? 5 : largest < 32 ? 6 : largest < 64 ? 7 : 8;
    }
    return format.bits == 1 ? 2 : format.bits == 3 ? 6 : format.bits;
}

// The form that a type unpacks to.
template <bp_type Type>
struct Unpacked {
    using Block = StripBlock<Type>;
    static constexpr bp_type kType = Type;
    static constexpr Format kFormat = format_of(Type);
    static constexpr uint32_t kBlockGroups = kFormat.length / kGroupColumns;
    static constexpr int kBits = unpacked_bits(kFormat);
    static constexpr int kParts = kBits == 6 ? 2 : kFormat.parts();
    static constexpr bool kHasOffset = kFormat.has_offset();

    // This is the unpacked quant that stands for 0, and kZero is what Dot leaves of it.
    static constexpr int kMiddle = kFormat.bits == 1      ? 1
                                   : kFormat.has_levels() ? 1 << (kBits - 1)
                                                          : kFormat.zero << (kBits - kFormat.bits);
    static constexpr int kZero =
        kHasOffset ? 0 : kMiddle - (Dot<kBits>::kSignedQuants ? 128 : centre_of(kBits));
    static_assert(kFormat.bits != 3 || kFormat.scaling == Scaling::kSuper);
    static_assert(kParts == 1 || kBits != 5, "Dot cannot centre these quants in half a group");
    static_assert(!kHasOffset || (kFormat.family == Family::kLinear && kBits < 8));

    static constexpr Levels kQuants = [] {
        Levels quants = kFormat.levels;
        for (int8_t &quant : quants) {
            quant = static_cast<int8_t>(quant + centre_of(kBits) + kZero);
        }
        return quants;
    }();
};

// Reads one group of a run of blocks, of the family kLinear or kLevels.
template <bp_type Type>
struct StripReader : Unpacked<Type> {
    using Block = StripBlock<Type>;
    using Unpacked<Type>::kFormat;
    using Unpacked<Type>::kBlockGroups;
    using Unpacked<Type>::kBits;
    using Unpacked<Type>::kParts;

    template <class Body>
    BP_INLINE static void for_tiles(const Block *blocks, uint32_t group_count, Body body) {
        for (uint32_t index = 0; index < group_count; ++index) {
            for (uint32_t row = 0; row < kStripRows; row += kLanes) {
                body(StripReader(blocks, index), index, row);
            }
        }
    }

    StripReader(const Block *blocks, uint32_t index)
        : block(blocks[index / kBlockGroups]), group(index % kBlockGroups) {}

    template <int Step>
    BP_INLINE Ints quants(uint32_t row) const {
        const Ints stored = unpack<Step>(block.groups[group], row);
        if constexpr (kFormat.has_levels() && kFormat.bits == 4) {
            return look_up<Unpacked<Type>::kQuants>(stored);
        } else {
            static_assert(kFormat.family == Family::kLinear || kFormat.levels == Levels{-1, 1});
            return stored;
        }
    }

    Floats scale(int part, uint32_t row) const {
        if constexpr (kFormat.scaling == Scaling::kPower) {
            return reinterpret_cast<Floats>(shift_left(load_bytes(block.exponents + row), 23));
        } else if constexpr (kFormat.scaling == Scaling::kSuperNibbles) {
            return load_halves(block.scales + row) * to_floats(both(part, row) & splat_word(15));
        } else if constexpr (kFormat.has_factors()) {
            const Floats whole = load_halves(block.scales + row);
            return (kFormat.bits == 3 ? whole * splat(0.125f) : whole) *
                   load(block.factors[kParts * group + part] + row);
        } else if constexpr (kFormat.has_tiny_factors()) {
            const Words factors = as_words(load_bytes(block.factors[2 * group + part] + row));
            const auto step = reinterpret_cast<Floats>((factors << 20) + kTinyBias);
            if constexpr (kFormat.has_single_scale()) {
                return load(block.scales + row) * step;
            }
            return step;
        } else {
            static_assert(kFormat.half_scales() != 0);
            return load_halves(block.scales + row);
        }
    }

    Floats offset(int part, uint32_t row) const {
        Floats lowest;
        if constexpr (kFormat.scaling == Scaling::kAffine) {
            lowest = load_halves(block.offsets + row);
        } else if constexpr (kFormat.scaling == Scaling::kZeroPoint) {
            lowest = -(scale(part, row) * load_halves(block.zero_points + row));
        } else if constexpr (kFormat.scaling == Scaling::kSuperAffine) {
            lowest = -(load_halves(block.minimum_scales + row) * load(block.minimums[group] + row));
        } else {
            lowest = -(load_halves(block.minimum_scales + row) *
                       to_floats(shift_right(both(part, row), 4)));
        }
        constexpr int kCentre = centre_of(kBits);
        return kCentre == 0 ? lowest : multiply_add(scale(part, row), splat(kCentre), lowest);
    }

    Ints both(int part, uint32_t row) const {
        return load_bytes(block.factors_and_minimums[2 * group + part] + row);
    }

    const Block &block;
    size_t group;
};

// A group unpacked once, for many tokens: a byte for each quant, and floats for the rest.
struct alignas(kCacheLine) PanelGroup {
    Plane steps[kGroupSteps];
    float scales[2][kStripRows];
    float offsets[2][kStripRows];
};

template <int Bits, int Parts, int Zero, bool HasOffset>
struct PanelReader {
    using Block = PanelGroup;
    static constexpr int kBits = Bits;
    static constexpr int kParts = Parts;
    static constexpr int kZero = Zero;
    static constexpr bool kHasOffset = HasOffset;

    PanelReader(const Block *groups, uint32_t index) : group(groups[index]) {}

    template <int Step>
    BP_INLINE Ints quants(uint32_t row) const {
        return load_words(group.steps[Step].words + row);
    }

    Floats scale(int part, uint32_t row) const { return load(group.scales[part] + row); }
    Floats offset(int part, uint32_t row) const { return load(group.offsets[part] + row); }

    const PanelGroup &group;
};

template <class Reader>
using PanelReaderOf = PanelReader<Reader::kBits, Reader::kParts, Reader::kZero, Reader::kHasOffset>;

template <class Reader>
BP_INLINE inline void expand(const Reader &reader, uint32_t row, PanelGroup &panel) {
    unrolled<kGroupSteps>([&](auto step) BP_INLINE {
        store_words(panel.steps[step].words + row, reader.template quants<step>(row));
    });
    for (int part = 0; part < Reader::kParts; ++part) {
        store(panel.scales[part] + row, reader.scale(part, row));
        if constexpr (Reader::kHasOffset) {
            store(panel.offsets[part] + row, reader.offset(part, row));
        }
    }
}

} // namespace backplane::cpu::BP_CPU_VARIANT
