// Vectors of 4 lanes for any little-endian processor. The compiler's vector extension uses the
// processor's vector instructions where it has some, and scalar ones otherwise.
#pragma once

#include <numeric>

namespace backplane::cpu::BP_CPU_VARIANT {

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using UnsignedInts = uint32_t __attribute__((vector_size(16)));
constexpr uint32_t kLanes = 4;
constexpr int kRegisters = 16;

// Returns the vector whose lanes are value(0) to value(3).
template <class Vector, class Value>
BP_INLINE inline Vector by_lane(Value value) {
    return Vector{value(0), value(1), value(2), value(3)};
}

// Weights may lie at any address, so their elements are copied and not read in place.
template <class Element>
BP_INLINE inline std::array<Element, kLanes> load_elements(const void *from) {
    std::array<Element, kLanes> elements;
    std::memcpy(elements.data(), from, sizeof elements);
    return elements;
}

inline Floats splat(float value) {
    return Floats{value, value, value, value};
}
inline Ints splat_word(uint32_t word) {
    return Ints{} + static_cast<int32_t>(word);
}

inline Floats multiply_add(Floats a, Floats b, Floats c) {
    return a * b + c;
}
inline Floats maximum(Floats a, Floats b) {
    return a > b ? a : b;
}
inline Floats minimum(Floats a, Floats b) {
    return a < b ? a : b;
}
inline Floats to_floats(Ints x) {
    return __builtin_convertvector(x, Floats);
}
inline Ints round_to_ints(Floats x) {
    return by_lane<Ints>([x](int lane) { return static_cast<int32_t>(__builtin_lrintf(x[lane])); });
}
inline Ints shift_left(Ints x, int bits) {
    return reinterpret_cast<Ints>(reinterpret_cast<UnsignedInts>(x) << bits);
}
inline Ints shift_right(Ints x, int bits) {
    return reinterpret_cast<Ints>(reinterpret_cast<UnsignedInts>(x) >> bits);
}

inline Floats load(const float *from) {
    Floats x;
    std::memcpy(&x, from, sizeof x);
    return x;
}
inline void store(float *to, Floats x) {
    std::memcpy(to, &x, sizeof x);
}

inline Floats load(const Bf16 *from) {
    const auto halves = load_elements<uint16_t>(from);
    return reinterpret_cast<Floats>(
        by_lane<UnsignedInts>([&](int lane) { return uint32_t{halves[lane]} << 16; }));
}

inline Floats load(const Half *from) {
    const auto halves = load_elements<uint16_t>(from);
    return by_lane<Floats>([&](int lane) { return bp_f16_to_f32(halves[lane]); });
}

inline void store(Half *to, Floats x) {
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
        to[lane] = Half{bp_f32_to_f16(x[lane])};
    }
}

inline Floats load(const int8_t *from) {
    return to_floats(by_lane<Ints>([from](int lane) { return int32_t{from[lane]}; }));
}

inline Ints load_bytes(const uint8_t *from) {
    return by_lane<Ints>([from](int lane) { return int32_t{from[lane]}; });
}

inline Floats load_256ths(const E4m3 *from) {
    const Ints high = shift_left(load_bytes(reinterpret_cast<const uint8_t *>(from)), 24);
    return reinterpret_cast<Floats>((high >> 4) & splat_word(0x87f00000)) * splat(0x1p112f);
}

inline void store(int8_t *to, Ints x) {
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
        to[lane] = static_cast<int8_t>(std::clamp(int32_t{x[lane]}, INT8_MIN, INT8_MAX));
    }
}

template <Levels Table>
inline Ints look_up(Ints nibbles) {
    using Bytes = int8_t __attribute__((vector_size(16)));
    Bytes bytes = reinterpret_cast<Bytes>(nibbles);
    for (size_t i = 0; i < sizeof bytes; ++i) {
        bytes[i] = Table[bytes[i]];
    }
    return reinterpret_cast<Ints>(bytes);
}

template <class Combine>
inline float reduce(Floats x, Combine combine) {
    return combine(combine(x[0], x[2]), combine(x[1], x[3]));
}

inline int sum_of_16(const int8_t *bytes) {
    return std::accumulate(bytes, bytes + 16, 0);
}

// Sums of products of unsigned quants and signed activations, four to a lane in each step. Even
// and odd bytes are widened apart, and each product fits in 16 bits.
template <int Bits>
class Dot {
public:
    static constexpr bool kSignedQuants = false;
    static constexpr int kPrefillTokens = 2;

    static uint32_t centring(const int8_t *half) { return -32 * sum_of_16(half); }
    static Ints mean(Ints a, Ints b) { return (a + b) >> 1; }

    Dot() = default;
    explicit Dot(Ints start) : sum_(start) {}

    void add(Ints quants, Ints activations) {
        const auto factors = reinterpret_cast<Shorts>(quants);
        const auto even = reinterpret_cast<Shorts>(shift_left(activations, 8)) >> 8;
        const auto odd = reinterpret_cast<Shorts>(activations) >> 8;
        sum_ += sum_of_pairs((factors & 0xff) * even) + sum_of_pairs((factors >> 8 & 0xff) * odd);
    }

    Ints total() const { return sum_; }

private:
    using Shorts = int16_t __attribute__((vector_size(16)));

    static Ints sum_of_pairs(Shorts shorts) {
        const auto pairs = reinterpret_cast<Ints>(shorts);
        return (shift_left(pairs, 16) >> 16) + (pairs >> 16);
    }

    Ints sum_{};
};

} // namespace backplane::cpu::BP_CPU_VARIANT
