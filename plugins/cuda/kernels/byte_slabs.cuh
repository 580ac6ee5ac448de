// The slabs whose quants are decoded four at a time into bytes: those of codebooks, of ternary
// weights in base 3, and of single bits. Each has the members of SlabQuants that kernels use.
#pragma once

#include "backplane/codebooks.hpp"
#include "quants.cuh"

namespace backplane::cuda {

// Returns the column, of a lane's 32, that byte `place` of bytes(row, index) has.
constexpr int column_of_byte(int index, int place) {
    return index / 2 * 8 + index % 2 * 2 + place / 2 + place % 2 * 4;
}

// A lane has the whole words of its upper row, those of its lower row, and a word with the halves
// of both. The tails of both follow in a last, narrow plane.
template <bp_type Type, class Decoder, int Excess>
struct ByteSlab {
    static constexpr bool kIsQuantized = true;
    static constexpr bp_type kType = Type;
    static constexpr RowParts kParts = row_parts(Type);
    static constexpr int kWords = 2 * kParts.words + kParts.half_bits / 16;
    static constexpr int kScaledPairs = kLanePairs / formats::format_of(Type).parts();
    static constexpr int kExcess = Excess;
    static constexpr int kOddFactor = 1;

    LaneWords<kWords> own;
    uint32_t tails;
    uint2 shared;

    static BP_DEVICE uint32_t tail_offset(uint32_t lane) {
        return 4 * kWarpSize * kWords + lane * kParts.tail_bits / 4;
    }

    BP_DEVICE void load(const std::byte *tile, uint32_t slab, TileShape shape) {
        const std::byte *first = tile + slab * kSlabBytes<Type>;
        own.load(first);
        if constexpr (kParts.tail_bits != 0) {
            using Tails = std::conditional_t<kParts.tail_bits == 8, uint16_t, uint8_t>;
            tails = __ldg(reinterpret_cast<const Tails *>(first + tail_offset(lane_index())));
        }
        shared = load_block_scales<Type>(tile, slab, shape);
    }

    BP_DEVICE uint32_t word(int row, int index) const {
        return own.words[kParts.words * row + index];
    }

    // Returns `count` bits of a row's half and tail, counted through both.
    BP_DEVICE uint32_t rest(int row, int first, int count) const {
        const uint32_t bits = first < kParts.half_bits
                                  ? own.words[kWords - 1] >> (16 * row + first)
                                  : tails >> (kParts.tail_bits * row + first - kParts.half_bits);
        return bits & ((1U << count) - 1);
    }

    BP_DEVICE half2 integers(int row, int pair) const {
        const uint32_t four =
            static_cast<const Decoder *>(this)->bytes(row, pair / 4 * 2 + pair % 2);
        return __hsub2(as_half2(__byte_perm(four, 0x64, pair % 4 < 2 ? 0x4240 : 0x4341)),
                       __float2half2_rn(1024 + kExcess));
    }
};

// Bit `index` of each byte of a row's word is a quant of bytes(row, index).
template <bp_type Type>
struct BitSlab : ByteSlab<Type, BitSlab<Type>, 0> {
    BP_DEVICE uint32_t bytes(int row, int index) const {
        return this->word(row, 0) >> index & 0x01010101;
    }

    BP_DEVICE Scaling scaling(int row, int /*pair*/) const {
        const float scale = half_of(this->shared.x, row);
        return {2 * scale, -scale};
    }
};

// Each byte of a row's word and half is a fraction of 256 with five quants as its first digits in
// base 3. Two bytes are multiplied at once, so they give the first 30 bytes of bytes(row, index) in
// pairs. The last pair is the tail.
template <bp_type Type>
struct TernarySlab : ByteSlab<Type, TernarySlab<Type>, 1> {
    BP_DEVICE uint32_t bytes(int row, int index) const {
        return __byte_perm(pair_of(row, 2 * index), pair_of(row, 2 * index + 1), 0x7531);
    }

    BP_DEVICE Scaling scaling(int row, int /*pair*/) const {
        return {half_of(this->shared.x, row), 0};
    }

private:
    // Bytes 1 and 3 of the result are the quants.
    BP_DEVICE uint32_t pair_of(int row, int pair) const {
        if (pair == 15) {
            return this->rest(row, 16, 4) * 0x00400100 & 0x03000300;
        }
        const int at = pair < 10 ? pair / 5 : row;
        uint32_t fractions = __byte_perm(pair < 10 ? this->word(row, 0) : this->own.words[2], 0,
                                         at == 0 ? 0x4140 : 0x4342);
        BP_UNROLL
        for (int digit = 0; digit < pair % 5; ++digit) {
            fractions = fractions * 3 & 0x00ff00ff;
        }
        return fractions * 3;
    }
};

// The kit's codebook on the card, where it stays in the L1 cache as the weights pass it by.
template <bp_type Type>
struct CodebookEntries {
    static constexpr int kCount = 1 << formats::codebook_format_of(Type).index_bits;
    alignas(128) uint32_t all[kCount];

    static constexpr CodebookEntries copied() {
        CodebookEntries entries{};
        for (int i = 0; i < kCount; ++i) {
            entries.all[i] = formats::Codebook<Type>::kEntries[i];
        }
        return entries;
    }
};

template <bp_type Type>
BP_DEVICE_DATA const CodebookEntries<Type> codebook = CodebookEntries<Type>::copied();

// Returns four levels, each 128 too large, for a type that has at most four of each sign.
constexpr uint32_t biased_levels(bp_type type, int first) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) {
        word |= static_cast<uint32_t>(128 + formats::format_of(type).levels[first + i]) << 8 * i;
    }
    return word;
}

// A row has the low bytes of its indices, and then a word of signs if each weight has one. Bit
// 4n + o of that word is the sign of nibble n of octet o. The other fields follow as one run of
// bits: the tops of the indices, the signs that octets share, and the factors. Where the eighth
// sign follows from the others, the run begins in its place.
template <bp_type Type>
struct CodebookSlab : ByteSlab<Type, CodebookSlab<Type>, 128> {
    static constexpr formats::CodebookFormat kBook = formats::codebook_format_of(Type);
    static constexpr int kIndices = 32 / kBook.entry_length;
    static constexpr int kTopBits = kBook.index_bits - 8;
    static constexpr bool kHasSignWord = kBook.sign_bits >= 28;
    static constexpr int kBitsAmongSigns = kBook.sign_bits == 28 ? 4 : 0;
    static constexpr int kSharedSignsAt = kIndices * kTopBits;
    static constexpr int kFactorsAt = kSharedSignsAt + (kHasSignWord ? 0 : kBook.sign_bits);

    // Entries of eight quants have so few levels that one permutation looks up four with their
    // signs.
    static constexpr bool kHasFewLevels = kBook.entry_length == 8;

    BP_DEVICE uint32_t bytes(int row, int index) const {
        if constexpr (kHasFewLevels) {
            constexpr uint32_t kLevels[] = {biased_levels(Type, 0), biased_levels(Type, 8)};
            return permute(kLevels[0], kLevels[1], nibbles(row, index / 2) >> 16 * (index % 2));
        } else {
            return look_up_levels<Type>(nibbles(row, index / 2), index % 2);
        }
    }

    // The divisor is left to MatrixRange::scale.
    BP_DEVICE Scaling scaling(int row, int pair) const {
        const int part = pair / CodebookSlab::kScaledPairs;
        const uint32_t factor =
            field(row, kFactorsAt + part * kBook.factor_bits, kBook.factor_bits);
        const float odd = 2 * __uint_as_float(0x4b000000 | factor) - (0x1p24f - 1);
        return {half_of(this->shared.x, row) * odd, 0};
    }

private:
    BP_DEVICE uint32_t field(int row, int first, int count) const {
        return first < kBitsAmongSigns
                   ? this->word(row, kIndices / 4) >> (28 + first) & ((1U << count) - 1)
                   : this->rest(row, first - kBitsAmongSigns, count);
    }

    BP_DEVICE uint32_t entry(int row, int index) const {
        uint32_t at = __byte_perm(this->word(row, index / 4), 0, 0x4440 + index % 4);
        if constexpr (kTopBits != 0) {
            at |= field(row, index * kTopBits, kTopBits) << 8;
        }
        return __ldg(codebook<Type>.all + at);
    }

    BP_DEVICE uint32_t all_signs(int row) const {
        const uint32_t stored = this->word(row, kIndices / 4);
        if constexpr (kBitsAmongSigns == 0) {
            return stored;
        } else {
            // The top nibble of `folded` is the exclusive or of all eight.
            uint32_t folded = stored ^ stored << 16;
            folded ^= folded << 8;
            folded ^= folded << 4;
            return stored ^ (folded & 0xf0000000);
        }
    }

    BP_DEVICE uint32_t nibbles(int row, int octet) const {
        constexpr int kSignBit = kHasFewLevels ? 2 : 3;
        constexpr uint32_t kSigns = 0x11111111U << kSignBit;
        const uint32_t quants = kHasFewLevels
                                    ? entry(row, octet)
                                    : entry(row, 2 * octet) + 16 * entry(row, 2 * octet + 1);
        if constexpr (kHasSignWord) {
            const uint32_t signs = all_signs(row);
            return insert(octet <= kSignBit ? signs << (kSignBit - octet)
                                            : signs >> (octet - kSignBit),
                          kSigns, quants);
        } else {
            return quants + kSigns * field(row, kSharedSignsAt + octet % kBook.sign_bits, 1);
        }
    }
};

} // namespace backplane::cuda
