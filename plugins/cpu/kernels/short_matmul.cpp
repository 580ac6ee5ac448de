// Matmuls of float weights for many tokens, in 16-bit integers. An instruction multiplies twice as
// many of those as of f32.
//
// Both factors are scaled a chunk at a time, so that the chunk has a length of kShortLength. By the
// Cauchy-Schwarz inequality no sum then leaves 32 bits. The rounding is 1.4e-4 of the root mean
// square of a chunk, which is half that of f16.
#include <cmath>

#include "simd.hpp"
#include "variant.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

#if BP_CPU_LANES >= 8
namespace {

constexpr float kShortLength = 32760;
constexpr uint32_t kStepColumns = 2 * kLanes; // those of a vector of pairs

#if BP_CPU_LANES == 16
Ints pack_pairs(Floats low, Floats high) {
    return _mm512_packs_epi32(round_to_ints(low), round_to_ints(high));
}
BP_INLINE inline Ints add_pair_products(Ints sums, Ints a, Ints b) {
    return _mm512_dpwssd_epi32(sums, a, b);
}
#else
Ints pack_pairs(Floats low, Floats high) {
    return _mm256_packs_epi32(round_to_ints(low), round_to_ints(high));
}
BP_INLINE inline Ints add_pair_products(Ints sums, Ints a, Ints b) {
    return _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
}
#endif

// Calls body(column, low, high) for each two vectors of a row's `count` elements.
template <class Element, class Body>
BP_INLINE inline void for_steps(const Element *row, uint32_t count, Body body) {
    uint32_t column = 0;
#pragma GCC unroll 2
    for (; column + kStepColumns <= count; column += kStepColumns) {
        body(column, load(row + column), load(row + column + kLanes));
    }
    if (column < count) {
        body(column, load_padded(row, column, count), load_padded(row, column + kLanes, count));
    }
}

// Returns what one unit of the rounded chunk stands for. It is never 0, so it can be divided by.
template <class Element>
BP_INLINE inline float unit_of(const Element *row, uint32_t count) {
    Floats squares[2] = {};
    for_steps(row, count, [&](uint32_t, Floats low, Floats high) BP_INLINE {
        squares[0] = multiply_add(low, low, squares[0]);
        squares[1] = multiply_add(high, high, squares[1]);
    });
    return std::sqrt(sum_of_lanes(squares[0] + squares[1]) + 1e-36f) * (1 / kShortLength);
}

// Packing mixes the order of the columns, but does so alike in both factors.
template <class Element>
BP_INLINE inline void round_chunk(const Element *row, uint32_t count, float unit, uint32_t *pairs) {
    const Floats inverse = splat(1 / unit);
    for_steps(row, count, [&](uint32_t column, Floats low, Floats high) BP_INLINE {
        store_words(pairs + column / 2, pack_pairs(low * inverse, high * inverse));
    });
}

// One chunk of a strip.
struct alignas(kCacheLine) ShortPanel {
    uint32_t pairs[kShortColumns / 2][kStripRows];
    float units[kStripRows];
    uint32_t pair_count;
};

template <class Element>
void fill_panel(const Element *first_row, size_t stride, uint32_t count, ShortPanel &panel) {
    panel.pair_count = (count + kStepColumns - 1) / kStepColumns * kLanes;
    for (size_t first = 0; first < kStripRows; first += kLanes) {
        alignas(kCacheLine) uint32_t rows[kLanes][kShortColumns / 2];
        for (size_t row = first; row < first + kLanes; ++row) {
            panel.units[row] = unit_of(first_row + row * stride, count);
        }
        for (size_t row = first; row < first + kLanes; ++row) {
            round_chunk(first_row + row * stride, count, panel.units[row], rows[row - first]);
        }
        for (size_t pair = 0, end = panel.pair_count; pair < end; pair += kLanes) {
            Floats square[kLanes];
            unrolled<kLanes>([&](auto i) BP_INLINE {
                square[i] = reinterpret_cast<Floats>(load_words(&rows[i][pair]));
            });
            transpose(square);
            unrolled<kLanes>([&](auto i) BP_INLINE {
                store_words(&panel.pairs[pair + i][first], reinterpret_cast<Ints>(square[i]));
            });
        }
    }
}

// Two vectors of sums for each token leave registers for the weights, a token and a product.
constexpr int kShortTokens = kRegisters == 32 ? 8 : 6;

template <int Tokens>
[[gnu::noinline]] void add_short_tile(const ShortPanel &panel, size_t first_row,
                                      const ShortChunk *tokens, StripSums *sums) {
    Ints low_sums[Tokens] = {};
    Ints high_sums[Tokens] = {};
    size_t pair = 0;
    const size_t end = panel.pair_count;
    do {
        unrolled<2>([&](auto) BP_INLINE {
            const Ints low = pinned(load_words(&panel.pairs[pair][first_row]));
            const Ints high = pinned(load_words(&panel.pairs[pair][first_row + kLanes]));
            unrolled<Tokens>([&](auto token) BP_INLINE {
                const Ints own = splat_word(tokens[token].pairs[pair]);
                low_sums[token] = pinned(add_pair_products(low_sums[token], low, own));
                high_sums[token] = pinned(add_pair_products(high_sums[token], high, own));
            });
            ++pair;
        });
    } while (pair != end);
    unrolled<Tokens>([&](auto token) BP_INLINE {
        const auto add = [&](Ints own, size_t row) BP_INLINE {
            float *out = sums[token].rows + row;
            store(out, multiply_add(to_floats(own) * load(panel.units + row),
                                    splat(tokens[token].unit), load(out)));
        };
        add(low_sums[token], first_row);
        add(high_sums[token], first_row + kLanes);
    });
}

template <class Element>
void multiply_strip(const Element *strip, const Activations &in, StripSums *sums) {
    const size_t stride = in.columns;
    const uint32_t passes = (in.tokens + kShortTokens - 1) / kShortTokens;
    ShortPanel panel;
    for (uint32_t first = 0; first < in.columns; first += kShortColumns) {
        fill_panel(strip + first, stride, std::min(kShortColumns, in.columns - first), panel);

        // Each pass asks for its share of the next chunk, which may begin the next strip.
        const size_t next = first + kShortColumns < stride ? first + kShortColumns : 0;
        const size_t next_bytes = sizeof(Element) * std::min<size_t>(kShortColumns, stride - next);
        const size_t next_start = next != 0 ? next : kStripRows * stride;
        const ShortChunk *tokens = in.shorts + first / kShortColumns * in.chunk_stride;
        size_t row = 0;
        for_passes<kShortTokens>(in.tokens, [&](size_t token, auto count) BP_INLINE {
            for (; row * passes < (token / kShortTokens + 1) * kStripRows; ++row) {
                for (size_t byte = 0; byte < next_bytes; byte += kCacheLine) {
                    prefetch(strip, sizeof(Element) * (next_start + row * stride) + byte);
                }
            }
            for (size_t first_row = 0; first_row < kStripRows; first_row += 2 * kLanes) {
                add_short_tile<count>(panel, first_row, tokens + token, sums + token);
            }
        });
    }
}

void round_row(const float *row, uint32_t columns, ShortChunk *out, size_t chunk_stride) {
    for (uint32_t first = 0; first < columns; first += kShortColumns, out += chunk_stride) {
        const uint32_t count = std::min(kShortColumns, columns - first);
        out->unit = unit_of(row + first, count);
        round_chunk(row + first, count, out->unit, out->pairs);
    }
}

void multiply(bp_type type, const std::byte *strip, const Activations &in, StripSums *sums) {
    if (type == BP_TYPE_F32) {
        multiply_strip(reinterpret_cast<const float *>(strip), in, sums);
    } else if (type == BP_TYPE_F16) {
        multiply_strip(reinterpret_cast<const Half *>(strip), in, sums);
    } else {
        multiply_strip(reinterpret_cast<const Bf16 *>(strip), in, sums);
    }
}

} // namespace

constinit const ShortKernels kShortKernels{round_row, multiply};
#else
constinit const ShortKernels kShortKernels{};
#endif

} // namespace backplane::cpu::BP_CPU_VARIANT
