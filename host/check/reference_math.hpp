// The float64 arithmetic that the reference operations share.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace backplane::check {

using Row = std::span<const double>;

struct Matrix {
    Matrix() = default;
    Matrix(size_t row_count, size_t row_width)
        : rows(row_count), width(row_width), elements(row_count * row_width) {}

    std::span<double> row(size_t r) { return {elements.data() + r * width, width}; }
    Row row(size_t r) const { return {elements.data() + r * width, width}; }

    size_t rows = 0;
    size_t width = 0;
    std::vector<double> elements;
};

double dot(Row a, Row b);
double log_sum_exp(Row x);
double sigmoid(double x);
double soft_cap(double x, double limit);
double activate(uint32_t function, double x);

// The indices of the k largest, best first and the lower index first among equals.
std::vector<uint32_t> best_indices(Row x, size_t k);

} // namespace backplane::check
