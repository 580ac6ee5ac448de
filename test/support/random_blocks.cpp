#include "random_blocks.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>
#include <tuple>

#include "backplane/decode.h"
#include "backplane/formats.hpp"
#include "encode.hpp"
#include "seeded_random.hpp"

namespace backplane::test {
namespace {

// Where a block has its exponent or its f16 factors: weight = scale * (...) + shift * (...).
struct FactorPlaces {
    size_t scale = 0;
    std::optional<size_t> shift;
};

FactorPlaces factor_places(bp_type type) {
    return formats::with_type(type, []<bp_type Type>() -> FactorPlaces {
        using Block = formats::Block<Type>;
        constexpr formats::Format format = formats::format_of(Type);
        if constexpr (format.scaling == formats::Scaling::kPower) {
            return {.scale = offsetof(Block, exponent)};
        } else if constexpr (format.scaling == formats::Scaling::kAffine) {
            return {offsetof(Block, scale), offsetof(Block, offset)};
        } else if constexpr (format.has_offset()) {
            return {offsetof(Block, scale), offsetof(Block, minimum_scale)};
        } else if constexpr (format.half_scales() != 0) {
            return {.scale = offsetof(Block, scale)};
        }
        return {};
    });
}

class Blocks {
public:
    Blocks(bp_type type, size_t count, uint64_t seed)
        : type_(type), traits_(bp_traits(type)), format_(formats::format_of(type)),
          places_(factor_places(type)), count_(count), random_(seed, traits_.name),
          bytes_(count * traits_.block_bytes) {}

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
        std::ignore = encode(type_, values, bytes_.data());
    }

    void make_quants() {
        for (size_t at = 0; at < bytes_.size(); at += sizeof(uint64_t)) {
            const uint64_t bits = random_.next();
            std::memcpy(&bytes_[at], &bits, std::min(sizeof bits, bytes_.size() - at));
        }
        if (format_.bits == 8) { // no quantizer writes -128, and kernels may count on that
            std::ranges::replace(bytes_, std::byte{0x80}, std::byte{0});
        }
    }

    void choose_exponents(double deviation) {
        const formats::Levels &levels = format_.levels;
        const double level_size =
            std::sqrt(std::inner_product(levels.begin(), levels.end(), levels.begin(), 0.0) / 16);
        const double exponent = 128 + std::log2(deviation / level_size);
        for (size_t block = 0; block < count_; ++block) {
            bytes_[block * traits_.block_bytes + places_.scale] =
                static_cast<std::byte>(std::lround(exponent + random_.uniform() / 2));
        }
    }

    void choose_factors(double deviation) {
        const double shift = places_.shift ? -mean(sample(1, 0)) / mean(sample(0, 1)) : 0;
        std::vector<float> squares = sample(1, shift);
        std::ranges::transform(squares, squares, squares.begin(), std::multiplies<>());
        const double usual = deviation / std::sqrt(mean(squares));
        for (size_t block = 0; block < count_; ++block) {
            // Either sign, which cancels what is left of the mean.
            const double draw = random_.uniform();
            const double scale = usual * (std::copysign(0.75, draw) + draw / 2);
            set_factors(block, scale, scale * shift);
        }
    }

    void set_factors(size_t block, double scale, double shift) {
        const auto set = [&](size_t place, double value) {
            const bp_f16 half = bp_f32_to_f16(static_cast<float>(value));
            std::memcpy(&bytes_[block * traits_.block_bytes + place], &half, sizeof half);
        };
        set(places_.scale, scale);
        if (places_.shift) {
            set(*places_.shift, shift);
        }
    }

    // The weights that the first blocks have with these factors.
    std::vector<float> sample(double scale, double shift) {
        const size_t blocks = std::min<size_t>(count_, 256);
        for (size_t block = 0; block < blocks; ++block) {
            set_factors(block, scale, shift);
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
    FactorPlaces places_;
    size_t count_;
    SeededRandom random_;
    std::vector<std::byte> bytes_;
};

} // namespace

std::vector<std::byte> random_blocks(bp_type type, size_t count, double deviation, uint64_t seed) {
    return Blocks(type, count, seed).make(deviation);
}

} // namespace backplane::test
