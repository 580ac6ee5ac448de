// The dot products of VNNI, at either width.
#pragma once

#if BP_CPU_LANES == 16
#include "simd_avx512.hpp"
#else
#include "simd_avx2.hpp"
#endif

namespace backplane::cpu::BP_CPU_VARIANT {

// Sums of products of unsigned quants and signed activations, four to a lane in each step.
template <int Bits>
class Dot {
public:
    static constexpr bool kSignedQuants = false;

    // Each takes two registers. Of 16, that leaves four for the quants and activations.
    static constexpr int kPrefillTokens = kRegisters == 32 ? 8 : 6;

    static uint32_t centring(const int8_t *half) { return -32 * sum_of_16(half); }

    static Ints mean(Ints a, Ints b) {
        using Words [[gnu::vector_size(sizeof(Ints))]] = int32_t;
        return reinterpret_cast<Ints>((reinterpret_cast<Words>(a) + reinterpret_cast<Words>(b)) >>
                                      1);
    }

    Dot() = default;
    explicit Dot(Ints start) : sum_(start) {}

    // With the intrinsic, GCC 12 copies the sum to another register and back around every use.
    void add(Ints quants, Ints activations) {
        Ints sum = sum_;
#if defined(__AVXVNNI__) && BP_CPU_LANES == 8
        asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(quants), "x"(activations));
#else
        asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(quants), "v"(activations));
#endif
        sum_ = sum;
    }

    Ints total() const { return sum_; }

private:
    Ints sum_{};
};

} // namespace backplane::cpu::BP_CPU_VARIANT
