// Inputs and weights for the cases.
#pragma once

#include <cstddef>
#include <random>
#include <string_view>
#include <vector>

#include "backplane/graph.h"

namespace backplane::check {

inline constexpr bp_type weight_types[] = {
    BP_TYPE_F32,  BP_TYPE_F16,  BP_TYPE_BF16,   BP_TYPE_Q4_0,   BP_TYPE_Q4_1, BP_TYPE_Q5_0,
    BP_TYPE_Q5_1, BP_TYPE_Q8_0, BP_TYPE_IQ4_NL, BP_TYPE_MXFP4,  BP_TYPE_Q2_K, BP_TYPE_Q3_K,
    BP_TYPE_Q4_K, BP_TYPE_Q5_K, BP_TYPE_Q6_K,   BP_TYPE_IQ4_XS,
};

inline bool is_quantized(bp_type type) {
    return bp_traits(type).block_length > 1;
}

enum class Quants {
    random,
    extreme, // all of a block are the lowest or the highest, under the largest factors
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

    // Valid blocks, with a mean near 0 and of such a size that a matmul multiplies that of its
    // input by `gain`.
    std::vector<std::byte> matrix(const bp_weight_info &info, Quants quants = Quants::random,
                                  float gain = 1);

private:
    void fill(std::byte *bytes, size_t count);

    std::mt19937_64 engine_;
};

} // namespace backplane::check
