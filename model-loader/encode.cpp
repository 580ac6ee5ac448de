#include "encode.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "backplane/decode.h"

namespace backplane {
namespace {

constexpr float largest_f16 = 65504;

using Block = std::span<const float, 32>;

// With its sign; the first of equals.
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

// The levels run from -8 to 7, so the scale takes the sign that puts the largest value on -8.
bp_block_q4_0 encode_q4_0(Block values) {
    const float scale = largest_in_magnitude(values) / -8;
    const float inverse = inverse_of(scale);
    const auto quant = [&](size_t i) {
        return std::min(static_cast<int>(values[i] * inverse + 8.5f), 15);
    };
    bp_block_q4_0 block{.scale = bp_f32_to_f16(scale)};
    for (size_t i = 0; i < 16; ++i) {
        block.nibbles[i] = static_cast<uint8_t>(quant(i) | quant(i + 16) << 4);
    }
    return block;
}

template <size_t Length, class Encoder>
bool encode_each(std::span<const float> values, float limit, std::byte *out, Encoder encoder) {
    if (!std::ranges::all_of(values, [=](float value) { return std::abs(value) <= limit; })) {
        return false;
    }
    for (; !values.empty(); values = values.subspan(Length)) {
        const auto block = encoder(values.first<Length>());
        std::memcpy(out, &block, sizeof block);
        out += sizeof block;
    }
    return true;
}

} // namespace

bool encode(bp_type type, std::span<const float> values, std::byte *out) {
    switch (type) {
    case BP_TYPE_F32:
        return encode_each<1>(values, std::numeric_limits<float>::max(), out,
                              [](auto value) { return value[0]; });
    case BP_TYPE_F16:
        return encode_each<1>(values, largest_f16, out,
                              [](auto value) { return bp_f32_to_f16(value[0]); });
    case BP_TYPE_Q8_0:
        return encode_each<32>(values, 127 * largest_f16, out, encode_q8_0);
    case BP_TYPE_Q4_0:
        return encode_each<32>(values, 8 * largest_f16, out, encode_q4_0);
    default:
        throw std::invalid_argument("weights cannot be encoded as this type");
    }
}

} // namespace backplane
