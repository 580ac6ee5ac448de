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
    uint32_t half_scales; // how many numbers in f16 each row has at the start of a block

    // `source` has `rows` <= kStripRows rows in the file's layout. Missing rows become zeros.
    void (*pack)(const std::byte *source, uint32_t rows, uint32_t columns, std::byte *strip);
};

namespace packing {

// One row of a group: for each step, a word of 4 quants. Loops over steps and groups are unrolled
// by pragma, or at a distribution's -O2 they would live in memory.
using Steps = std::array<uint32_t, kGroupSteps>;

constexpr uint32_t kEachByte = 0x01010101;

inline uint32_t word_at(const void *bytes, int index) {
    uint32_t word = 0;
    std::memcpy(&word, static_cast<const char *>(bytes) + sizeof word * index, sizeof word);
    return word;
}

// The same bit field of each byte of a word.
inline uint32_t field(uint32_t word, int first_bit, int bit_count) {
    return word >> first_bit & kEachByte * ((1U << bit_count) - 1);
}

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
    } else if constexpr (Bits == 2) {
        plane(0) = steps[0] | steps[1] << 2 | steps[2] << 4 | steps[3] << 6;
        plane(1) = steps[4] | steps[5] << 2 | steps[6] << 4 | steps[7] << 6;
    } else {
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

template <class Source>
inline Steps steps_of(const Source &block) {
    Steps steps{};
#pragma GCC unroll 8
    for (int step = 0; step < kGroupSteps; ++step) {
        if constexpr (requires { block.quants; }) {
            steps[step] = word_at(block.quants, step);
        } else {
            steps[step] = field(word_at(block.nibbles, step % 4), step / 4 * 4, 4);
        }
        if constexpr (requires { block.fifth_bits; }) {
            // The product has bit i of these four at the bottom of byte i.
            const uint32_t four_bits = word_at(block.fifth_bits, 0) >> 4 * step & 15;
            steps[step] |= (four_bits * 0x00204081 & kEachByte) << 4;
        }
    }
    return steps;
}

// One group of a Q2_K or Q3_K block.
template <class Source>
inline Steps pair_steps_of(const Source &block, int group) {
    Steps steps{};
#pragma GCC unroll 8
    for (int step = 0; step < kGroupSteps; ++step) {
        steps[step] = field(word_at(block.pairs[group / 4], step), group % 4 * 2, 2);
        if constexpr (requires { block.third_bits; }) {
            steps[step] |= field(word_at(block.third_bits, step), group, 1) << 2;
        }
    }
    return steps;
}

template <class Source, int Bits>
void repack(const Source &source, uint32_t row, SymmetricBlock<Bits> &block) {
    block.scales[row] = source.scale;
    store(steps_of(source), row, block.groups[0]);
}

template <class Source, int Bits>
void repack(const Source &source, uint32_t row, AffineBlock<Bits> &block) {
    block.scales[row] = source.scale;
    block.offsets[row] = source.offset;
    store(steps_of(source), row, block.groups[0]);
}

inline void repack(const bp_block_mxfp4 &source, uint32_t row, ExponentBlock &block) {
    block.exponents[row] = source.exponent == 0 ? 0 : source.exponent - 1;
    store(steps_of(source), row, block.groups[0]);
}

inline void repack(const bp_block_q2_k &source, uint32_t row, PairSuperBlock &block) {
    block.scales[row] = source.scale;
    block.minimum_scales[row] = source.minimum_scale;
    for (int i = 0; i < 16; ++i) {
        block.factors_and_minimums[i][row] = source.groups[i];
    }
#pragma GCC unroll 8
    for (int group = 0; group < 8; ++group) {
        store(pair_steps_of(source, group), row, block.groups[group]);
    }
}

inline void repack(const bp_block_q3_k &source, uint32_t row, SymmetricSuperBlock<3, 2> &block) {
    block.scales[row] = source.scale;
    for (int i = 0; i < 16; ++i) {
        block.factors[i][row] = static_cast<int8_t>(bp_q3_k_factor(&source, i));
    }
#pragma GCC unroll 8
    for (int group = 0; group < 8; ++group) {
        store(pair_steps_of(source, group), row, block.groups[group]);
    }
}

inline void repack(const bp_block_iq4_xs &source, uint32_t row, SymmetricSuperBlock<4, 1> &block) {
    block.scales[row] = source.scale;
#pragma GCC unroll 8
    for (int group = 0; group < 8; ++group) {
        block.factors[group][row] = static_cast<int8_t>(bp_iq4_xs_factor(&source, group));
#pragma GCC unroll 8
        for (int step = 0; step < 4; ++step) {
            block.groups[group].planes[step].words[row] = word_at(source.nibbles[group], step);
        }
    }
}

template <class Source, int Bits>
void repack(const Source &source, uint32_t row, AffineSuperBlock<Bits> &block) {
    block.scales[row] = source.scale;
    block.minimum_scales[row] = source.minimum_scale;
#pragma GCC unroll 8
    for (int group = 0; group < 8; ++group) {
        uint8_t factor = 0;
        uint8_t minimum = 0;
        bp_k_group(source.groups, group, &factor, &minimum);
        block.factors[group][row] = static_cast<int8_t>(factor);
        block.minimums[group][row] = static_cast<int8_t>(minimum);

        Steps steps{};
#pragma GCC unroll 8
        for (int step = 0; step < kGroupSteps; ++step) {
            steps[step] = field(word_at(source.nibbles, group / 2 * 8 + step), group % 2 * 4, 4);
            if constexpr (Bits == 5) {
                steps[step] |= field(word_at(source.fifth_bits, step), group, 1) << 4;
            }
        }
        store(steps, row, block.groups[group]);
    }
}

inline void repack(const bp_block_q6_k &source, uint32_t row, SymmetricSuperBlock<6, 2> &block) {
    block.scales[row] = source.scale;
    for (int i = 0; i < 16; ++i) {
        block.factors[i][row] = source.factors[i];
    }
#pragma GCC unroll 8
    for (int group = 0; group < 8; ++group) {
        const int half = group / 4;
        const int quarter = group % 4;
        Steps steps{};
#pragma GCC unroll 8
        for (int step = 0; step < kGroupSteps; ++step) {
            const uint32_t nibbles = word_at(source.nibbles[half], quarter % 2 * 8 + step);
            const uint32_t top_bits = word_at(source.top_bits[half], step);
            steps[step] = field(nibbles, quarter / 2 * 4, 4) | field(top_bits, quarter * 2, 2) << 4;
        }
        store(steps, row, block.groups[group]);
    }
}

template <class Element>
void repack(Element source, uint32_t row, std::array<Element, kStripRows> &column) {
    column[row] = source;
}

// `Length` blocks of each row. All are copied before any is read, since a word that spans two fresh
// stores is slow to load.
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

template <class Packed>
constexpr uint32_t kHalfScales = requires(Packed block) { block.scales; } + requires(Packed block) {
    block.offsets;
} + requires(Packed block) { block.minimum_scales; };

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
inline constexpr StripFormat kFormat{BlockColumns, sizeof(Packed), kHalfScales<Packed>,
                                     pack<Source, Packed, BlockColumns>};

} // namespace packing

// Null for a type that has no such layout.
inline const StripFormat *strip_format(bp_type type) {
    using packing::kFormat;
    switch (type) {
    case BP_TYPE_F32:
        return &kFormat<float, std::array<float, kStripRows>, 1>;
    case BP_TYPE_F16:
    case BP_TYPE_BF16:
        return &kFormat<uint16_t, std::array<uint16_t, kStripRows>, 1>;
    case BP_TYPE_Q4_0:
        return &kFormat<bp_block_q4_0, SymmetricBlock<4>, 32>;
    case BP_TYPE_Q4_1:
        return &kFormat<bp_block_q4_1, AffineBlock<4>, 32>;
    case BP_TYPE_Q5_0:
        return &kFormat<bp_block_q5_0, SymmetricBlock<5>, 32>;
    case BP_TYPE_Q5_1:
        return &kFormat<bp_block_q5_1, AffineBlock<5>, 32>;
    case BP_TYPE_Q8_0:
        return &kFormat<bp_block_q8_0, SymmetricBlock<8>, 32>;
    case BP_TYPE_IQ4_NL:
        return &kFormat<bp_block_iq4_nl, SymmetricBlock<4>, 32>;
    case BP_TYPE_MXFP4:
        return &kFormat<bp_block_mxfp4, ExponentBlock, 32>;
    case BP_TYPE_Q2_K:
        return &kFormat<bp_block_q2_k, PairSuperBlock, 256>;
    case BP_TYPE_Q3_K:
        return &kFormat<bp_block_q3_k, SymmetricSuperBlock<3, 2>, 256>;
    case BP_TYPE_Q4_K:
        return &kFormat<bp_block_q4_k, AffineSuperBlock<4>, 256>;
    case BP_TYPE_Q5_K:
        return &kFormat<bp_block_q5_k, AffineSuperBlock<5>, 256>;
    case BP_TYPE_Q6_K:
        return &kFormat<bp_block_q6_k, SymmetricSuperBlock<6, 2>, 256>;
    case BP_TYPE_IQ4_XS:
        return &kFormat<bp_block_iq4_xs, SymmetricSuperBlock<4, 1>, 256>;
    default:
        return nullptr;
    }
}

// Returns a number that no weight of a strip exceeds, or 0 if the strip has one that is not finite
// or is F16, whose range is known.
inline float weight_bound(bp_type type, std::span<const std::byte> strip) {
    using packing::largest_magnitude;
    const StripFormat &format = *strip_format(type);
    float bound = 0;
    if (type == BP_TYPE_F32) {
        bound = std::bit_cast<float>(largest_magnitude<int32_t>(strip));
    } else if (type == BP_TYPE_BF16) {
        bound = std::bit_cast<float>(largest_magnitude<int16_t>(strip) << 16);
    } else if (type == BP_TYPE_MXFP4) {
        constexpr float kLargestLevel = 12;
        std::byte exponent{};
        for (size_t at = 0; at < strip.size(); at += format.block_bytes) {
            exponent = std::max(exponent, std::ranges::max(strip.subspan(at, kStripRows)));
        }
        bound = kLargestLevel * std::bit_cast<float>(std::to_integer<uint32_t>(exponent) << 23);
    } else if (format.half_scales != 0) {
        constexpr float kLargestMultiple = 128 * 32; // of a scale, in Q6_K
        const size_t scale_bytes = sizeof(bp_f16) * kStripRows * format.half_scales;
        int16_t largest = 0;
        for (size_t at = 0; at < strip.size(); at += format.block_bytes) {
            largest = std::max(largest, largest_magnitude<int16_t>(strip.subspan(at, scale_bytes)));
        }
        bound = kLargestMultiple * bp_f16_to_f32(static_cast<bp_f16>(largest));
    }
    return bound <= std::numeric_limits<float>::max() ? bound : 0;
}

} // namespace backplane::strips
