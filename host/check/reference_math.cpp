#include "reference_math.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <stdexcept>

#include <fmt/core.h>

#include "backplane/graph.h"

namespace backplane::check {

// Most of a check's time is spent here. Separate sums let the compiler use vector instructions.
// Sanitizers would make it ten times as slow, and it only reads the reference's own numbers.
__attribute__((no_sanitize("address", "thread", "undefined"))) double dot(Row first, Row second) {
    const size_t size = first.size();
    const double *a = first.data();
    const double *b = second.first(size).data();
    constexpr size_t lanes = 8;
    double sums[lanes] = {};
    const size_t whole = size - size % lanes;
    for (size_t i = 0; i < whole; i += lanes) {
        for (size_t lane = 0; lane < lanes; ++lane) {
            sums[lane] += a[i + lane] * b[i + lane];
        }
    }
    for (size_t i = whole; i < size; ++i) {
        sums[0] += a[i] * b[i];
    }
    return std::reduce(sums, sums + lanes);
}

double log_sum_exp(Row x) {
    const double largest = *std::ranges::max_element(x);
    double sum = 0;
    for (const double element : x) {
        sum += std::exp(element - largest);
    }
    return largest + std::log(sum);
}

double sigmoid(double x) {
    return 1 / (1 + std::exp(-x));
}

double soft_cap(double x, double limit) {
    return limit * std::tanh(x / limit);
}

double activate(uint32_t function, double x) {
    switch (function) {
    case BP_ACTIVATION_SILU:
        return x * sigmoid(x);
    case BP_ACTIVATION_GELU_TANH:
        return x / 2 *
               (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case BP_ACTIVATION_SIGMOID:
        return sigmoid(x);
    case BP_ACTIVATION_GELU:
        return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case BP_ACTIVATION_SQUARED_RELU:
        return x > 0 ? x * x : 0;
    case BP_ACTIVATION_SIGMOID_ROOT:
        return sigmoid(std::copysign(std::sqrt(std::abs(x)), x));
    }
    throw std::invalid_argument(fmt::format("activation {} has no reference", function));
}

std::vector<uint32_t> best_indices(Row x, size_t k) {
    std::vector<uint32_t> order(x.size());
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.data(), order.data() + k, order.data() + order.size(),
                      [&](uint32_t a, uint32_t b) { return x[a] != x[b] ? x[a] > x[b] : a < b; });
    order.resize(k);
    return order;
}

} // namespace backplane::check
