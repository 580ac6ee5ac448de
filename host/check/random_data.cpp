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

// Gives a block of random bits a scale that makes its weights about as large as `size`, and an
// offset that centres them. Each divisor is the root mean square of the block's whole numbers.
void set_scales(bp_type type, bp_any_block &block, float size, Random &random) {
    const auto scale = [&](float divisor) {
        return bp_f32_to_f16(size / divisor * random.between(0.5F, 1.5F));
    };
    const auto signed_scale = [&](float divisor) -> bp_f16 {
        return scale(divisor * random.sign());
    };
    const auto near = [&](bp_f16 unit, float count) {
        return bp_f32_to_f16(bp_f16_to_f32(unit) * count * random.between(0.9F, 1.1F));
    };
    const auto plain = [&] { return size * std::numbers::sqrt3_v<float> * random.between(-1, 1); };

    switch (type) {
    case BP_TYPE_F32:
        block.f32 = plain();
        break;
    case BP_TYPE_F16:
        block.half = bp_f32_to_f16(plain());
        break;
    case BP_TYPE_BF16:
        block.half = bp_f32_to_bits(plain()) >> 16;
        break;
    case BP_TYPE_Q4_0:
        block.q4_0.scale = signed_scale(4.6F);
        break;
    case BP_TYPE_Q4_1:
        block.q4_1.scale = scale(4.6F);
        block.q4_1.offset = near(block.q4_1.scale, -7.5F);
        break;
    case BP_TYPE_Q5_0:
        block.q5_0.scale = signed_scale(9.2F);
        break;
    case BP_TYPE_Q5_1:
        block.q5_1.scale = scale(9.2F);
        block.q5_1.offset = near(block.q5_1.scale, -15.5F);
        break;
    case BP_TYPE_Q8_0:
        block.q8_0.scale = signed_scale(74);
        break;
    case BP_TYPE_IQ4_NL:
        block.iq4_nl.scale = signed_scale(68);
        break;
    case BP_TYPE_MXFP4:
        block.mxfp4.exponent =
            128 + std::lround(std::log2(size / 5.9F * random.between(0.5F, 1.5F)));
        break;
    case BP_TYPE_Q2_K:
        block.q2_k.scale = scale(13.8F);
        block.q2_k.minimum_scale = near(block.q2_k.scale, 1.5F);
        break;
    case BP_TYPE_Q3_K:
        block.q3_k.scale = signed_scale(43);
        break;
    case BP_TYPE_Q4_K:
        block.q4_k.scale = scale(260);
        block.q4_k.minimum_scale = near(block.q4_k.scale, 7.5F);
        break;
    case BP_TYPE_Q5_K:
        block.q5_k.scale = scale(530);
        block.q5_k.minimum_scale = near(block.q5_k.scale, 15.5F);
        break;
    case BP_TYPE_Q6_K:
        block.q6_k.scale = signed_scale(1370);
        break;
    case BP_TYPE_IQ4_XS:
        block.iq4_xs.scale = signed_scale(1250);
        break;
    }
}

void set_extreme_quants(bp_type type, bp_any_block &block, Random &random) {
    const bool highest = random.below(2);
    std::memset(&block, highest ? 0xff : 0, sizeof block);
    switch (type) {
    case BP_TYPE_Q8_0:
        std::ranges::fill(block.q8_0.quants, highest ? INT8_MAX : INT8_MIN);
        break;
    case BP_TYPE_MXFP4:
        std::ranges::fill(block.mxfp4.nibbles, highest ? 0x77 : 0xff);
        break;
    case BP_TYPE_Q2_K:
        std::ranges::fill(block.q2_k.groups, 0xff);
        break;
    case BP_TYPE_Q4_K:
        std::ranges::fill(block.q4_k.groups, 0xff);
        break;
    case BP_TYPE_Q5_K:
        std::ranges::fill(block.q5_k.groups, 0xff);
        break;
    case BP_TYPE_Q6_K:
        std::ranges::fill(block.q6_k.factors, random.below(2) ? INT8_MAX : INT8_MIN);
        break;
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
    const size_t block_bytes = bp_traits(info.type).block_bytes;
    const float size = gain / std::sqrt(static_cast<float>(info.columns));

    std::vector<std::byte> bytes(bp_weight_bytes(&info));
    fill(bytes.data(), bytes.size());
    for (size_t at = 0; at < bytes.size(); at += block_bytes) {
        bp_any_block block;
        if (quants == Quants::extreme) {
            set_extreme_quants(info.type, block, *this);
        } else {
            std::memcpy(&block, &bytes[at], block_bytes);
        }
        set_scales(info.type, block, size, *this);
        std::memcpy(&bytes[at], &block, block_bytes);
    }
    return bytes;
}

void Random::fill(std::byte *bytes, size_t count) {
    for (size_t at = 0; at < count; at += sizeof(uint64_t)) {
        const uint64_t bits = engine_();
        std::memcpy(bytes + at, &bits, std::min(sizeof bits, count - at));
    }
}

} // namespace backplane::check
