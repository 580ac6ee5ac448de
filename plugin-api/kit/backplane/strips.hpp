// For plugins written in C++: a layout to repack matrices into, which suits SIMD lanes and shader
// invocations alike. No part of the ABI.
//
// A matrix is cut into strips of 32 rows, which kernels read from start to end. Within a strip
// the rows are interleaved so that each lane of a vector works on its own row, and nothing is ever
// summed across lanes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backplane/formats.hpp"

namespace backplane::strips {

using formats::Family;
using formats::Format;
using formats::format_of;
using formats::Scaling;

constexpr uint32_t kStripRows = 32;

// Quantized rows are multiplied a group at a time, in steps of the 4 bytes that fill a lane.
constexpr uint32_t kGroupColumns = 32;
constexpr int kGroupSteps = 8;

// One word, or 4 consecutive columns, of each row.
struct alignas(32) Plane {
    uint32_t words[kStripRows];
};

// The quants of one group, in Bits planes:
//   1  bit s of the bytes of the plane is step s
//   2  plane h has the four steps of half h, the first in its lowest bits
//   3  plane s has steps 2s + 1 and 2s in its low 6 bits. The top 2 of planes 0 and 1 are the low
//      bits of steps 6 and 7, and those of plane 2 are their third bits
//   4  plane s has step s in its low nibbles and step s + 4 in its high ones
//   5  the same, and bit s of the bytes of plane 4 is the fifth bit of step s
//   6  in each run of three planes, the low 6 bits are three steps and the top 2 make a fourth
//   8  plane s is step s, signed or as bp_e4m3
template <int Bits>
struct Quants {
    Plane planes[Bits];
};

// What scales the rows of one block, which has `Factors` groups in each row.
template <Scaling Kind, int Factors>
struct Scales;

template <>
struct Scales<Scaling::kHalf, 1> {
    bp_f16 scales[kStripRows];
};

template <>
struct Scales<Scaling::kAffine, 1> {
    bp_f16 scales[kStripRows];
    bp_f16 offsets[kStripRows];
};

// Each exponent is that field of an f32, so scales below 2^-126 become 0.
template <>
struct Scales<Scaling::kPower, 1> {
    uint8_t exponents[kStripRows];
};

template <int Factors>
struct Scales<Scaling::kSuper, Factors> {
    bp_f16 scales[kStripRows];
    int8_t factors[Factors][kStripRows];
};

// Factors and minimums take a byte each instead of 6 bits: 3% more to read, and far less to unpack.
template <>
struct Scales<Scaling::kSuperAffine, 8> {
    bp_f16 scales[kStripRows];
    bp_f16 minimum_scales[kStripRows];
    int8_t factors[8][kStripRows];
    int8_t minimums[8][kStripRows];
};

template <>
struct Scales<Scaling::kSuperNibbles, 16> {
    bp_f16 scales[kStripRows];
    bp_f16 minimum_scales[kStripRows];
    uint8_t factors_and_minimums[16][kStripRows];
};

template <>
struct Scales<Scaling::kZeroPoint, 1> {
    bp_f16 scales[kStripRows];
    bp_f16 zero_points[kStripRows];
};

template <>
struct Scales<Scaling::kSingle, 1> {
    float scales[kStripRows];
};

// What multiplies a level is the f32 whose bits are kTinyBias + (factor << 20), so no factor is
// subnormal. None is 0 either: the quants of such a group are.
constexpr uint32_t kTinyBias = 116 << 23;

template <int Factors>
struct Scales<Scaling::kTiny, Factors> {
    uint8_t factors[Factors][kStripRows];
};

template <int Factors>
struct Scales<Scaling::kSingleTiny, Factors> {
    float scales[kStripRows];
    uint8_t factors[Factors][kStripRows];
};

// A strip of a quantized matrix is a run of these. A strip of a float matrix is a run of columns,
// each of kStripRows elements.
template <bp_type Type>
struct StripBlock
    : Scales<format_of(Type).scaling, format_of(Type).length / format_of(Type).group> {
    Quants<format_of(Type).bits> groups[format_of(Type).length / kGroupColumns];
};

// Step s of the block is digit s % 5 of the bytes of plane s / 5, as formats::four_trits reads it.
constexpr int kPlaneTrits = 5;

template <bp_type Type>
    requires(format_of(Type).family == Family::kTernary)
struct StripBlock<Type> : Scales<Scaling::kHalf, 1> {
    Plane planes[(format_of(Type).length / 4 + kPlaneTrits - 1) / kPlaneTrits];
};

// One group of the family kCodebook has these parts, in this order:
//   - One or two planes with the low bytes of the indices.
//   - A plane of signs, if each quant has one. Bit o of each nibble belongs to the quant that has
//     that nibble in the entry of octet o. Where only 28 signs are free, the first factor is XORed
//     into the top nibble. It is then the XOR of all eight nibbles.
//   - Up to three more bytes of each row, as [byte][row]. Taken as one number, they hold the tops
//   of
//     the indices, the other factors, and any signs that quants share, from the lowest bits up.
struct CodebookLayout {
    int index_planes;
    int top_bits; // of each index
    bool has_sign_plane;
    int hidden_factors;
    int factors_at;
    int signs_at;
    int extra_bytes;

    constexpr explicit CodebookLayout(bp_type type) {
        const formats::CodebookFormat format = formats::codebook_format_of(type);
        index_planes = 8 / format.entry_length;
        top_bits = format.index_bits - 8;
        has_sign_plane = format.sign_bits >= 28;
        hidden_factors = format.sign_bits == 28 ? 1 : 0;
        factors_at = 4 * index_planes * top_bits;
        signs_at = factors_at + (format_of(type).parts() - hidden_factors) * format.factor_bits;
        extra_bytes = (signs_at + (has_sign_plane ? 0 : format.sign_bits) + 7) / 8;
    }

    constexpr int extras_word() const {
        return (index_planes + (has_sign_plane ? 1 : 0)) * int{kStripRows};
    }
    constexpr int words() const { return extras_word() + extra_bytes * int{kStripRows / 4}; }
};

template <bp_type Type>
    requires(format_of(Type).family == Family::kCodebook)
struct StripBlock<Type> : Scales<Scaling::kHalf, 1> {
    alignas(Plane)
        uint32_t groups[format_of(Type).length / kGroupColumns][CodebookLayout(Type).words()];
};

} // namespace backplane::strips
