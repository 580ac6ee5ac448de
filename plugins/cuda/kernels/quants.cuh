// The quants of a slab, and how they become f16.
//
// Lane 4q + t holds columns 32t to 32t + 31 of rows q and q + 8: its upper and lower row. Its words
// lie in planes, so that a warp's loads are contiguous: 16 bytes a lane while there are four words
// left, and then 4. First come the quants of both rows, then the words that scale them.
#pragma once

#include <type_traits>

#include "operand.cuh"

namespace backplane::cuda {

template <bp_type Layout>
constexpr uint32_t kSlabBytes = slab_bytes(Layout);

// weight = scale * (quant - zero) + offset
struct Scaling {
    float scale;
    float offset;
};

BP_DEVICE float half_of(uint32_t word, int index) {
    return index == 0 ? __low2float(as_half2(word)) : __high2float(as_half2(word));
}

// After a tile's slabs, each block has the scales of a quad's upper and lower row, for each quad.
template <bp_type Layout>
BP_DEVICE uint32_t block_scales_offset(uint32_t slab_count, uint32_t block, uint32_t quad) {
    constexpr uint32_t kBytes = block_scale_bytes(Layout);
    return slab_count * kSlabBytes<Layout> + (block * kTileRows + 2 * quad) * kBytes;
}

// Returns those of a lane: a word for each row, or one word for both.
template <bp_type Layout>
BP_DEVICE uint2 load_block_scales(const std::byte *tile, uint32_t slab, TileShape shape) {
    constexpr uint32_t kBytes = block_scale_bytes(Layout);
    constexpr bool kIsSuperBlock = formats::format_of(Layout).has_factors();
    const uint32_t block = kIsSuperBlock ? slab / 2 : (4 * slab + quad_lane()) >> shape.scale_shift;
    const std::byte *scales =
        tile + block_scales_offset<Layout>(shape.slab_count, block, quad_index());
    if constexpr (kBytes == 4) {
        return __ldg(reinterpret_cast<const uint2 *>(scales));
    } else {
        return {kBytes == 2 ? __ldg(reinterpret_cast<const uint32_t *>(scales)) : 0, 0};
    }
}

template <int Count>
struct LaneWords {
    uint32_t words[Count];

    static constexpr int kWide = Count / 4;

    BP_DEVICE void load(const std::byte *slab) {
        const std::byte *wide = settled(slab + 16 * lane_index());
        const std::byte *narrow = settled(slab + 4 * lane_index());
        BP_UNROLL
        for (int i = 0; i < kWide; ++i) {
            const uint4 four = load_four_once(wide + offset(4 * i, 0));
            words[4 * i] = four.x;
            words[4 * i + 1] = four.y;
            words[4 * i + 2] = four.z;
            words[4 * i + 3] = four.w;
        }
        BP_UNROLL
        for (int i = 4 * kWide; i < Count; ++i) {
            words[i] = load_once(narrow + offset(i, 0));
        }
    }

    static BP_DEVICE uint32_t offset(int word, uint32_t lane) {
        return word < 4 * kWide ? (word / 4 * kWarpSize + lane) * 16 + word % 4 * 4
                                : (word * kWarpSize + lane) * 4;
    }
};

// Returns the sign that the eight levels from `first` on share, or 0 if they do not.
constexpr int sign_of_levels(bp_type type, int first) {
    bool has[] = {false, false};
    for (int i = first; i < first + 8; ++i) {
        const int level = formats::format_of(type).levels[i];
        has[0] |= level < 0;
        has[1] |= level > 0 || level == -128;
    }
    return has[0] == has[1] ? 0 : has[0] ? -1 : 1;
}

// Returns the magnitudes of four levels from `first` on, a byte each.
constexpr uint32_t level_word(bp_type type, int first) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) {
        const int level = formats::format_of(type).levels[first + i];
        word |= static_cast<uint32_t>(level < 0 ? -level : level) << 8 * i;
    }
    return word;
}

// The levels of the nibbles in one half of a word, each 128 too large. A permutation picks
// among eight bytes, or with a nibble's top bit gives the sign of one. Magnitudes have no sign,
// so each half of the table gives zeros for the nibbles of the other.
template <bp_type Type>
BP_DEVICE uint32_t look_up_levels(uint32_t nibbles, int half) {
    constexpr int kSigns[] = {sign_of_levels(Type, 0), sign_of_levels(Type, 8)};
    static_assert(kSigns[0] != 0 && kSigns[1] != 0);
    constexpr uint32_t kTable[] = {level_word(Type, 0), level_word(Type, 4), level_word(Type, 8),
                                   level_word(Type, 12)};
    return 0x80808080 + kSigns[0] * permute(kTable[0], kTable[1], nibbles >> 16 * half) +
           kSigns[1] * permute(kTable[2], kTable[3], (nibbles ^ 0x88888888) >> 16 * half);
}

// A word of quants has those of even columns in its low half and their odd neighbours in its high
// half. One mask then yields a pair, and setting 0x6400 in each half makes it the f16 1024 + quant.
//
// A quant is a low field of 2, 4 or 8 bits, and a top field of what remains. A row has n words for
// a field of n bits, and a pair is at bit `pair * n` of their halves. The low fields of both rows
// come before the top ones. Quants of 8 bits are made unsigned, and indices of levels are nibbles
// in the order of `bytes`.
template <bp_type Type>
struct SlabQuants {
    static constexpr bool kIsQuantized = true;
    static constexpr bp_type kType = Type;
    static constexpr int kBits = formats::format_of(Type).bits;
    static constexpr int kZero = formats::format_of(Type).zero;
    static constexpr bool kHasLevels = formats::format_of(Type).family == formats::Family::kLevels;
    static_assert(kHasLevels || formats::format_of(Type).family == formats::Family::kLinear);
    static constexpr int kLowBits = kBits == 8 ? 8 : kBits >= 4 ? 4 : 2;
    static constexpr int kTopBits = kBits - kLowBits;
    static constexpr int kWords = kSlabBytes<Type> / (4 * kWarpSize);
    static constexpr int kScaleWord = 2 * kBits;

    // This many of a lane's pairs in a row share a scale.
    static constexpr int kScaledPairs = kLanePairs / formats::format_of(Type).parts();

    LaneWords<kWords> own;
    uint2 shared; // the scales of the block

    BP_DEVICE void load(const std::byte *tile, uint32_t slab, TileShape shape) {
        own.load(tile + slab * kSlabBytes<Type>);
        shared = load_block_scales<Type>(tile, slab, shape);
    }

    // Two quants or their levels, each too large by excess(pair).
    BP_DEVICE uint32_t biased(int row, int pair) const {
        constexpr uint32_t kLowMask = 0x00010001 * ((1 << kLowBits) - 1);
        const uint32_t word = own.words[kLowBits * row + pair * kLowBits / 16];
        const int at = pair * kLowBits % 16;
        if constexpr (kHasLevels) {
            return __byte_perm(look_up_levels<Type>(word, pair % 2), 0x64,
                               at < 8 ? 0x4240 : 0x4341);
        } else if constexpr (kBits == 8) {
            return __byte_perm(word, 0x64, at == 0 ? 0x4240 : 0x4341);
        } else if constexpr (kTopBits == 0) {
            const int place = place_of(pair);
            return insert(word >> (at - place), kLowMask << place, kBias - place * kExponentUnit);
        } else {
            constexpr uint32_t kTopMask = 0x00010001 * ((1 << kTopBits) - 1) << kLowBits;
            const uint32_t top = own.words[2 * kLowBits + kTopBits * row + pair * kTopBits / 16];
            const int distance = pair * kTopBits % 16 - kLowBits;
            const uint32_t moved = distance >= 0 ? top >> distance : top << -distance;
            return insert(moved, kTopMask, insert(word >> at, kLowMask, kBias));
        }
    }

    // Word `index` of a row's eight, each of four unsigned quants or levels that are kExcess too
    // large. Of each eight columns, an even word has 0, 4, 1 and 5, and the next has 2, 6, 3 and 7,
    // with its bytes multiplied by kOddFactor.
    static constexpr int kExcess = kHasLevels ? 128 : kZero;
    static constexpr int kOddFactor = kBits == 4 && !kHasLevels ? 16 : 1;

    BP_DEVICE uint32_t bytes(int row, int index) const {
        if constexpr (kHasLevels) {
            return look_up_levels<Type>(own.words[kLowBits * row + index / 2], index % 2);
        } else {
            const int place = kOddFactor != 1 ? index % 2 * 4 : 0;
            const uint32_t low = field_bytes<kLowBits>(kLowBits * row, index, place) &
                                 0x01010101 * ((1U << kLowBits) - 1) << place;
            if constexpr (kTopBits == 0) {
                return low;
            } else {
                return insert(field_bytes<kTopBits>(2 * kLowBits + kTopBits * row, index, kLowBits),
                              0x01010101 * ((1 << kTopBits) - 1) << kLowBits, low);
            }
        }
    }

    static BP_DEVICE half2 excess(int pair) {
        return __float2half2_rn((1024 >> place_of(pair)) + kExcess);
    }

    // quant - kZero, or the quant's level, exactly.
    BP_DEVICE half2 integers(int row, int pair) const {
        return __hsub2(as_half2(biased(row, pair)), excess(pair));
    }

private:
    static constexpr uint32_t kBias = 0x64006400;
    static constexpr uint32_t kExponentUnit = 0x04000400;

    // Within a byte a pair is taken where it lies, which saves a shift. A lower exponent makes up
    // for that.
    static constexpr int place_of(int pair) {
        return kTopBits == 0 && !kHasLevels ? pair * kLowBits % 8 : 0;
    }

    // Brings a field of the quants of bytes(row, index) to bit `place` of each byte, among other
    // bits.
    template <int FieldBits>
    BP_DEVICE uint32_t field_bytes(int first_word, int index, int place) const {
        const int at = (index / 2 * 4 + index % 2) * FieldBits;
        const int later = at + 2 * FieldBits;
        uint32_t word = own.words[first_word + at / 16];
        if constexpr (FieldBits != 4) {
            word = __byte_perm(word, own.words[first_word + later / 16] >> 2 * FieldBits % 8,
                               0x6240 + 0x0101 * (at / 8 % 2) + 0x1010 * (later / 8 % 2));
        }
        return at % 8 >= place ? word >> (at % 8 - place) : word << (place - at % 8);
    }
};

} // namespace backplane::cuda
