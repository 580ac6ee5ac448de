// out += left * right, in f32. It serves float weights and both matmuls of attention.
#pragma once

#include <algorithm>

#include "simd.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

template <class Element>
struct Gemm {
    const float *left; // [rows][depth]
    size_t left_stride;
    const Element *right; // [depth][width]
    float *out;           // [rows][width]
    uint32_t rows;
    uint32_t depth;
    uint32_t width; // a multiple of kLanes

    // How far from `right` the bytes lie that will be needed next. A `right` of f32 is already
    // in the cache, and asks for nothing.
    ptrdiff_t prefetch_distance;

    size_t left_step = 1;        // from one element of a row of `left` to the next
    bool starts_at_zero = false; // and so does not read `out`
};

template <int Rows, int Vectors, class Element>
[[gnu::noinline]] void add_gemm_tile(const Gemm<Element> &gemm, size_t first_row,
                                     size_t first_column) {
    const size_t width = gemm.width;
    const size_t left_stride = gemm.left_stride;
    const ptrdiff_t distance = gemm.prefetch_distance;
    const float *left = gemm.left + first_row * left_stride;
    const Element *right = gemm.right + first_column;
    float *out = gemm.out + first_row * width + first_column;

    Floats sums[Rows][Vectors];
    const auto for_sums = [&](auto body) BP_INLINE {
        unrolled<Rows * Vectors>([&](auto i) BP_INLINE { body(i / Vectors, i % Vectors); });
    };
    if (gemm.starts_at_zero) {
        for_sums([&](int row, int vector) BP_INLINE { sums[row][vector] = Floats{}; });
    } else {
        for_sums([&](int row, int vector)
                     BP_INLINE { sums[row][vector] = load(out + row * width + vector * kLanes); });
    }
    const size_t step = gemm.left_step;
#pragma GCC unroll 2
    for (const Element *end = right + gemm.depth * width; right != end;
         left += step, right += width) {
        constexpr size_t kBytes = sizeof(Element) * Vectors * kLanes;
        unrolled<sizeof(Element) < sizeof(float) ? (kBytes + kCacheLine - 1) / kCacheLine : 0>(
            [&](auto line) BP_INLINE { prefetch(right, distance + line * kCacheLine); });
        Floats columns[Vectors];
        unrolled<Vectors>([&](auto i) BP_INLINE { columns[i] = load(right + i * kLanes); });
        for_sums([&](int row, int vector) BP_INLINE {
            sums[row][vector] =
                multiply_add(splat(left[row * left_stride]), columns[vector], sums[row][vector]);
        });
    }
    for_sums([&](int row, int vector)
                 BP_INLINE { store(out + row * width + vector * kLanes, sums[row][vector]); });
}

template <class Element>
void add_gemm(const Gemm<Element> &gemm) {
    // Six rows of two vectors hide the latency of two multipliers, and fit in 16 registers.
    constexpr uint32_t kMaxRows = 6;
    for (uint32_t row = 0; row < gemm.rows; row += kMaxRows) {
        with_constant<kMaxRows>(std::min(kMaxRows, gemm.rows - row), [&](auto rows) {
            uint32_t column = 0;
            unrolled<3>([&](auto halvings) {
                constexpr int kRows = decltype(rows)::value;
                constexpr int kVectors = 4 >> halvings;
                if constexpr ((kRows + 1) * kVectors < kRegisters) {
                    for (; column + kVectors * kLanes <= gemm.width; column += kVectors * kLanes) {
                        add_gemm_tile<kRows, kVectors>(gemm, row, column);
                    }
                }
            });
        });
    }
}

// Above this many rows, converting `right` to f32 once costs less than doing it in every tile.
constexpr uint32_t kWideningRows = 12;

// The same, with room in `scratch` for `right` as f32.
template <class Element>
void add_gemm(const Gemm<Element> &gemm, float *scratch) {
    if (sizeof(Element) == sizeof(float) || gemm.rows <= kWideningRows) {
        add_gemm(gemm);
        return;
    }
    for (size_t i = 0; i < size_t{gemm.depth} * gemm.width; i += kLanes) {
        prefetch(gemm.right + i, gemm.prefetch_distance);
        store(scratch + i, load(gemm.right + i));
    }
    add_gemm(Gemm<float>{gemm.left, gemm.left_stride, scratch, gemm.out, gemm.rows, gemm.depth,
                         gemm.width, 0, gemm.left_step, gemm.starts_at_zero});
}

} // namespace backplane::cpu::BP_CPU_VARIANT
