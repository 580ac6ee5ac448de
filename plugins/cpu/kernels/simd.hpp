// The vector vocabulary that the kernels are written in, for the instruction set being compiled.
// Arithmetic and bitwise operators come from the compiler's vector extension.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <utility>

#include "backplane/decode.h"
#include "kernels.hpp"

// For what must be inlined so that its arrays of vectors become registers.
#define BP_INLINE __attribute__((always_inline))

namespace backplane::cpu::BP_CPU_VARIANT {

// The narrow floats, as types that `load` can tell apart.
enum class Half : uint16_t {};
enum class Bf16 : uint16_t {};
enum class E4m3 : uint8_t {};

using formats::Levels;

// Calls body(0), ..., body(Count - 1), each with a constant.
template <int Count, class Body>
BP_INLINE inline void unrolled(Body body) {
    [&]<int... Index>(std::integer_sequence<int, Index...>) BP_INLINE {
        (body(std::integral_constant<int, Index>{}), ...);
    }(std::make_integer_sequence<int, Count>{});
}

// Calls body(count) with a constant, for a count from 1 to Max.
template <int Max, class Body>
BP_INLINE inline void with_constant(uint32_t count, Body body) {
    unrolled<Max>([&](auto index) BP_INLINE {
        if (count == index + 1) {
            body(std::integral_constant<int, index + 1>{});
        }
    });
}

// Calls body(first, count) for each few tokens, with a constant for the count.
template <int Max, class Body>
BP_INLINE inline void for_passes(uint32_t token_count, Body body) {
    for (uint32_t token = 0; token < token_count; token += Max) {
        with_constant<Max>(std::min<uint32_t>(token_count - token, Max),
                           [&](auto count) BP_INLINE { body(token, count); });
    }
}

// Keeps a running sum in its order and its register. Left alone, the compiler computes all the
// products of an unrolled loop first, and spills them.
template <class Vector>
BP_INLINE inline Vector pinned(Vector x) {
#ifdef __aarch64__
    asm("" : "+w"(x));
#elif defined(__x86_64__)
    asm("" : "+v"(x));
#endif
    return x;
}

// The processor's own prefetcher stops at every page, and leaves half the bandwidth of a core
// unused. Asking for the same line of the next page recovers it.
constexpr ptrdiff_t kPrefetchDistance = 4096;

} // namespace backplane::cpu::BP_CPU_VARIANT

#ifdef BP_CPU_PORTABLE
#include "simd_portable.hpp"
#elif defined(__aarch64__)
#include "simd_neon.hpp"
#elif defined(BP_CPU_VNNI)
#include "dot_vnni.hpp"
#elif BP_CPU_LANES == 8
#include "dot_avx2.hpp"
#else
#include "simd_sse2.hpp"
#endif

namespace backplane::cpu::BP_CPU_VARIANT {

// A variant's load_256ths moves the fields of each number to their places in an f16.
inline Floats load(const E4m3 *from) {
    return load_256ths(from) * splat(256);
}

// Loads numbers that are known to be finite, such as weights. A variant may have a quicker way.
template <class Element>
Floats load_finite(const Element *from) {
    return load(from);
}

inline Ints load_words(const uint32_t *from) {
    Ints words;
    std::memcpy(&words, from, sizeof words);
    return words;
}

inline void store_words(uint32_t *to, Ints words) {
    std::memcpy(to, &words, sizeof words);
}
inline Ints splat_byte(uint8_t byte) {
    return splat_word(byte * 0x01010101U);
}

// Returns table[indices[Stride * lane]] in each lane. Plain loads do that faster than the gather
// instructions of AMD processors, or of Intel's with their microcode against Downfall.
template <int Stride, class Index>
BP_INLINE inline Ints gather(const uint32_t *table, const Index *indices) {
#if BP_CPU_LANES == 4
    using Four [[gnu::vector_size(sizeof(Ints))]] = uint32_t;
    return reinterpret_cast<Ints>(Four{table[indices[0]], table[indices[Stride]],
                                       table[indices[2 * Stride]], table[indices[3 * Stride]]});
#else
    const auto four = [&](const Index *first) BP_INLINE {
        __m128i words = _mm_cvtsi32_si128(static_cast<int>(table[*first]));
        unrolled<3>([&](auto before) BP_INLINE {
            constexpr int kLane = before + 1;
            words = _mm_insert_epi32(words, static_cast<int>(table[first[kLane * Stride]]), kLane);
        });
        return words;
    };
    const auto eight = [&](const Index *first) BP_INLINE {
        return _mm256_set_m128i(four(first + 4 * Stride), four(first));
    };
#if BP_CPU_LANES == 8
    return eight(indices);
#else
    return _mm512_inserti64x4(_mm512_castsi256_si512(eight(indices)), eight(indices + 8 * Stride),
                              1);
#endif
#endif
}

inline float sum_of_lanes(Floats x) {
    return reduce(x, [](auto a, auto b) { return a + b; });
}

inline float highest_lane(Floats x) {
    return reduce(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Each round exchanges one bit of a vector's number with the same bit of a lane's.
template <uint32_t Bit = kLanes / 2>
BP_INLINE inline void transpose(Floats (&square)[kLanes]) {
    unrolled<kLanes>([&](auto index) BP_INLINE {
        if constexpr ((index & Bit) == 0) {
            const Floats low = square[index];
            const Floats high = square[index + Bit];
            [&]<uint32_t... Lane>(std::integer_sequence<uint32_t, Lane...>) BP_INLINE {
                square[index] = __builtin_shufflevector(
                    low, high, (Lane & Bit ? kLanes + Lane - Bit : Lane)...);
                square[index + Bit] = __builtin_shufflevector(
                    low, high, (Lane & Bit ? kLanes + Lane : Lane + Bit)...);
            }(std::make_integer_sequence<uint32_t, kLanes>{});
        }
    });
    if constexpr (Bit > 1) {
        transpose<Bit / 2>(square);
    }
}

// The vector at `first` of a row of `width` elements. Those past its end are zero.
template <class Element>
BP_INLINE inline Floats load_padded(const Element *row, uint32_t first, uint32_t width) {
    if (first + kLanes <= width) [[likely]] {
        return load(row + first);
    }
    Element padded[kLanes] = {};
    if (first < width) {
        std::memcpy(padded, static_cast<const void *>(row + first),
                    (width - first) % kLanes * sizeof(Element));
    }
    return load(padded);
}

// A vector's worth of a row, or what is left at its end.
struct Lanes {
    uint32_t first;
    uint32_t count;

    BP_INLINE Floats read(const float *row, float filler = 0) const {
        if (count == kLanes) {
            return load(row + first);
        }
        Floats x = splat(filler);
        std::memcpy(&x, row + first, count * sizeof(float));
        return x;
    }

    BP_INLINE void write(float *row, Floats x) const {
        std::memcpy(row + first, &x, count * sizeof(float));
    }
};

template <class Body>
BP_INLINE inline void for_lanes(uint32_t width, Body body) {
    uint32_t first = 0;
    for (; first + kLanes <= width; first += kLanes) {
        body(Lanes{first, kLanes});
    }
    if (first < width) {
        body(Lanes{first, width % kLanes});
    }
}

} // namespace backplane::cpu::BP_CPU_VARIANT
