#include "encode.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "backplane/decode.h"
#include "backplane/formats.hpp"

namespace backplane {
namespace {

constexpr float largest_f16 = 65504;

using Block = std::span<const float, 32>;

// Returns the value with its sign. Among equals it takes the first.
float largest_in_magnitude(Block values) {
    return *std::ranges::max_element(values, {}, [](float value) { return std::abs(value); });
}

// A scale too small to invert is zero once it is stored as f16.
float inverse_of(float scale) {
    return std::isnormal(scale) ? 1 / scale : 0;
}

bp_block_q8_0 encode_q8_0(Block values) {
    const float scale = std::abs(largest_in_magnitude(values)) / 127;
    const float inverse = inverse_of(scale);
    bp_block_q8_0 block{.scale = bp_f32_to_f16(scale)};
    for (size_t i = 0; i < values.size(); ++i) {
        block.quants[i] = static_cast<int8_t>(std::lround(values[i] * inverse));
    }
    return block;
}

// Fills in the quants of a block of 4 or 5 bits, with each value's `position` rounded down.
template <int Levels, class Encoded, class Position>
Encoded with_quants(Encoded block, Block values, Position position) {
    for (size_t i = 0; i < values.size(); ++i) {
        const int quant = std::min(static_cast<int>(position(values[i])), Levels - 1);
        block.nibbles[i % 16] |= (quant & 15) << (i / 16 * 4);
        if constexpr (Levels == 32) {
            block.fifth_bits[i / 8] |= (quant >> 4) << (i % 8);
        }
    }
    return block;
}

// One more level lies below zero than above, so the scale takes the sign that puts the largest
// value on the lowest level.
template <class Encoded, int Levels>
Encoded encode_symmetric(Block values) {
    constexpr float middle = Levels / 2.0f;
    const float scale = largest_in_magnitude(values) / -middle;
    const float inverse = inverse_of(scale);
    return with_quants<Levels>(Encoded{.scale = bp_f32_to_f16(scale)}, values,
                               [=](float value) { return value * inverse + (middle + 0.5f); });
}

template <class Encoded, int Levels>
Encoded encode_with_offset(Block values) {
    const float least = std::ranges::min(values);
    const float scale = (std::ranges::max(values) - least) / (Levels - 1);
    const float inverse = inverse_of(scale);
    return with_quants<Levels>(
        Encoded{.scale = bp_f32_to_f16(scale), .offset = bp_f32_to_f16(least)}, values,
        [=](float value) { return (value - least) * inverse + 0.5f; });
}

// Rounds to the nearest, ties to even.
uint16_t encode_bf16(std::span<const float, 1> value) {
    const uint32_t bits = bp_f32_to_bits(value[0]);
    return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

template <bp_type Type, class Encoder>
bool encode_each(std::span<const float> values, float limit, std::byte *out, Encoder encoder) {
    if (!std::ranges::all_of(values, [=](float value) { return std::abs(value) <= limit; })) {
        return false;
    }
    constexpr size_t length = formats::format_of(Type).length;
    for (; !values.empty(); values = values.subspan(length)) {
        const formats::Block<Type> block = encoder(values.first<length>());
        std::memcpy(out, &block, sizeof block);
        out += sizeof block;
    }
    return true;
}

} // namespace

bool encode(bp_type type, std::span<const float> values, std::byte *out) {
    switch (type) {
    case BP_TYPE_F32:
        return encode_each<BP_TYPE_F32>(values, std::numeric_limits<float>::max(), out,
                                        [](auto value) { return value[0]; });
    case BP_TYPE_F16:
        return encode_each<BP_TYPE_F16>(values, largest_f16, out,
                                        [](auto value) { return bp_f32_to_f16(value[0]); });
    case BP_TYPE_Q8_0:
        return encode_each<BP_TYPE_Q8_0>(values, 127 * largest_f16, out, encode_q8_0);
    case BP_TYPE_BF16:
        return encode_each<BP_TYPE_BF16>(values, bp_bf16_to_f32(0x7f7f), out, encode_bf16);
    case BP_TYPE_Q4_0:
        return encode_each<BP_TYPE_Q4_0>(values, 8 * largest_f16, out,
                                         encode_symmetric<bp_block_q4_0, 16>);
    case BP_TYPE_Q5_0:
        return encode_each<BP_TYPE_Q5_0>(values, 16 * largest_f16, out,
                                         encode_symmetric<bp_block_q5_0, 32>);
    case BP_TYPE_Q4_1:
        return encode_each<BP_TYPE_Q4_1>(values, largest_f16, out,
                                         encode_with_offset<bp_block_q4_1, 16>);
    case BP_TYPE_Q5_1:
        return encode_each<BP_TYPE_Q5_1>(values, largest_f16, out,
                                         encode_with_offset<bp_block_q5_1, 32>);
    case BP_TYPE_Q2_K:
        return encode_each<BP_TYPE_Q2_K>(values, 8 * largest_f16, out, encode_q2_k);
    case BP_TYPE_Q3_K:
        return encode_each<BP_TYPE_Q3_K>(values, 16 * largest_f16, out, encode_q3_k);
    case BP_TYPE_Q4_K:
        return encode_each<BP_TYPE_Q4_K>(values, 16 * largest_f16, out, encode_q4_k);
    case BP_TYPE_Q5_K:
        return encode_each<BP_TYPE_Q5_K>(values, 16 * largest_f16, out, encode_q5_k);
    case BP_TYPE_Q6_K:
        return encode_each<BP_TYPE_Q6_K>(values, 16 * largest_f16, out, encode_q6_k);
    case BP_TYPE_IQ4_XS:
        return encode_each<BP_TYPE_IQ4_XS>(values, 16 * largest_f16, out, encode_iq4_xs);
    case BP_TYPE_IQ4_NL:
        return encode_each<BP_TYPE_IQ4_NL>(values, 16 * largest_f16, out, encode_iq4_nl);
    }
    throw std::invalid_argument("weights cannot be encoded as this type");
}

} // namespace backplane
