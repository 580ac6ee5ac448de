// Dot products of bytes with AVX2 alone.
#pragma once

#include "simd_avx2.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

// Sums of products of quants and signed activations, four to a lane in each step.
//
// vpmaddubsw gives two 16-bit sums a lane, and up to 6 bits they stay that narrow until the end.
// At 4 bits, 16 products fit. At 5 bits 16 products, and at 6 bits 8, fit once the quants are
// centred: the sums start from the centring term, and may wrap around on the way.
//
// At 7 bits each step is widened. At 8 bits even two unsigned products saturate, so the quant's
// sign moves to the activation.
template <int Bits>
class Dot {
public:
    static constexpr bool kSignedQuants = Bits == 8;
    static constexpr int kPrefillTokens = 4;

    static uint32_t centring(const int8_t *half) {
        __m128i sums = _mm_maddubs_epi16(_mm_set1_epi8(32), load_16_bytes(half));
        sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
        sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 4));
        return _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), sums));
    }

    static Ints mean(Ints a, Ints b) {
        return _mm256_add_epi16(_mm256_srai_epi16(a, 1), _mm256_srai_epi16(b, 1));
    }

    Dot() = default;
    explicit Dot(Ints start) : sum_(start) {}

    void add(Ints quants, Ints activations) {
        if constexpr (kSignedQuants) {
            const Ints pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(quants),
                                                    _mm256_sign_epi8(activations, quants));
            sum_ = pinned(_mm256_add_epi32(sum_, widen(pairs)));
        } else if constexpr (Bits == 7) {
            sum_ = pinned(_mm256_add_epi32(sum_, widen(_mm256_maddubs_epi16(quants, activations))));
        } else {
            sum_ = pinned(_mm256_add_epi16(sum_, _mm256_maddubs_epi16(quants, activations)));
        }
    }

    Ints total() const { return Bits >= 7 ? sum_ : widen(sum_); }

private:
    static Ints widen(Ints pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

    Ints sum_{};
};

} // namespace backplane::cpu::BP_CPU_VARIANT
