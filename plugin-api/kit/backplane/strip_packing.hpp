// For plugins written in C++: from the block layouts of a file to those of strips.hpp. No part of
// the ABI.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <span>

#include "backplane/decode.h"
#include "backplane/strips.hpp"

namespace backplane::strips {

struct StripFormat {
    uint32_t block_columns;
    uint32_t block_bytes;

    // `source` has `rows` <= kStripRows rows in the file's layout. Missing rows become zeros.
    void (*pack)(const std::byte *source, uint32_t rows, uint32_t columns, std::byte *strip);
};

namespace packing {

// One row of a group: for each step, a word of 4 quants. Loops over steps and groups are unrolled
// by pragma, or at a distribution's -O2 they would live in memory.
using Steps = std::array<uint32_t, kGroupSteps>;

using formats::field;

template <int Bits>
inline void store(const Steps &steps, uint32_t row, Quants<Bits> &quants) {
    const auto plane = [&](size_t index) -> uint32_t & { return quants.planes[index].words[row]; };
    if constexpr (Bits == 8) {
#pragma GCC unroll 8
        for (int step = 0; step < kGroupSteps; ++step) {
            plane(step) = steps[step];
        }
    } else if constexpr (Bits == 6) {
#pragma GCC unroll 8
        for (int index = 0; index < 6; ++index) {
            const int first = index / 3 * 4;
            plane(index) = steps[first + index % 3] | field(steps[first + 3], index % 3 * 2, 2)
                                                          << 6;
        }
    } else if constexpr (Bits == 3) {
        const uint32_t tops[] = {field(steps[6], 0, 2), field(steps[7], 0, 2),
                                 field(steps[6], 2, 1) | field(steps[7], 2, 1) << 1};
#pragma GCC unroll 8
        for (size_t index = 0; index < 3; ++index) {
            plane(index) = steps[2 * index + 1] | steps[2 * index] << 3 | tops[index] << 6;
        }
    } else if constexpr (Bits == 1) {
        uint32_t bits = 0;
#pragma GCC unroll 8
        for (int step = 0; step < kGroupSteps; ++step) {
            bits |= steps[step] << step;
        }
        plane(0) = bits;
    } else if constexpr (Bits == 2) {
        plane(0) = steps[0] | steps[1] << 2 | steps[2] << 4 | steps[3] << 6;
        plane(1) = steps[4] | steps[5] << 2 | steps[6] << 4 | steps[7] << 6;
    } else {
        static_assert(Bits == 4 || Bits == 5, "strips have no planes for quants of this width");
#pragma GCC unroll 8
        for (int step = 0; step < 4; ++step) {
            plane(step) = field(steps[step], 0, 4) | field(steps[step + 4], 0, 4) << 4;
        }
        if constexpr (Bits == 5) {
            uint32_t fifth_bits = 0;
#pragma GCC unroll 8
            for (int step = 0; step < kGroupSteps; ++step) {
                fifth_bits |= field(steps[step], 4, 1) << step;
            }
            plane(4) = fifth_bits;
        }
    }
}

template <bp_type Type>
void repack_trits(const formats::Block<Type> &source, uint32_t row, StripBlock<Type> &block) {
    constexpr int kSteps = format_of(Type).length / 4;
    block.scales[row] = source.scale;
#pragma GCC unroll 16
    for (int first = 0; first < kSteps; first += kPlaneTrits) {
        uint32_t numbers = 0; // from 0 to 242 in each byte
#pragma GCC unroll 8
        for (int step = first; step < first + kPlaneTrits; ++step) {
            numbers =
                3 * numbers + (step < kSteps ? formats::four_quants<Type>(source, 4 * step) : 0);
        }
        uint32_t fractions = 0;
        for (int shift = 0; shift < 32; shift += 8) {
            fractions |= ((numbers >> shift & 0xff) * 256 + 242) / 243 << shift;
        }
        block.planes[first / kPlaneTrits].words[row] = fractions;
    }
}

template <bp_type Type>
void repack_indices(const formats::Block<Type> &source, uint32_t row, StripBlock<Type> &block) {
    constexpr formats::CodebookFormat kFormat = formats::codebook_format_of(Type);
    constexpr CodebookLayout kLayout(Type);
    block.scales[row] = bp_codebook_scale(Type, &source);
    for (int group = 0; group < static_cast<int>(std::size(block.groups)); ++group) {
        uint32_t indices[2] = {};
        uint32_t factors[2] = {};
        uint32_t signs = 0;
        uint32_t extras = 0;
#pragma GCC unroll 4
        for (int place = 0; place < 4; ++place) {
            const bp_octet octet = bp_read_octet(Type, &source, 4 * group + place);
            for (int i = 0; i < kLayout.index_planes; ++i) {
                const int number = place * kLayout.index_planes + i;
                indices[number / 4] |= (octet.indices[i] & 0xff) << number % 4 * 8;
                extras |= octet.indices[i] >> 8 << number * kLayout.top_bits;
            }
            if constexpr (kLayout.has_sign_plane) {
                signs |= formats::spread_signs(octet.signs) << place;
            } else {
                extras |= (octet.signs & 1) << (kLayout.signs_at + place % kFormat.sign_bits);
            }
            factors[place / 2] = octet.factor;
        }
        for (int part = kLayout.hidden_factors; part < format_of(Type).parts(); ++part) {
            extras |= factors[part] << (kLayout.factors_at +
                                        (part - kLayout.hidden_factors) * kFormat.factor_bits);
        }

        uint32_t *words = block.groups[group];
        for (int plane = 0; plane < kLayout.index_planes; ++plane) {
            words[plane * kStripRows + row] = indices[plane];
        }
        if constexpr (kLayout.has_sign_plane) {
            words[kLayout.index_planes * kStripRows + row] =
                signs ^ factors[0] * kLayout.hidden_factors << 28;
        }
        auto *bytes = reinterpret_cast<uint8_t *>(words + kLayout.extras_word());
        for (int byte = 0; byte < kLayout.extra_bytes; ++byte) {
            bytes[byte * kStripRows + row] = static_cast<uint8_t>(extras >> 8 * byte);
        }
    }
}

// For each factor of NVFP4, its form in a strip, or 0 if it stands for 0.
inline constexpr std::array<uint8_t, 256> kTinyFactors = [] {
    std::array<uint8_t, 256> factors{};
    for (uint32_t byte = 1; byte < factors.size(); ++byte) {
        const uint32_t magnitude = byte & 0x7f;
        const int shift = std::max(4 - static_cast<int>(std::bit_width(magnitude)), 0);
        const bool is_zero = magnitude == 0 || byte == 0x7f;
        factors[byte] = is_zero ? 0 : static_cast<uint8_t>((magnitude << shift) + 8 * (3 - shift));
    }
    return factors;
}();

template <bp_type Type>
void repack_quants(const formats::Block<Type> &source, uint32_t row, StripBlock<Type> &block) {
    constexpr Format kFormat = format_of(Type);
    if constexpr (kFormat.scaling == Scaling::kPower) {
        block.exponents[row] = source.exponent == 0 ? 0 : source.exponent - 1;
    } else if constexpr (kFormat.scaling != Scaling::kTiny) {
        block.scales[row] = source.scale;
    }
    if constexpr (kFormat.scaling == Scaling::kAffine) {
        block.offsets[row] = source.offset;
    } else if constexpr (kFormat.scaling == Scaling::kZeroPoint) {
        block.zero_points[row] = source.zero_point;
    } else if constexpr (kFormat.has_offset()) {
        block.minimum_scales[row] = source.minimum_scale;
    }
#pragma GCC unroll 16
    for (uint32_t i = 0; i < kFormat.length / kFormat.group; ++i) {
        if constexpr (kFormat.scaling == Scaling::kSuper) {
            block.factors[i][row] = static_cast<int8_t>(formats::factor_of<Type>(source, i));
        } else if constexpr (kFormat.scaling == Scaling::kSuperAffine) {
            uint8_t factor = 0;
            uint8_t minimum = 0;
            bp_k_group(source.groups, i, &factor, &minimum);
            block.factors[i][row] = static_cast<int8_t>(factor);
            block.minimums[i][row] = static_cast<int8_t>(minimum);
        } else if constexpr (kFormat.scaling == Scaling::kSuperNibbles) {
            block.factors_and_minimums[i][row] = source.groups[i];
        } else if constexpr (kFormat.has_tiny_factors()) {
            block.factors[i][row] = kTinyFactors[source.factors[i]];
        }
    }
#pragma GCC unroll 8
    for (uint32_t group = 0; group < kFormat.length / kGroupColumns; ++group) {
        Steps steps{};
#pragma GCC unroll 8
        for (int step = 0; step < kGroupSteps; ++step) {
            steps[step] = formats::four_quants<Type>(source, group * kGroupColumns + 4 * step);
            if constexpr (kFormat.has_tiny_factors()) {
                steps[step] *= kTinyFactors[source.factors[2 * group + step / 4]] != 0;
            }
        }
        store(steps, row, block.groups[group]);
    }
}

template <bp_type Type>
void repack(const formats::Block<Type> &source, uint32_t row, StripBlock<Type> &block) {
    if constexpr (format_of(Type).family == Family::kTernary) {
        repack_trits<Type>(source, row, block);
    } else if constexpr (format_of(Type).family == Family::kCodebook) {
        repack_indices<Type>(source, row, block);
    } else {
        repack_quants<Type>(source, row, block);
    }
}

template <class Element>
void repack(Element source, uint32_t row, std::array<Element, kStripRows> &column) {
    column[row] = source;
}

// Packs `Length` blocks of each row. All are copied before any is read, since a word that spans two
// fresh stores is slow to load.
template <class Source, size_t Length, class Packed>
void pack_run(const std::byte *source, size_t row_bytes, uint32_t rows, Packed *packed) {
    Source run[kStripRows][Length];
    for (uint32_t row = 0; row < rows; ++row) {
        std::memcpy(run[row], source + row * row_bytes, sizeof run[row]);
    }
    for (size_t index = 0; index < Length; ++index) {
        for (uint32_t row = 0; row < rows; ++row) {
            repack(run[row][index], row, packed[index]);
        }
    }
}

template <class Source, class Packed, uint32_t BlockColumns>
void pack(const std::byte *source, uint32_t rows, uint32_t columns, std::byte *strip) {
    const size_t block_count = columns / BlockColumns;
    const size_t row_bytes = block_count * sizeof(Source);
    auto *const packed = reinterpret_cast<Packed *>(strip);
    if (rows < kStripRows) {
        std::memset(strip, 0, block_count * sizeof(Packed));
    }

    size_t index = 0;
    if constexpr (BlockColumns == 1) {
        // Rows of floats lie a power of two apart and evict each other, so each gives a whole line.
        constexpr size_t kLine = 64 / sizeof(Source);
        for (; index + kLine <= block_count; index += kLine) {
            pack_run<Source, kLine>(source + index * sizeof(Source), row_bytes, rows,
                                    packed + index);
        }
    }
    for (; index < block_count; ++index) {
        pack_run<Source, 1>(source + index * sizeof(Source), row_bytes, rows, packed + index);
    }
}

// Returns the bits, without the sign, of the largest of these numbers. They have the width of Bits.
template <class Bits>
Bits largest_magnitude(std::span<const std::byte> numbers) {
    Bits largest = 0;
    for (size_t at = 0; at < numbers.size(); at += sizeof(Bits)) {
        Bits bits = 0;
        std::memcpy(&bits, numbers.data() + at, sizeof bits);
        largest = std::max<Bits>(largest, bits & std::numeric_limits<Bits>::max());
    }
    return largest;
}

template <class Source, class Packed, uint32_t BlockColumns>
inline constexpr StripFormat kStripFormat{BlockColumns, sizeof(Packed),
                                          pack<Source, Packed, BlockColumns>};

} // namespace packing

// Returns null for a type that is not in the table.
inline const StripFormat *strip_format(bp_type type) {
    return formats::with_type(type, []<bp_type Type>() {
        using Source = formats::Block<Type>;
        if constexpr (formats::is_quantized(Type)) {
            return &packing::kStripFormat<Source, StripBlock<Type>, format_of(Type).length>;
        } else {
            return &packing::kStripFormat<Source, std::array<Source, kStripRows>, 1>;
        }
    });
}

// Returns a number that no weight of a strip exceeds, or 0 if the strip has one that is not finite
// or has a type whose range is known and within that of f16.
inline float weight_bound(bp_type type, std::span<const std::byte> strip) {
    using packing::largest_magnitude;
    const Format format = format_of(type);
    const size_t block_bytes = strip_format(type)->block_bytes;
    float bound = 0;
    if (type == BP_TYPE_F32) {
        bound = std::bit_cast<float>(largest_magnitude<int32_t>(strip));
    } else if (type == BP_TYPE_BF16) {
        bound = std::bit_cast<float>(largest_magnitude<int16_t>(strip) << 16);
    } else if (format.scaling == Scaling::kPower) {
        const auto [lowest, highest] = std::ranges::minmax(format.levels);
        const int multiple =
            format.family == Family::kLevels ? std::max(-lowest, +highest) : 1 << format.bits;
        std::byte exponent{};
        for (size_t at = 0; at < strip.size(); at += block_bytes) {
            exponent = std::max(exponent, std::ranges::max(strip.subspan(at, kStripRows)));
        }
        bound = static_cast<float>(multiple) *
                std::bit_cast<float>(std::to_integer<uint32_t>(exponent) << 23);
    } else if (format.has_single_scale()) {
        int32_t largest = 0;
        for (size_t at = 0; at < strip.size(); at += block_bytes) {
            largest = std::max(
                largest, largest_magnitude<int32_t>(strip.subspan(at, sizeof(float) * kStripRows)));
        }
        bound = (format.has_tiny_factors() ? 240.0F * 12 : 448.0F) * std::bit_cast<float>(largest);
    } else if (format.half_scales() != 0) {
        constexpr float kLargestMultiple = 128 * 32; // of a scale, in Q6_K
        const size_t scale_bytes =
            sizeof(bp_f16) * kStripRows *
            (format.scaling == Scaling::kZeroPoint ? 1 : format.half_scales());
        int16_t largest = 0;
        for (size_t at = 0; at < strip.size(); at += block_bytes) {
            largest = std::max(largest, largest_magnitude<int16_t>(strip.subspan(at, scale_bytes)));
        }
        bound = kLargestMultiple * bp_f16_to_f32(static_cast<bp_f16>(largest));
    }
    return bound <= std::numeric_limits<float>::max() ? bound : 0;
}

} // namespace backplane::strips
