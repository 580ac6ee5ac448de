// Vectors of 4 lanes, with nothing newer than SSE2.
#pragma once

#include "simd_x86.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

using Floats = __m128;
using Ints = __m128i;
constexpr uint32_t kLanes = 4;
constexpr int kRegisters = 16;

inline Floats splat(float value) {
    return _mm_set1_ps(value);
}
inline Ints splat_word(uint32_t word) {
    return _mm_set1_epi32(static_cast<int>(word));
}

inline Floats load(const float *from) {
    return _mm_loadu_ps(from);
}
inline void store(float *to, Floats x) {
    _mm_storeu_ps(to, x);
}

inline Floats load(const Bf16 *from) {
    return _mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadu_si64(from)));
}

// Moves each field to its place in an f32, and lets a product correct the exponent's bias, which
// also normalizes subnormals. That makes 2^16 or more of what is not finite.
inline Floats load_finite(const Half *from) {
    const Ints high = _mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadu_si64(from));
    return _mm_castsi128_ps(_mm_srai_epi32(high, 3) & splat_word(0x8fffe000)) * splat(0x1p112f);
}

// Only those numbers overflow in the first product, which the second undoes.
inline Floats load(const Half *from) {
    return load_finite(from) * splat(0x1p112f) * splat(0x1p-112f);
}

inline void store(Half *to, Floats x) {
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
        to[lane] = Half{bp_f32_to_f16(x[lane])};
    }
}

inline Floats load_256ths(const E4m3 *from) {
    const Ints bytes = _mm_loadu_si32(from);
    const Ints high = _mm_unpacklo_epi16(_mm_setzero_si128(), _mm_unpacklo_epi8(bytes, bytes));
    return _mm_castsi128_ps(_mm_srai_epi32(high, 4) & splat_word(0x87f00000)) * splat(0x1p112f);
}

inline Floats load(const int8_t *from) {
    const Ints bytes = _mm_loadu_si32(from);
    const Ints doubled = _mm_unpacklo_epi8(bytes, bytes);
    return _mm_cvtepi32_ps(_mm_srai_epi32(_mm_unpacklo_epi16(doubled, doubled), 24));
}

inline Ints load_bytes(const uint8_t *from) {
    const Ints shorts = _mm_unpacklo_epi8(_mm_loadu_si32(from), _mm_setzero_si128());
    return _mm_unpacklo_epi16(shorts, _mm_setzero_si128());
}

inline void store(int8_t *to, Ints x) {
    const Ints shorts = _mm_packs_epi32(x, x);
    _mm_storeu_si32(to, _mm_packs_epi16(shorts, shorts));
}

inline Floats multiply_add(Floats a, Floats b, Floats c) {
    return a * b + c;
}
inline Floats maximum(Floats a, Floats b) {
    return _mm_max_ps(a, b);
}
inline Floats minimum(Floats a, Floats b) {
    return _mm_min_ps(a, b);
}
inline Floats to_floats(Ints x) {
    return _mm_cvtepi32_ps(x);
}
inline Ints round_to_ints(Floats x) {
    return _mm_cvtps_epi32(x);
}
inline Ints shift_left(Ints x, int bits) {
    return _mm_slli_epi32(x, bits);
}
inline Ints shift_right(Ints x, int bits) {
    return _mm_srli_epi32(x, bits);
}

// SSE2 cannot shuffle bytes, so they go through a table in memory, two at a time.
template <Levels Table>
constexpr auto kLevelPairs = [] {
    std::array<uint16_t, 0x1000> pairs{};
    for (size_t i = 0; i < pairs.size(); ++i) {
        pairs[i] = static_cast<uint8_t>(Table[i % 16]) | static_cast<uint8_t>(Table[i >> 8]) << 8;
    }
    return pairs;
}();

template <Levels Table>
BP_INLINE inline Ints look_up(Ints nibbles) {
    Ints levels{};
    unrolled<8>([&](auto pair) BP_INLINE {
        constexpr int kPair = pair;
        levels =
            _mm_insert_epi16(levels, kLevelPairs<Table>[_mm_extract_epi16(nibbles, kPair)], kPair);
    });
    return levels;
}

template <class Combine>
inline float reduce(Floats x, Combine combine) {
    return reduce_four(x, combine);
}

// Sums of products of unsigned quants and signed activations, four to a lane in each step. SSE2
// multiplies only 16-bit numbers, so even and odd bytes are widened and go apart.
template <int Bits>
class Dot {
public:
    static constexpr bool kSignedQuants = false;
    static constexpr int kPrefillTokens = 2;

    static uint32_t centring(const int8_t *half) { return -32 * sum_of_16(half); }
    static Ints mean(Ints a, Ints b) { return _mm_srai_epi32(_mm_add_epi32(a, b), 1); }

    Dot() = default;
    explicit Dot(Ints start) : sum_(start) {}

    void add(Ints quants, Ints activations) {
        const Ints even = _mm_madd_epi16(quants & splat_word(0x00ff00ff),
                                         _mm_srai_epi16(_mm_slli_epi16(activations, 8), 8));
        const Ints odd = _mm_madd_epi16(_mm_srli_epi16(quants, 8), _mm_srai_epi16(activations, 8));
        sum_ = pinned(_mm_add_epi32(sum_, _mm_add_epi32(even, odd)));
    }

    Ints total() const { return sum_; }

private:
    Ints sum_{};
};

} // namespace backplane::cpu::BP_CPU_VARIANT
