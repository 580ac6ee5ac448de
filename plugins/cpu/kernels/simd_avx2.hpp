// Vectors of 8 lanes, with AVX2, FMA and F16C.
#pragma once

#include "simd_x86.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

using Floats = __m256;
using Ints = __m256i;
constexpr uint32_t kLanes = 8;
constexpr int kRegisters = 16;

inline Floats splat(float value) {
    return _mm256_set1_ps(value);
}
inline Ints splat_word(uint32_t word) {
    return _mm256_set1_epi32(static_cast<int>(word));
}

inline Floats load(const float *from) {
    return _mm256_loadu_ps(from);
}
inline Floats load(const Half *from) {
    return _mm256_cvtph_ps(load_16_bytes(from));
}

inline Floats load(const Bf16 *from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16_bytes(from)), 16));
}

inline Floats load_256ths(const E4m3 *from) {
    const __m128i shorts = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7);
    return _mm256_cvtph_ps(shorts & _mm_set1_epi16(~0x4000));
}

inline Floats load(const int8_t *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}

inline Ints load_bytes(const uint8_t *from) {
    return _mm256_cvtepu8_epi32(_mm_loadu_si64(from));
}

inline void store(float *to, Floats x) {
    _mm256_storeu_ps(to, x);
}

inline void store(Half *to, Floats x) {
    _mm_storeu_si128(reinterpret_cast<__m128i *>(to),
                     _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

inline void store(int8_t *to, Ints x) {
    const __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}

inline Floats multiply_add(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
}
inline Floats maximum(Floats a, Floats b) {
    return _mm256_max_ps(a, b);
}
inline Floats minimum(Floats a, Floats b) {
    return _mm256_min_ps(a, b);
}
inline Floats to_floats(Ints x) {
    return _mm256_cvtepi32_ps(x);
}
inline Ints round_to_ints(Floats x) {
    return _mm256_cvtps_epi32(x);
}
inline Ints shift_left(Ints x, int bits) {
    return _mm256_slli_epi32(x, bits);
}
inline Ints shift_right(Ints x, int bits) {
    return _mm256_srli_epi32(x, bits);
}

template <Levels Table>
inline Ints look_up(Ints nibbles) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(&Table)), nibbles);
}

template <class Combine>
inline float reduce(Floats x, Combine combine) {
    return reduce_four(combine(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1)), combine);
}

} // namespace backplane::cpu::BP_CPU_VARIANT
