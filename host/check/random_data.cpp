#include "random_data.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "backplane/decode.h"
#include "backplane/helpers.h"

namespace backplane::check {
namespace {

using formats::Family;
using formats::Scaling;

// Sets what scales a block of quants. With a `centring` of 1, an offset cancels the mean quant.
template <bp_type Type>
void set_scales(formats::Block<Type> &block, float scale, float centring) {
    constexpr formats::Format format = formats::format_of(Type);
    if constexpr (format.scaling == Scaling::kPower) {
        block.exponent = 128 + std::lround(std::log2(scale));
    } else if constexpr (format.scaling == Scaling::kTiny) {
        for (bp_e4m3 &factor : block.factors) {
            factor = bp_f32_to_e4m3(scale * (1 + static_cast<float>(factor) / 256));
        }
    } else if constexpr (format.has_single_scale()) {
        block.scale = scale;
        if constexpr (format.family == Family::kFloat) {
            // Among the quants are subnormal ones, but no NaN.
            std::ranges::replace(block.quants, 0x7f, 0x7e);
            std::ranges::replace(block.quants, 0xff, 0xfe);
        } else {
            // Factors from 32 up, or a few groups would outweigh all others.
            for (bp_e4m3 &factor : block.factors) {
                factor = 0x60 + factor % 31;
            }
        }
    } else if constexpr (Type == BP_TYPE_IQ1_M) {
        for (int i = 0; i < 4; ++i) {
            block.factors[i] = (block.factors[i] & 0xfff) | bp_f32_to_f16(scale) >> 4 * i << 12;
        }
    } else {
        block.scale = bp_f32_to_f16(scale);
        const float mean =
            bp_f16_to_f32(block.scale) * (((1 << format.bits) - 1) / 2.0F) * centring;
        if constexpr (format.scaling == Scaling::kAffine) {
            block.offset = bp_f32_to_f16(-mean);
        } else if constexpr (format.scaling == Scaling::kZeroPoint) {
            block.zero_point = bp_f32_to_f16(static_cast<float>(6 + block.zero_point % 4));
        } else if constexpr (format.has_offset()) {
            block.minimum_scale = bp_f32_to_f16(mean);
        }
    }
}

// Returns the root mean square of the weights in blocks of random bits whose scale is 1.
template <bp_type Type>
float unscaled_size() {
    std::vector<float> weights(1 << 16);
    std::vector<formats::Block<Type>> blocks(weights.size() / formats::format_of(Type).length);
    Random("unscaled").fill(std::as_writable_bytes(std::span(blocks)));
    for (auto &block : blocks) {
        set_scales<Type>(block, 1, 1);
    }
    bp_decode(Type, blocks.data(), weights.size(), weights.data());
    const double squares = std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0);
    return static_cast<float>(std::sqrt(squares / static_cast<double>(weights.size())));
}

// Makes the weights of a block of random bits about as large as `size`, with a mean near 0.
template <bp_type Type>
void set_size(formats::Block<Type> &block, float size, Random &random) {
    constexpr formats::Format format = formats::format_of(Type);
    if constexpr (!is_quantized(Type)) {
        const float weight = size * std::numbers::sqrt3_v<float> * random.between(-1, 1);
        if constexpr (Type == BP_TYPE_F16) {
            block = bp_f32_to_f16(weight);
        } else if constexpr (Type == BP_TYPE_BF16) {
            block = bp_f32_to_bits(weight) >> 16;
        } else if constexpr (Type == BP_TYPE_F8_E4M3) {
            block = bp_f32_to_e4m3(weight);
        } else {
            static_assert(Type == BP_TYPE_F32);
            block = weight;
        }
    } else {
        static const float divisor = unscaled_size<Type>();
        const float sign = format.half_scales() == 1 ? random.sign() : 1;
        const float scale = sign * size / divisor * random.between(0.5F, 1.5F);
        set_scales<Type>(block, scale, format.has_offset() ? random.between(0.9F, 1.1F) : 0);
    }
}

template <bp_type Type>
void set_extreme_quants(formats::Block<Type> &block, Random &random) {
    constexpr formats::Format format = formats::format_of(Type);
    const bool highest = random.below(2);
    std::memset(&block, highest ? 0xff : 0, sizeof block);
    if constexpr (format.family == Family::kLevels && format.bits == 4) {
        const auto [low, high] = std::ranges::minmax_element(format.levels);
        const auto quant = static_cast<int>((highest ? high : low) - format.levels.begin());
        std::memset(block.nibbles, 0x11 * quant, sizeof block.nibbles);
    } else if constexpr (format.family == Family::kLinear && format.bits == 8) {
        std::ranges::fill(block.quants, highest ? INT8_MAX : INT8_MIN);
    }
    if constexpr (format.has_factors() && format.has_offset()) {
        std::ranges::fill(block.groups, 0xff);
    } else if constexpr (Type == BP_TYPE_Q6_K) { // whose factors are signed bytes
        std::ranges::fill(block.factors, random.below(2) ? INT8_MAX : INT8_MIN);
    }
}

} // namespace

Random::Random(std::string_view seed) {
    std::seed_seq sequence(seed.begin(), seed.end());
    engine_.seed(sequence);
}

float Random::between(float low, float high) {
    return low + (high - low) * static_cast<float>(engine_() >> 40) / (1 << 24);
}

std::vector<float> Random::normal(size_t count, float mean, float deviation) {
    std::normal_distribution distribution(mean, deviation);
    std::vector<float> numbers(count);
    std::ranges::generate(numbers, [&] { return distribution(engine_); });
    return numbers;
}

std::vector<uint32_t> Random::permutation(uint32_t count) {
    std::vector<uint32_t> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    std::ranges::shuffle(numbers, engine_);
    return numbers;
}

std::vector<std::byte> Random::matrix(const bp_weight_info &info, Quants quants, float gain) {
    const float size = gain / std::sqrt(static_cast<float>(info.columns));

    std::vector<std::byte> bytes(bp_weight_bytes(&info));
    const size_t row_bytes = bp_row_bytes(info.type, info.columns);
    fill(bytes);
    formats::with_type(info.type, [&]<bp_type Type>() {
        formats::Block<Type> block;
        for (size_t at = 0; at < bytes.size(); at += sizeof block) {
            std::memcpy(&block, &bytes[at], sizeof block);
            if (quants == Quants::extreme) {
                set_extreme_quants<Type>(block, *this);
            }
            set_size<Type>(block, size, *this);
            if constexpr (formats::format_of(Type).has_single_scale()) {
                if (const size_t skipped = at % row_bytes;
                    info.hints & BP_WEIGHT_ROW_SCALES && skipped != 0) {
                    std::memcpy(&block.scale, &bytes[at - skipped], sizeof block.scale);
                }
            }
            if (quants == Quants::some_zero && at / sizeof block % 3 == 1) {
                block = {};
            }
            std::memcpy(&bytes[at], &block, sizeof block);
        }
    });
    return bytes;
}

void Random::fill(std::span<std::byte> bytes) {
    for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
        const uint64_t bits = engine_();
        std::memcpy(&bytes[at], &bits, std::min(sizeof bits, bytes.size() - at));
    }
}

} // namespace backplane::check
