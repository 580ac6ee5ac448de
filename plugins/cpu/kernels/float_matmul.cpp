// Matmuls of F32, F16 and BF16 weights with activations that stay in f32.
//
// A strip of floats is its rows as the file has them. There is nothing to unpack, so repacking
// would only delay the first token, and keep processes from sharing the file's pages.
#include "float_gemm.hpp"
#include "variant.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

// With few tokens, a lane sums every kLanes-th column, and the lanes are added up in the end.
constexpr int kDotRows = 4;
constexpr int kDotTokens = kRegisters / (kDotRows + 1);

template <int Tokens, class Element>
[[gnu::noinline]] void add_dots(const Element *weights, const float *tokens, uint32_t columns,
                                uint32_t first_row, StripSums *sums) {
    Floats dots[kDotRows][Tokens] = {};
    const auto add = [&](auto read) BP_INLINE {
        Floats activations[Tokens];
        unrolled<Tokens>([&](auto token) BP_INLINE {
            activations[token] = read(tokens + size_t{columns} * token);
        });
        unrolled<kDotRows>([&](auto row) BP_INLINE {
            const Floats own = read(weights + size_t{columns} * row);
            unrolled<Tokens>([&](auto token) BP_INLINE {
                dots[row][token] = multiply_add(own, activations[token], dots[row][token]);
            });
        });
    };

    // The next rows are asked for in the order of their addresses, which memory delivers fastest.
    constexpr ptrdiff_t kStepBytes = kDotRows * kLanes * sizeof(Element);
    const Element *next = weights + size_t{columns} * kDotRows;
    uint32_t column = 0;
    for (; column + kLanes <= columns; column += kLanes) {
        unrolled<(kStepBytes + kCacheLine - 1) / kCacheLine>([&](auto line) BP_INLINE {
            prefetch(next, column / kLanes * kStepBytes + line * kCacheLine);
        });
        add([&](const auto *row) BP_INLINE { return load_finite(row + column); });
    }
    if (column < columns) {
        add([&](const auto *row) BP_INLINE { return load_padded(row, column, columns); });
    }
    unrolled<kDotRows * Tokens>([&](auto i) BP_INLINE {
        sums[i % Tokens].rows[first_row + i / Tokens] += sum_of_lanes(dots[i / Tokens][i % Tokens]);
    });
}

// With more, they repay turning a part of the strip into f32, as [column][row].
constexpr uint32_t kMaxDotTokens = 16;

// 16 KiB, half of the smallest L1 cache.
constexpr uint32_t kColumnsAtOnce = 128;

template <class Element>
void turn(const Element *strip, uint32_t columns, uint32_t begin, uint32_t end, float *turned) {
    for (size_t row = 0; row < kStripRows; row += kLanes) {
        for (uint32_t column = begin; column < end; column += kLanes) {
            Floats square[kLanes];
            unrolled<kLanes>([&](auto i) BP_INLINE {
                const Element *from = strip + (row + i) * columns;
                prefetch(from, (column + kColumnsAtOnce) * sizeof(Element));
                square[i] = load_padded(from, column, columns);
            });
            transpose(square);
            unrolled<kLanes>([&](auto i) BP_INLINE {
                store(turned + (column - begin + i) * kStripRows + row, square[i]);
            });
        }
    }
}

template <class Element>
void multiply(const std::byte *strip, const Activations &in, StripSums *sums) {
    const auto *weights = reinterpret_cast<const Element *>(strip);
    if (in.tokens <= kMaxDotTokens) {
        for (uint32_t row = 0; row < kStripRows; row += kDotRows) {
            for_passes<kDotTokens>(in.tokens, [&](size_t token, auto count) {
                add_dots<count>(weights + size_t{row} * in.columns, in.floats + token * in.columns,
                                in.columns, row, sums + token);
            });
        }
        return;
    }

    alignas(kCacheLine) float turned[kColumnsAtOnce * kStripRows];
    for (uint32_t column = 0; column < in.columns; column += kColumnsAtOnce) {
        const uint32_t depth = std::min(kColumnsAtOnce, in.columns - column);
        turn(weights, in.columns, column, column + depth, turned);
        add_gemm(Gemm<float>{.left = in.floats + column,
                             .left_stride = in.columns,
                             .right = turned,
                             .out = reinterpret_cast<float *>(sums),
                             .rows = in.tokens,
                             .depth = depth,
                             .width = kStripRows,
                             .prefetch_distance = 0});
    }
}

} // namespace

MatrixKernels matrix(bp_type type) {
    return formats::with_type(type, []<bp_type Type>() -> MatrixKernels {
        if constexpr (formats::is_quantized(Type) || !formats::is_first(Type)) {
            return quantized_matrix(Type);
        } else {
            return {multiply<ElementOf<Type>>};
        }
    });
}

} // namespace backplane::cpu::BP_CPU_VARIANT
