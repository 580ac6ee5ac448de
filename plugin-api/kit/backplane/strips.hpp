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
//   2  plane h has the four steps of half h, the first in its lowest bits
//   3  plane s has steps 2s + 1 and 2s in its low 6 bits. The top 2 of planes 0 and 1 are the low
//      bits of steps 6 and 7, and those of plane 2 are their third bits
//   4  plane s has step s in its low nibbles and step s + 4 in its high ones
//   5  the same, and bit s of the bytes of plane 4 is the fifth bit of step s
//   6  in each run of three planes, the low 6 bits are three steps and the top 2 make a fourth
//   8  plane s is step s, signed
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

// A strip of a quantized matrix is a run of these. A strip of a float matrix is a run of columns,
// each of kStripRows elements.
template <bp_type Type>
struct StripBlock
    : Scales<format_of(Type).scaling, format_of(Type).length / format_of(Type).group> {
    Quants<format_of(Type).bits> groups[format_of(Type).length / kGroupColumns];
};

} // namespace backplane::strips
