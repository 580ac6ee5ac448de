// Matmuls of F32, F16, BF16 and 8-bit float weights with activations that stay in f32.
//
// A strip of floats is its rows as the file has them. There is nothing to unpack, so repacking
// would only delay the first token, and keep processes from sharing the file's pages.
#include "float_gemm.hpp"
#include "float_rows.hpp"
#include "variant.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

// With few tokens, a lane sums every kLanes-th column, and the lanes are added up in the end.
constexpr int kDotRows = 4;
constexpr int kDotTokens = kRegisters / (kDotRows + 1);

template <int Tokens>
BP_INLINE inline void add_lanes(const Floats (&dots)[kDotRows][Tokens], uint32_t first_row,
                                StripSums *sums) {
    unrolled<kDotRows * Tokens>([&](auto i) BP_INLINE {
        sums[i % Tokens].rows[first_row + i / Tokens] += sum_of_lanes(dots[i / Tokens][i % Tokens]);
    });
}

template <int Tokens, bp_type Type>
[[gnu::noinline]] void add_dots(const std::byte *weights, const float *tokens, uint32_t columns,
                                uint32_t first_row, StripSums *sums) {
    using Row = FloatRow<Type>;
    using TokenRow = FloatRow<BP_TYPE_F32>;
    Floats dots[kDotRows][Tokens] = {};
    const auto add = [&](auto read) BP_INLINE {
        Floats activations[Tokens];
        unrolled<Tokens>([&](auto token) BP_INLINE {
            activations[token] =
                read(TokenRow(reinterpret_cast<const std::byte *>(tokens), columns, token));
        });
        unrolled<kDotRows>([&](auto row) BP_INLINE {
            const Floats own = read(Row(weights, columns, row));
            unrolled<Tokens>([&](auto token) BP_INLINE {
                dots[row][token] = multiply_add(own, activations[token], dots[row][token]);
            });
        });
    };

    // The next rows are asked for in the order of their addresses, which memory delivers fastest.
    constexpr ptrdiff_t kStepBytes = Row::bytes_of(kDotRows * kLanes);
    const std::byte *next = Row(weights, columns, kDotRows).start();
    uint32_t column = 0;
    for (; column + kLanes <= columns; column += kLanes) {
        unrolled<(kStepBytes + kCacheLine - 1) / kCacheLine>([&](auto line) BP_INLINE {
            prefetch(next, column / kLanes * kStepBytes + line * kCacheLine);
        });
        add([&](const auto &row) BP_INLINE { return row.at(column); });
    }
    if (column < columns) {
        add([&](const auto &row) BP_INLINE { return row.padded(column); });
    }
    add_lanes(dots, first_row, sums);
}

// Blocks are summed first and scaled then, since converting their quants already takes as long as
// reading them.
template <int Tokens, bp_type Type>
[[gnu::noinline]] void add_block_dots(const std::byte *weights, const float *tokens,
                                      uint32_t columns, uint32_t first_row, StripSums *sums) {
    using Row = FloatRow<Type>;
    constexpr size_t kStepBytes = Row::bytes_of(kDotRows * kGroupColumns);
    const std::byte *next = Row(weights, columns, kDotRows).start();
    Floats dots[kDotRows][Tokens] = {};
    for (size_t block = 0; block < columns / Row::kLength; ++block) {
        Floats own[kDotRows][Tokens] = {};
#pragma GCC unroll 1
        for (size_t first = 0; first < Row::kLength; first += kGroupColumns, next += kStepBytes) {
            unrolled<(kStepBytes + kCacheLine - 1) / kCacheLine>(
                [&](auto line) BP_INLINE { prefetch(next, line * kCacheLine); });
            unrolled<kGroupColumns / kLanes * kDotRows>([&](auto i) BP_INLINE {
                const size_t column = first + i / kDotRows * kLanes;
                const Floats quants = Row(weights, columns, i % kDotRows).unscaled(block, column);
                for (size_t token = 0; token < Tokens; ++token) {
                    Floats &dot = own[i % kDotRows][token];
                    dot = multiply_add(
                        quants, load(tokens + columns * token + block * Row::kLength + column),
                        dot);
                }
            });
        }
        unrolled<kDotRows * Tokens>([&](auto i) BP_INLINE {
            Floats &dot = dots[i / Tokens][i % Tokens];
            dot = multiply_add(own[i / Tokens][i % Tokens],
                               Row(weights, columns, i / Tokens).scale(block), dot);
        });
    }
    add_lanes(dots, first_row, sums);
}

// With more, they repay turning a part of the strip into f32, as [column][row].
constexpr uint32_t kMaxDotTokens = 16;

// 16 KiB, half of the smallest L1 cache.
constexpr uint32_t kColumnsAtOnce = 128;

template <bp_type Type>
void turn(const std::byte *strip, uint32_t columns, uint32_t begin, uint32_t end, float *turned) {
    for (size_t row = 0; row < kStripRows; row += kLanes) {
        for (uint32_t column = begin; column < end; column += kLanes) {
            Floats square[kLanes];
            unrolled<kLanes>([&](auto i) BP_INLINE {
                const FloatRow<Type> from(strip, columns, row + i);
                prefetch(from.start(), from.bytes_of(column + kColumnsAtOnce));
                square[i] = from.padded(column);
            });
            transpose(square);
            unrolled<kLanes>([&](auto i) BP_INLINE {
                store(turned + (column - begin + i) * kStripRows + row, square[i]);
            });
        }
    }
}

template <bp_type Type>
void multiply(const std::byte *strip, const Activations &in, StripSums *sums) {
    if (in.tokens <= kMaxDotTokens) {
        for (uint32_t row = 0; row < kStripRows; row += kDotRows) {
            for_passes<kDotTokens>(in.tokens, [&](size_t token, auto count) {
                const std::byte *weights = FloatRow<Type>(strip, in.columns, row).start();
                const float *tokens = in.floats + token * in.columns;
                if constexpr (formats::is_quantized(Type)) {
                    add_block_dots<count, Type>(weights, tokens, in.columns, row, sums + token);
                } else {
                    add_dots<count, Type>(weights, tokens, in.columns, row, sums + token);
                }
            });
        }
        return;
    }

    alignas(kCacheLine) float turned[kColumnsAtOnce * kStripRows];
    for (uint32_t column = 0; column < in.columns; column += kColumnsAtOnce) {
        const uint32_t depth = std::min(kColumnsAtOnce, in.columns - column);
        turn<Type>(strip, in.columns, column, column + depth, turned);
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
        constexpr Family kFamily = format_of(Type).family;
        if constexpr (kFamily == Family::kFloat) {
            return {multiply<Type>};
        } else if constexpr (kFamily == Family::kCodebook || kFamily == Family::kTernary) {
            return codebook_matrix(Type);
        } else {
            return quantized_matrix(Type);
        }
    });
}

} // namespace backplane::cpu::BP_CPU_VARIANT
