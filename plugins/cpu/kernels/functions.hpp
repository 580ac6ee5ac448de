// Exponentials and the activations made from them, on vectors.
#pragma once

#include <bit>

#include "backplane/graph.h"
#include "simd.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

// e^x = 2^power * (1 + fraction)
struct SplitExponential {
    Floats two_to_power;
    Floats fraction;
};

// With x = n ln 2 + r and |r| <= ln 2 / 2, Taylor's series to r^6 is within 2e-7. At the lower
// bound n is -127, whose bits make an exact zero: masked scores must weigh nothing.
inline SplitExponential split_exponential(Floats x) {
    x = minimum(splat(88.0f), maximum(splat(-88.0f), x));
    const Floats n = to_floats(round_to_ints(x * splat(1.44269504f)));
    Floats r = multiply_add(n, splat(-0.693359375f), x); // ln 2 in two parts, the first exact
    r = multiply_add(n, splat(2.12194440e-4f), r);

    Floats series = splat(1.0f / 720);
    for (const float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f}) {
        series = multiply_add(series, r, splat(coefficient));
    }
    return {std::bit_cast<Floats>(shift_left(round_to_ints(n + splat(127.0f)), 23)), series * r};
}

inline Floats exponential(Floats x) {
    const auto [power, fraction] = split_exponential(x);
    return multiply_add(power, fraction, power);
}

// Returns e^x for x <= 0, within 1e-5 and in two thirds of the instructions. It is exactly 1 at 0,
// and exactly 0 for masked scores. Adding kRounder leaves the biased exponent in the lowest bits.
inline Floats softmax_weight(Floats x) {
    constexpr float kRounder = 0x1.8p23f + 127;
    const Floats power = maximum(splat(-127.0f), x * splat(1.44269504f));
    const Floats rounded = power + splat(kRounder);
    const Floats fraction = power - (rounded - splat(kRounder));
    Floats series = splat(9.66636852e-3f);
    for (const float coefficient : {0.0559219758f, 0.24022349f, 0.693121034f, 1.0f}) {
        series = multiply_add(series, fraction, splat(coefficient));
    }
    return series * std::bit_cast<Floats>(shift_left(std::bit_cast<Ints>(rounded), 23));
}

inline Floats sigmoid(Floats x) {
    return splat(1.0f) / (splat(1.0f) + exponential(-x));
}

// Through e^2x - 1, taken without the cancellation that would ruin small arguments.
inline Floats hyperbolic_tangent(Floats x) {
    const auto [power, fraction] = split_exponential(x + x);
    const Floats less_one = multiply_add(power, fraction, power - splat(1.0f));
    return less_one / (less_one + splat(2.0f));
}

inline Floats soft_cap(Floats x, float limit) {
    return splat(limit) * hyperbolic_tangent(x * splat(1 / limit));
}

// With a = |x|, this is max(x, 0) - a P(a), where P is the tail of the normal distribution. The
// polynomial is a fit of log(2 P(a)) / a, which leaves an error of 5e-7 and needs no division.
inline Floats exact_gelu(Floats x) {
    const Floats size = minimum(splat(12.0f), maximum(x, -x));
    Floats series = splat(2.01748034e-5f);
    for (const float coefficient :
         {-4.99100766e-4f, 5.46598945e-3f, -0.0367929441f, -0.31817036f, -0.797898254f}) {
        series = multiply_add(series, size, splat(coefficient));
    }
    return multiply_add(size * splat(-0.5f), exponential(series * size), maximum(Floats{}, x));
}

inline Floats signed_root(Floats x) {
    Floats root = maximum(x, -x);
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
        root[lane] = __builtin_sqrtf(root[lane]);
    }
    return x < Floats{} ? -root : root;
}

BP_INLINE inline Floats activate(uint32_t function, Floats x) {
    switch (function) {
    case BP_ACTIVATION_SILU:
        return x * sigmoid(x);
    case BP_ACTIVATION_GELU_TANH: // (1 + tanh u) / 2 = sigmoid(2u)
        return x * sigmoid(splat(1.59576912f) * multiply_add(splat(0.044715f) * x, x * x, x));
    case BP_ACTIVATION_SIGMOID:
        return sigmoid(x);
    case BP_ACTIVATION_GELU:
        return exact_gelu(x);
    case BP_ACTIVATION_SQUARED_RELU:
        return maximum(Floats{}, x) * x;
    case BP_ACTIVATION_SIGMOID_ROOT:
        return sigmoid(signed_root(x));
    }
    return x; // for BP_NONE
}

} // namespace backplane::cpu::BP_CPU_VARIANT
