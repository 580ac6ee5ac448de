// What the vectors of every width share on x86.
#pragma once

#include <cstdint>

// GCC 12's own AVX-512 headers raise these.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace backplane::cpu::BP_CPU_VARIANT {

inline __m128i load_16_bytes(const void *from) {
    return _mm_loadu_si128(static_cast<const __m128i *>(from));
}

inline int sum_of_16(const int8_t *bytes) {
    const __m128i biased = load_16_bytes(bytes) ^ _mm_set1_epi8(-128);
    const __m128i halves = _mm_sad_epu8(biased, _mm_setzero_si128());
    return _mm_cvtsi128_si32(halves) + _mm_extract_epi16(halves, 4) - 16 * 128;
}

template <class Combine>
inline float reduce_four(__m128 x, Combine combine) {
    const __m128 two = combine(x, _mm_movehl_ps(x, x));
    return combine(two, _mm_shuffle_ps(two, two, 1))[0];
}

} // namespace backplane::cpu::BP_CPU_VARIANT
