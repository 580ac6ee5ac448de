// From the blocks of a file into slabs. Each function writes 32 weights of one row, in tiles that
// start out as zeros, which is what padding needs.
#pragma once

#include "formats.cuh"

namespace backplane::cuda {

// Where the 32 weights go.
template <class Slab>
struct LanePlace {
    std::byte *slab;
    uint32_t lane;
    uint32_t lower; // 1 for the lane's lower row

    BP_DEVICE LanePlace(std::byte *tile, uint32_t row, uint32_t column)
        : slab(tile + column / kSlabColumns * kSlabBytes<Slab::kType>),
          lane(row % 8 * 4 + column / 32 % 4), lower(row % kTileRows / 8) {}

    BP_DEVICE uint32_t &word(int index) const {
        return *reinterpret_cast<uint32_t *>(slab + LaneWords<Slab::kWords>::offset(index, lane));
    }

    // This row's half of a word that both rows share.
    BP_DEVICE uint16_t &half(int index) const {
        return reinterpret_cast<uint16_t *>(&word(index))[lower];
    }
};

struct LaneQuants {
    uint32_t fours[8];

    BP_DEVICE uint32_t operator[](int i) const { return fours[i / 4] >> i % 4 * 8 & 0xff; }
};

template <bp_type Type>
BP_DEVICE LaneQuants read_quants(const formats::Block<Type> &block, int group) {
    LaneQuants quants;
    BP_UNROLL
    for (int i = 0; i < 8; ++i) {
        quants.fours[i] = formats::four_quants<Type>(block, 32 * group + 4 * i);
    }
    return quants;
}

// Returns what a lane keeps to scale one group of 32 weights: 16 bits, or 32 for kAffine.
template <bp_type Type>
BP_DEVICE uint32_t own_scales(const formats::Block<Type> &block, int group) {
    constexpr formats::Scaling kScaling = formats::format_of(Type).scaling;
    if constexpr (kScaling == formats::Scaling::kHalf) {
        return block.scale;
    } else if constexpr (kScaling == formats::Scaling::kAffine) {
        return block.scale | uint32_t{block.offset} << 16;
    } else if constexpr (kScaling == formats::Scaling::kPower) {
        return __float_as_uint(ldexpf(1, block.exponent - 128)) >> 16;
    } else if constexpr (kScaling == formats::Scaling::kSuper) {
        constexpr int kParts = formats::format_of(Type).parts();
        const int second = kParts == 2 ? formats::factor_of<Type>(block, 2 * group + 1) : 0;
        return (formats::factor_of<Type>(block, kParts * group) + 128) | (second + 128) << 8;
    } else if constexpr (kScaling == formats::Scaling::kSuperAffine) {
        uint8_t factor;
        uint8_t minimum;
        bp_k_group(block.groups, group, &factor, &minimum);
        return factor | minimum << 8;
    } else if constexpr (formats::format_of(Type).has_tiny_factors()) {
        const auto magnitude = [&](int i) {
            return block.factors[i] == 0x7f ? 0 : block.factors[i] & 0x7f;
        };
        return magnitude(2 * group) | magnitude(2 * group + 1) << 8;
    } else {
        static_assert(kScaling == formats::Scaling::kSuperNibbles);
        return block.groups[2 * group] | block.groups[2 * group + 1] << 8;
    }
}

// Returns the block_scale_bytes of a block.
template <bp_type Type>
BP_DEVICE uint32_t block_scales(const formats::Block<Type> &block) {
    constexpr formats::Format kFormat = formats::format_of(Type);
    if constexpr (kFormat.has_single_scale()) {
        return __float_as_uint(block.scale);
    } else if constexpr (kFormat.half_scales() == 0) {
        return __float_as_uint(1);
    } else if constexpr (kFormat.family == formats::Family::kCodebook) {
        return bp_codebook_scale(Type, &block);
    } else if constexpr (kFormat.scaling == formats::Scaling::kZeroPoint) {
        return block.scale | uint32_t{block.zero_point} << 16;
    } else if constexpr (kFormat.has_offset()) {
        return block.scale | uint32_t{block.minimum_scale} << 16;
    } else {
        return block.scale;
    }
}

// `scales` are those of own_scales, and are ignored where the slab keeps none.
template <class Slab>
BP_DEVICE void pack_fields(const LaneQuants &quants, uint32_t scales, LanePlace<Slab> place) {
    // This writes the words in which each quant has `count` of its bits, from `first` on.
    const auto pack_bits = [&](int first_word, int first, int count) {
        const int pairs = 16 / count;
        for (int index = 0; index < count; ++index) {
            uint32_t bits = 0;
            for (int i = 0; i < 2 * pairs; ++i) {
                const uint32_t quant =
                    quants[2 * pairs * index + i] ^ (Slab::kBits == 8 ? 0x80 : 0);
                bits |= (quant >> first & ((1 << count) - 1))
                        << (Slab::kHasLevels ? i / 4 * 4 + i % 2 * 8 + i % 4 / 2 * 16
                                             : i / 2 * count + i % 2 * 16);
            }
            place.word(first_word + place.lower * count + index) = bits;
        }
    };
    pack_bits(0, 0, Slab::kLowBits);
    if constexpr (Slab::kTopBits != 0) {
        pack_bits(2 * Slab::kLowBits, Slab::kLowBits, Slab::kTopBits);
    }
    if constexpr (Slab::kScaling == formats::Scaling::kAffine) {
        place.word(Slab::kScaleWord + place.lower) = scales;
    } else if constexpr (Slab::kWords > Slab::kScaleWord) {
        place.half(Slab::kScaleWord) = scales;
    }
}

// Writes a row of a ByteSlab: its words, and the bits of its half and its tail.
template <class Slab>
BP_DEVICE void write_parts(LanePlace<Slab> place, const uint32_t *words, uint32_t rest) {
    constexpr RowParts kParts = Slab::kParts;
    for (int i = 0; i < kParts.words; ++i) {
        place.word(kParts.words * place.lower + i) = words[i];
    }
    if constexpr (kParts.half_bits != 0) {
        place.half(Slab::kWords - 1) = rest;
    }
    if constexpr (kParts.tail_bits != 0) {
        const uint32_t bit = 8 * Slab::tail_offset(place.lane) + kParts.tail_bits * place.lower;
        atomicOr(reinterpret_cast<uint32_t *>(place.slab) + bit / 32,
                 rest >> kParts.half_bits << bit % 32);
    }
}

template <bp_type Type>
BP_DEVICE void pack_bytes(const formats::Block<Type> &block, int group,
                          LanePlace<BitSlab<Type>> place) {
    const LaneQuants quants = read_quants<Type>(block, group);
    uint32_t word = 0;
    BP_UNROLL
    for (int i = 0; i < 32; ++i) {
        word |= quants[column_of_byte(i % 8, i / 8)] << i;
    }
    write_parts(place, &word, 0);
}

template <bp_type Type>
BP_DEVICE void pack_bytes(const formats::Block<Type> &block, int group,
                          LanePlace<TernarySlab<Type>> place) {
    const LaneQuants quants = read_quants<Type>(block, group);
    const auto quant = [&](int pair, int second) {
        return quants[column_of_byte(pair / 2, pair % 2 * 2 + second)];
    };
    uint32_t words[2] = {0, (quant(15, 0) | quant(15, 1) << 2) << 16};
    BP_UNROLL
    for (int byte = 0; byte < 6; ++byte) {
        uint32_t number = 0;
        BP_UNROLL
        for (int digit = 0; digit < 5; ++digit) {
            number = 3 * number + quant(byte / 2 * 5 + digit, byte % 2);
        }
        words[byte / 4] |= divide_up(256 * number, 243) << byte % 4 * 8;
    }
    write_parts(place, words, words[1]);
}

template <bp_type Type>
BP_DEVICE void pack_bytes(const formats::Block<Type> &block, int group,
                          LanePlace<CodebookSlab<Type>> place) {
    using Slab = CodebookSlab<Type>;
    constexpr formats::CodebookFormat kBook = Slab::kBook;
    constexpr int kEntries = 8 / kBook.entry_length; // of an octet
    uint32_t words[Slab::kIndices / 4 + 1] = {};
    uint32_t &signs = words[Slab::kIndices / 4];
    uint32_t fields = 0;
    BP_UNROLL
    for (int i = 0; i < 4; ++i) {
        const bp_octet octet = bp_read_octet(Type, &block, 4 * group + i);
        BP_UNROLL
        for (int entry = 0; entry < kEntries; ++entry) {
            const int index = kEntries * i + entry;
            words[index / 4] |= octet.indices[entry] % 256 << index % 4 * 8;
            fields |= octet.indices[entry] / 256 << index * Slab::kTopBits;
        }
        BP_UNROLL
        for (int nibble = 0; nibble < kBook.sign_bits / 4; ++nibble) {
            signs |= (octet.signs >> (nibble / 2 + nibble % 2 * 4) & 1) << (4 * nibble + i);
        }
        if constexpr (!Slab::kHasSignWord) {
            fields |= octet.signs % 2 << (Slab::kSharedSignsAt + i % kBook.sign_bits);
        }
        fields |=
            octet.factor << (Slab::kFactorsAt + 4 * i / Slab::kScaledPairs * kBook.factor_bits);
    }
    signs |= Slab::kBitsAmongSigns != 0 ? fields << 28 : 0;
    write_parts(place, words, fields >> Slab::kBitsAmongSigns);
}

// `count` of the 32 quants are real.
BP_DEVICE void pack_fp8(const bp_e4m3 *quants, uint32_t count, LanePlace<Fp8Slab> place) {
    for (uint32_t i = 0; i < count; ++i) {
        reinterpret_cast<uint8_t *>(&place.word(i / 4 * 2 + place.lower))[i % 4] = quants[i];
    }
}

template <class Slab>
BP_DEVICE void pack_floats(const RepackArguments &args, const std::byte *source_row,
                           uint32_t column, LanePlace<Slab> place) {
    constexpr uint32_t kRowHalves = Slab::kWords; // two rows of 16-bit pieces in kWords words
    const auto *source = reinterpret_cast<const uint16_t *>(source_row);
    const uint32_t first = column / 32 * kRowHalves;
    for (uint32_t i = 0; i < kRowHalves && 2 * (first + i) < args.row_bytes; ++i) {
        reinterpret_cast<uint16_t *>(&place.word((place.lower * kRowHalves + i) / 2))[i % 2] =
            source[first + i];
    }
}

// The first 32 weights of a block write its block_scales.
template <bp_type Type>
BP_DEVICE void pack_block_scales(const RepackArguments &args, uint32_t scales, uint32_t row,
                                 uint32_t column, std::byte *tile) {
    constexpr bp_type kLayout = layout_of(Type);
    constexpr uint32_t kShift = scale_shift(Type);
    if (column / 32 % (1U << kShift) == 0) {
        using Scales = std::conditional_t<block_scale_bytes(kLayout) == 4, uint32_t, uint16_t>;
        const uint32_t offset = block_scales_offset<kLayout>(divide_up(args.columns, kSlabColumns),
                                                             column / 32 >> kShift, row % 8);
        reinterpret_cast<Scales *>(tile + offset)[row % kTileRows / 8] = scales;
    }
}

template <bp_type Type>
BP_DEVICE void pack(const RepackArguments &args, const std::byte *source_row, uint32_t row,
                    uint32_t column, std::byte *tile) {
    constexpr bp_type kLayout = layout_of(Type);
    constexpr formats::Format kFormat = formats::format_of(Type);
    using Slab = SlabOf<kLayout>;
    const LanePlace<Slab> place(tile, row, column);
    const auto &block =
        reinterpret_cast<const formats::Block<Type> *>(source_row)[column / kFormat.length];
    const int group = column % kFormat.length / 32;
    if constexpr (Type == BP_TYPE_F8_E4M3) {
        pack_fp8(&block, min(32U, args.columns - column), place);
    } else if constexpr (std::is_same_v<Slab, Fp8Slab>) {
        pack_fp8(block.quants + 32 * group, 32, place);
    } else if constexpr (!Slab::kIsQuantized) {
        pack_floats(args, source_row, column, place);
    } else if constexpr (std::is_same_v<Slab, QuantizedSlab<kLayout>>) {
        uint32_t scales = 0;
        if constexpr (Slab::kWords > Slab::kScaleWord) {
            scales = own_scales<Type>(block, group);
        }
        pack_fields(read_quants<Type>(block, group), scales, place);
    } else {
        pack_bytes<Type>(block, group, place);
    }

    if constexpr (block_scale_bytes(kLayout) != 0) {
        pack_block_scales<Type>(args, block_scales<Type>(block), row, column, tile);
    }
}

} // namespace backplane::cuda
