// Vectors of 16 lanes, with AVX-512.
#pragma once

#include "simd_x86.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

using Floats = __m512;
using Ints = __m512i;
constexpr uint32_t kLanes = 16;
constexpr int kRegisters = 32;

inline Floats splat(float value) {
    return _mm512_set1_ps(value);
}
inline Ints splat_word(uint32_t word) {
    return _mm512_set1_epi32(static_cast<int>(word));
}

inline __m256i load_32_bytes(const void *from) {
    return _mm256_loadu_si256(static_cast<const __m256i *>(from));
}

inline Floats load(const float *from) {
    return _mm512_loadu_ps(from);
}
inline Floats load(const Half *from) {
    return _mm512_cvtph_ps(load_32_bytes(from));
}

inline Floats load(const Bf16 *from) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_32_bytes(from)), 16));
}

inline Floats load_256ths(const E4m3 *from) {
    const __m256i shorts = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16_bytes(from)), 7);
    return _mm512_cvtph_ps(shorts & _mm256_set1_epi16(~0x4000));
}

inline Floats load(const int8_t *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_16_bytes(from)));
}

inline Ints load_bytes(const uint8_t *from) {
    return _mm512_cvtepu8_epi32(load_16_bytes(from));
}

inline void store(float *to, Floats x) {
    _mm512_storeu_ps(to, x);
}

inline void store(Half *to, Floats x) {
    _mm256_storeu_si256(reinterpret_cast<__m256i *>(to),
                        _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

inline void store(int8_t *to, Ints x) {
    _mm_storeu_si128(reinterpret_cast<__m128i *>(to), _mm512_cvtsepi32_epi8(x));
}

inline Floats multiply_add(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
}
inline Floats maximum(Floats a, Floats b) {
    return _mm512_max_ps(a, b);
}
inline Floats minimum(Floats a, Floats b) {
    return _mm512_min_ps(a, b);
}
inline Floats to_floats(Ints x) {
    return _mm512_cvtepi32_ps(x);
}
inline Ints round_to_ints(Floats x) {
    return _mm512_cvtps_epi32(x);
}
inline Ints shift_left(Ints x, int bits) {
    return _mm512_slli_epi32(x, bits);
}
inline Ints shift_right(Ints x, int bits) {
    return _mm512_srli_epi32(x, bits);
}

template <Levels Table>
inline Ints look_up(Ints nibbles) {
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_16_bytes(&Table)), nibbles);
}

template <class Combine>
inline float reduce(Floats x, Combine combine) {
    const __m256 eight = combine(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1));
    return reduce_four(combine(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1)),
                       combine);
}

} // namespace backplane::cpu::BP_CPU_VARIANT
