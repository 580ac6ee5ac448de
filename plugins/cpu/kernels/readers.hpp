// How each packed block turns into vectors. A tile is the kLanes rows of a strip that start at
// `row`. For a tile, a reader gives
//
//     weight = scale * (quant - kZero) + offset
//
// with one scale and offset for each of the kParts parts of a group. Quants of 5 and 6 bits count
// as centred: the matmul subtracts 16 or 32 from them in integers (see Dot). A reader's kBits is
// the width that it unpacks to, so that types can share the kernels of a panel.
#pragma once

#include "kernels.hpp"
#include "simd.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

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
    } else {
        const Ints nibbles = bits(Step % 4, Step / 4 * 4, 4, 0);
        if constexpr (Bits == 5) {
            return nibbles | bits(4, Step, 1, 4);
        }
        return nibbles;
    }
}

// Quants of 3 bits unpack to 6. Levels become the quants of Q5_0 if they fit, or those of Q8_0.
consteval int unpacked_bits(const Format &format) {
    if (format.family == Family::kLevels) {
        return std::ranges::min(format.levels) >= -16 && std::ranges::max(format.levels) < 16 ? 5
                                                                                              : 8;
    }
    return format.bits == 3 ? 6 : format.bits;
}

// Reads one group of a run of blocks.
template <bp_type Type>
struct StripReader {
    using Block = StripBlock<Type>;
    static constexpr Format kFormat = format_of(Type);
    static constexpr uint32_t kBlockGroups = kFormat.length / kGroupColumns;
    static constexpr int kBits = unpacked_bits(kFormat);
    static constexpr int kParts = kFormat.parts();
    static constexpr bool kHasOffset = kFormat.has_offset();

    // This is the unpacked quant that stands for 0, and kZero is what Dot leaves of it.
    static constexpr int kMiddle = kFormat.family == Family::kLevels
                                       ? 1 << (kBits - 1)
                                       : kFormat.zero << (kBits - kFormat.bits);
    static constexpr int kZero =
        kHasOffset ? 0 : kMiddle - (Dot<kBits>::kSignedQuants ? 128 : centre_of(kBits));
    static_assert(kFormat.bits != 3 || kFormat.scaling == Scaling::kSuper);
    static_assert(kParts == 1 ? kBits != 6 : kBits != 5 && kZero == 0,
                  "the kernels cannot centre these quants in groups of this length");
    static_assert(!kHasOffset || (kFormat.family == Family::kLinear && kBits < 8));

    static constexpr Levels kQuants = [] {
        Levels quants = kFormat.levels;
        for (int8_t &quant : quants) {
            quant = static_cast<int8_t>(quant + centre_of(kBits) + kZero);
        }
        return quants;
    }();

    StripReader(const Block *blocks, uint32_t index)
        : block(blocks[index / kBlockGroups]), group(index % kBlockGroups) {}

    template <int Step>
    BP_INLINE Ints quants(uint32_t row) const {
        const Ints stored = unpack<Step>(block.groups[group], row);
        if constexpr (kFormat.family == Family::kLevels) {
            return look_up<kQuants>(stored);
        } else {
            static_assert(kFormat.family == Family::kLinear);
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
        } else {
            static_assert(kFormat.scaling == Scaling::kHalf || kFormat.scaling == Scaling::kAffine);
            return load_halves(block.scales + row);
        }
    }

    Floats offset(int part, uint32_t row) const {
        Floats lowest;
        if constexpr (kFormat.scaling == Scaling::kAffine) {
            lowest = load_halves(block.offsets + row);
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
