// Vectors of 4 lanes, with NEON, and with its dot products where they are being compiled for.
#pragma once

#include <arm_neon.h>

namespace backplane::cpu::BP_CPU_VARIANT {

using Floats = float32x4_t;
using Ints = int32x4_t;
constexpr uint32_t kLanes = 4;
constexpr int kRegisters = 32;

inline Floats splat(float value) {
    return vdupq_n_f32(value);
}
inline Ints splat_word(uint32_t word) {
    return vdupq_n_s32(static_cast<int32_t>(word));
}

inline Floats load(const float *from) {
    return vld1q_f32(from);
}
inline void store(float *to, Floats x) {
    vst1q_f32(to, x);
}

inline uint16x4_t load_4_shorts(const void *from) {
    uint16x4_t shorts;
    std::memcpy(&shorts, from, sizeof shorts);
    return shorts;
}

inline uint8x8_t load_4_bytes(const void *from) {
    uint32_t four = 0;
    std::memcpy(&four, from, sizeof four);
    return vcreate_u8(four);
}

inline Floats load(const Bf16 *from) {
    return vreinterpretq_f32_u32(vshll_n_u16(load_4_shorts(from), 16));
}

inline Floats load(const Half *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(load_4_shorts(from)));
}

inline void store(Half *to, Floats x) {
    const float16x4_t halves = vcvt_f16_f32(x);
    std::memcpy(to, &halves, sizeof halves);
}

inline Floats load_256ths(const E4m3 *from) {
    const int16x4_t shorts = vget_low_s16(vshll_n_s8(vreinterpret_s8_u8(load_4_bytes(from)), 7));
    return vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(shorts, vdup_n_s16(0x4000))));
}

inline Floats load(const int8_t *from) {
    const int16x8_t shorts = vmovl_s8(vreinterpret_s8_u8(load_4_bytes(from)));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(shorts)));
}

inline Ints load_bytes(const uint8_t *from) {
    return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(load_4_bytes(from)))));
}

inline void store(int8_t *to, Ints x) {
    const int16x4_t shorts = vqmovn_s32(x);
    const int8x8_t bytes = vqmovn_s16(vcombine_s16(shorts, shorts));
    std::memcpy(to, &bytes, kLanes);
}

inline Floats multiply_add(Floats a, Floats b, Floats c) {
    return vfmaq_f32(c, a, b);
}
inline Floats maximum(Floats a, Floats b) {
    return vmaxq_f32(a, b);
}
inline Floats minimum(Floats a, Floats b) {
    return vminq_f32(a, b);
}
inline Floats to_floats(Ints x) {
    return vcvtq_f32_s32(x);
}
inline Ints round_to_ints(Floats x) {
    return vcvtnq_s32_f32(x);
}
inline Ints shift_left(Ints x, int bits) {
    return vreinterpretq_s32_u32(vreinterpretq_u32_s32(x) << bits);
}
inline Ints shift_right(Ints x, int bits) {
    return vreinterpretq_s32_u32(vreinterpretq_u32_s32(x) >> bits);
}

template <Levels Table>
inline Ints look_up(Ints nibbles) {
    return vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(Table.data()), vreinterpretq_u8_s32(nibbles)));
}

template <class Combine>
inline float reduce(Floats x, Combine combine) {
    const float32x2_t two = combine(vget_low_f32(x), vget_high_f32(x));
    return combine(two, vrev64_f32(two))[0];
}

inline int sum_of_16(const int8_t *bytes) {
    return vaddlvq_s8(vld1q_s8(bytes));
}

// Sums of products of quants and signed activations, four to a lane in each step. Both count as
// signed bytes, which makes no difference to quants of fewer than 8 bits.
template <int Bits>
class Dot {
public:
    static constexpr bool kSignedQuants = Bits == 8;
    static constexpr int kPrefillTokens = 8;

    static uint32_t centring(const int8_t *half) { return -32 * sum_of_16(half); }
    static Ints mean(Ints a, Ints b) { return vhaddq_s32(a, b); }

    Dot() = default;
    explicit Dot(Ints start) : sum_(start) {}

    void add(Ints quants, Ints activations) {
        const int8x16_t a = vreinterpretq_s8_s32(quants);
        const int8x16_t b = vreinterpretq_s8_s32(activations);
#ifdef __ARM_FEATURE_DOTPROD
        sum_ = pinned(vdotq_s32(sum_, a, b));
#else
        // Two products fit in 16 bits, since activations stop at -127.
        const int16x8_t pairs =
            vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
        sum_ = pinned(vpadalq_s16(sum_, pairs));
#endif
    }

    Ints total() const { return sum_; }

private:
    Ints sum_{};
};

} // namespace backplane::cpu::BP_CPU_VARIANT
