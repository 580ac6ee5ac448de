#include "random_blocks.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <tuple>

#include "backplane/decode.h"
#include "backplane/formats.hpp"
#include "encode.hpp"
#include "seeded_random.hpp"

namespace backplane::test {
namespace {

using formats::Scaling;

// Sets the numbers that scale a block, as in weight = scale * (...) + shift * (...). A scale of f16
// or f32 has either sign.
template <bp_type Type>
void set_factors(formats::Block<Type> &block, float scale, float shift) {
    constexpr formats::Format format = formats::format_of(Type);
    if constexpr (format.scaling == Scaling::kTiny) {
        std::ranges::fill(block.factors, bp_f32_to_e4m3(std::abs(scale)));
    } else if constexpr (format.has_single_scale()) {
        block.scale = scale;
        if constexpr (format.has_tiny_factors()) {
            std::ranges::for_each(block.factors,
                                  [](bp_e4m3 &factor) { factor = 0x70 | (factor & 7); });
        }
    } else if constexpr (Type == BP_TYPE_IQ1_M) {
        for (int i = 0; i < 4; ++i) {
            block.factors[i] = (block.factors[i] & 0xfff) | bp_f32_to_f16(scale) >> 4 * i << 12;
        }
    } else if constexpr (format.half_scales() != 0) {
        block.scale = bp_f32_to_f16(scale);
        if constexpr (format.scaling == Scaling::kAffine) {
            block.offset = bp_f32_to_f16(shift);
        } else if constexpr (format.scaling == Scaling::kZeroPoint) {
            block.zero_point = bp_f32_to_f16(static_cast<float>(7 + (block.scale & 1)));
        } else if constexpr (format.has_offset()) {
            block.minimum_scale = bp_f32_to_f16(shift);
        }
    }
}

class Blocks {
public:
    Blocks(bp_type type, size_t count, uint64_t seed)
        : type_(type), traits_(bp_traits(type)), format_(formats::format_of(type)), count_(count),
          random_(seed, traits_.name), bytes_(count * traits_.block_bytes) {}

    std::vector<std::byte> make(double deviation) && {
        if (!formats::is_quantized(type_)) {
            make_floats(deviation);
        } else {
            make_quants();
            format_.scaling == formats::Scaling::kPower ? choose_exponents(deviation)
                                                        : choose_factors(deviation);
        }
        return std::move(bytes_);
    }

private:
    void make_floats(double deviation) {
        std::vector<float> values(count_);
        for (float &value : values) {
            value = static_cast<float>(std::sqrt(3) * deviation * random_.uniform());
        }
        if (type_ == BP_TYPE_F8_E4M3) {
            std::ranges::transform(values, bytes_.begin(),
                                   [](float value) { return std::byte{bp_f32_to_e4m3(value)}; });
        } else {
            std::ignore = encode(type_, values, bytes_.data());
        }
    }

    void make_quants() {
        for (size_t at = 0; at < bytes_.size(); at += sizeof(uint64_t)) {
            const uint64_t bits = random_.next();
            std::memcpy(&bytes_[at], &bits, std::min(sizeof bits, bytes_.size() - at));
        }
        if (format_.family == formats::Family::kFloat) { // no quant is NaN
            std::ranges::replace(bytes_, std::byte{0x7f}, std::byte{0});
            std::ranges::replace(bytes_, std::byte{0xff}, std::byte{0});
        } else if (format_.bits == 8) { // no quantizer writes -128, and kernels may count on that
            std::ranges::replace(bytes_, std::byte{0x80}, std::byte{0});
        }
    }

    void choose_exponents(double deviation) {
        const formats::Levels &levels = format_.levels;
        const double level_size =
            std::sqrt(std::inner_product(levels.begin(), levels.end(), levels.begin(), 0.0) / 16);
        const double exponent = 128 + std::log2(deviation / level_size);
        for (size_t block = 0; block < count_; ++block) {
            bytes_[block * traits_.block_bytes + offsetof(bp_block_mxfp4, exponent)] =
                static_cast<std::byte>(std::lround(exponent + random_.uniform() / 2));
        }
    }

    void choose_factors(double deviation) {
        const bool has_shift = format_.has_offset() && format_.scaling != Scaling::kZeroPoint;
        const double shift = has_shift ? -mean(sample(1, 0)) / mean(sample(0, 1)) : 0;
        std::vector<float> squares = sample(1, shift);
        std::ranges::transform(squares, squares, squares.begin(), std::multiplies<>());
        const double usual = deviation / std::sqrt(mean(squares));
        for (size_t block = 0; block < count_; ++block) {
            // Either sign, which cancels what is left of the mean.
            const double draw = random_.uniform();
            const double scale = usual * (std::copysign(0.75, draw) + draw / 2);
            scale_block(block, scale, scale * shift);
        }
    }

    void scale_block(size_t index, double scale, double shift) {
        formats::with_type(type_, [&]<bp_type Type>() {
            formats::Block<Type> block;
            std::memcpy(&block, &bytes_[index * sizeof block], sizeof block);
            set_factors<Type>(block, static_cast<float>(scale), static_cast<float>(shift));
            std::memcpy(&bytes_[index * sizeof block], &block, sizeof block);
        });
    }

    // The weights that the first blocks have with these factors.
    std::vector<float> sample(double scale, double shift) {
        const size_t blocks = std::min<size_t>(count_, 256);
        for (size_t block = 0; block < blocks; ++block) {
            scale_block(block, scale, shift);
        }
        std::vector<float> weights(blocks * traits_.block_length);
        bp_decode(type_, bytes_.data(), weights.size(), weights.data());
        return weights;
    }

    static double mean(const std::vector<float> &values) {
        return std::accumulate(values.begin(), values.end(), 0.0) /
               static_cast<double>(values.size());
    }

    bp_type type_;
    bp_type_traits traits_;
    formats::Format format_;
    size_t count_;
    SeededRandom random_;
    std::vector<std::byte> bytes_;
};

} // namespace

std::vector<std::byte> random_blocks(bp_type type, size_t count, double deviation, uint64_t seed) {
    return Blocks(type, count, seed).make(deviation);
}

} // namespace backplane::test
