// Inputs and weights for the cases.
#pragma once

#include <cstddef>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "backplane/formats.hpp"
#include "backplane/graph.h"

namespace backplane::check {

inline constexpr std::span<const bp_type> weight_types = formats::kTypes;
using formats::is_quantized;

enum class Quants {
    random,
    extreme,   // all of a block are the lowest or the highest, under the largest factors
    some_zero, // every third block is all zero bits
};

class Random {
public:
    // Seeded by a case's name, so that the case is the same when it runs alone.
    explicit Random(std::string_view seed);

    uint32_t below(uint32_t limit) { return engine_() % limit; }
    float between(float low, float high);
    float sign() { return below(2) ? 1 : -1; }
    std::vector<float> normal(size_t count, float mean = 0, float deviation = 1);
    std::vector<uint32_t> permutation(uint32_t count);
    void fill(std::span<std::byte> bytes);

    // Returns valid blocks, with a mean near 0 and of such a size that a matmul multiplies that of
    // its input by `gain`.
    std::vector<std::byte> matrix(const bp_weight_info &info, Quants quants = Quants::random,
                                  float gain = 1);

private:
    std::mt19937_64 engine_;
};

} // namespace backplane::check
