// How each packed block turns into vectors. A tile is the kLanes rows of a strip that start at
// `row`. For a tile, a reader gives
//
//     weight = scale * (quant - kZero) + offset
//
// with one scale and offset for each of the kParts parts of a group. Quants of 5 and 6 bits count
// as centred: the product subtracts 16 or 32 from them in integers (see Dot). A reader's kBits is
// the width that it unpacks to, so that types can share the kernels of a panel.
#pragma once

#include <type_traits>

#include "kernels.hpp"
#include "simd.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

constexpr int centre_of(int bits) {
    return bits == 5 || bits == 6 ? 1 << (bits - 1) : 0;
}

inline Floats load_halves(const bp_f16 *from) {
    return load(reinterpret_cast<const Half *>(from));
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

// One group of a run of blocks.
template <class PackedBlock, int Bits>
struct PackedReader {
    using Block = PackedBlock;
    static constexpr int kBits = Bits;
    static constexpr uint32_t kBlockGroups = std::extent_v<decltype(Block::groups)>;
    static constexpr int kParts = 1;
    static constexpr int kZero = 0;
    static constexpr bool kHasOffset = false;

    PackedReader(const Block *blocks, uint32_t index)
        : block(blocks[index / kBlockGroups]), group(index % kBlockGroups) {}

    template <int Step>
    BP_INLINE Ints quants(uint32_t row) const {
        return unpack<Step>(block.groups[group], row);
    }

    const Block &block;
    size_t group;
};

template <int Bits>
struct SymmetricReader : PackedReader<SymmetricBlock<Bits>, Bits> {
    using SymmetricReader::PackedReader::PackedReader;
    static constexpr int kZero = Dot<Bits>::kSignedQuants ? 0 : (1 << (Bits - 1)) - centre_of(Bits);

    Floats scale(int /*part*/, uint32_t row) const { return load_halves(this->block.scales + row); }
};

template <int Bits>
struct AffineReader : PackedReader<AffineBlock<Bits>, Bits> {
    using AffineReader::PackedReader::PackedReader;
    static constexpr bool kHasOffset = true;

    Floats scale(int /*part*/, uint32_t row) const { return load_halves(this->block.scales + row); }

    Floats offset(int /*part*/, uint32_t row) const {
        const Floats lowest = load_halves(this->block.offsets + row);
        return Bits == 4 ? lowest : multiply_add(scale(0, row), splat(centre_of(Bits)), lowest);
    }
};

template <int Bits>
struct AffineSuperReader : PackedReader<AffineSuperBlock<Bits>, Bits> {
    using AffineSuperReader::PackedReader::PackedReader;
    static constexpr bool kHasOffset = true;

    Floats scale(int /*part*/, uint32_t row) const {
        return load_halves(this->block.scales + row) * load(this->block.factors[this->group] + row);
    }

    Floats offset(int /*part*/, uint32_t row) const {
        const Floats lowest = -(load_halves(this->block.minimum_scales + row) *
                                load(this->block.minimums[this->group] + row));
        return Bits == 4 ? lowest : multiply_add(scale(0, row), splat(centre_of(Bits)), lowest);
    }
};

struct PairSuperReader : PackedReader<PairSuperBlock, 2> {
    using PackedReader::PackedReader;
    static constexpr int kParts = 2;
    static constexpr bool kHasOffset = true;

    Floats scale(int part, uint32_t row) const {
        return load_halves(block.scales + row) * to_floats(both(part, row) & splat_word(15));
    }

    Floats offset(int part, uint32_t row) const {
        return -(load_halves(block.minimum_scales + row) *
                 to_floats(shift_right(both(part, row), 4)));
    }

    Ints both(int part, uint32_t row) const {
        return load_bytes(block.factors_and_minimums[2 * group + part] + row);
    }
};

template <int Bits, int Parts>
struct SymmetricSuperReader : PackedReader<SymmetricSuperBlock<Bits, Parts>, Bits == 3 ? 6 : Bits> {
    using SymmetricSuperReader::PackedReader::PackedReader;
    static constexpr int kParts = Parts;

    Floats scale(int part, uint32_t row) const {
        const Floats whole = load_halves(this->block.scales + row);
        return (Bits == 3 ? whole * splat(0.125f) : whole) *
               load(this->block.factors[Parts * this->group + part] + row);
    }
};

struct ExponentReader : PackedReader<ExponentBlock, 4> {
    using PackedReader::PackedReader;

    Floats scale(int /*part*/, uint32_t row) const {
        return reinterpret_cast<Floats>(shift_left(load_bytes(block.exponents + row), 23));
    }
};

// For nibbles that stand for the levels of a table, which become the quants of Q5_0 or Q8_0.
template <class NibbleReader, Levels Table, int Bits>
struct LevelReader : NibbleReader {
    using NibbleReader::NibbleReader;
    static constexpr int kBits = Bits;
    static constexpr int kZero = SymmetricReader<Bits>::kZero;

    static constexpr Levels kQuants = [] {
        Levels quants = Table;
        for (int8_t &quant : quants) {
            quant = static_cast<int8_t>(quant + centre_of(Bits) + kZero);
        }
        return quants;
    }();

    template <int Step>
    BP_INLINE Ints quants(uint32_t row) const {
        return look_up<kQuants>(NibbleReader::template quants<Step>(row));
    }
};

// pick<Reader>() for the reader of a quantized type, and an empty result for any other type.
template <class Pick>
auto with_reader(bp_type type, Pick pick) {
    constexpr Levels kIq4Levels = BP_IQ4_LEVELS;
    constexpr Levels kMxfp4Levels = BP_MXFP4_LEVELS;
    switch (type) {
    case BP_TYPE_Q4_0:
        return pick.template operator()<SymmetricReader<4>>();
    case BP_TYPE_Q4_1:
        return pick.template operator()<AffineReader<4>>();
    case BP_TYPE_Q5_0:
        return pick.template operator()<SymmetricReader<5>>();
    case BP_TYPE_Q5_1:
        return pick.template operator()<AffineReader<5>>();
    case BP_TYPE_Q8_0:
        return pick.template operator()<SymmetricReader<8>>();
    case BP_TYPE_IQ4_NL:
        return pick.template operator()<LevelReader<SymmetricReader<4>, kIq4Levels, 8>>();
    case BP_TYPE_MXFP4:
        return pick.template operator()<LevelReader<ExponentReader, kMxfp4Levels, 5>>();
    case BP_TYPE_Q2_K:
        return pick.template operator()<PairSuperReader>();
    case BP_TYPE_Q3_K:
        return pick.template operator()<SymmetricSuperReader<3, 2>>();
    case BP_TYPE_Q4_K:
        return pick.template operator()<AffineSuperReader<4>>();
    case BP_TYPE_Q5_K:
        return pick.template operator()<AffineSuperReader<5>>();
    case BP_TYPE_Q6_K:
        return pick.template operator()<SymmetricSuperReader<6, 2>>();
    case BP_TYPE_IQ4_XS:
        return pick.template operator()<LevelReader<SymmetricSuperReader<4, 1>, kIq4Levels, 8>>();
    default:
        return decltype(pick.template operator()<PairSuperReader>()) {};
    }
}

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
