// As much of CUDA C++ as the kernels use, and all of their instructions.cuh, for a C++ compiler.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include <immintrin.h>

#include "threads.hpp"

#define __CUDA_ARCH__ 800
#define __shared__ static
#define BP_DEVICE inline
#define BP_DEVICE_CALL
#define BP_DEVICE_DATA
#define BP_UNROLL

#define BP_KERNEL(name, Arguments, threads, blocks)                                                \
    static void name(const Arguments &args);                                                       \
    static const bool name##_is_added = emulator::add_kernel(#name, [](const void *given) {        \
        return std::function<void()>(                                                              \
            [args = *static_cast<const Arguments *>(given)] { name(args); });                      \
    });                                                                                            \
    static void name(const Arguments &args)

// ---- Types

struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

enum class half : uint16_t {};
struct alignas(4) half2 {
    half x, y;
};

// ---- Numbers

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
    return b < a ? b : a;
}
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
    return a < b ? b : a;
}

#define __expf expf // the C library declares the name for itself
inline float two_to(float x) {
    return std::exp2(x);
}
inline float root(float x) {
    return std::sqrt(x);
}
inline float rsqrtf(float x) {
    return 1 / std::sqrt(x);
}
inline float __fdividef(float a, float b) {
    return a / b;
}
inline int __float2int_rn(float x) {
    return static_cast<int>(std::lrint(x));
}
inline uint32_t __float2uint_rn(float x) {
    return static_cast<uint32_t>(std::llrint(x));
}
inline uint32_t __float_as_uint(float x) {
    return std::bit_cast<uint32_t>(x);
}
inline float __uint_as_float(uint32_t bits) {
    return std::bit_cast<float>(bits);
}

inline uint16_t __half_as_ushort(half x) {
    return static_cast<uint16_t>(x);
}
inline float __half2float(half x) {
    return _cvtsh_ss(__half_as_ushort(x));
}
inline half __float2half_rn(float x) {
    return static_cast<half>(_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT));
}
inline half __float2half_rd(float x) {
    return static_cast<half>(_cvtss_sh(x, _MM_FROUND_TO_NEG_INF));
}
inline half2 __floats2half2_rn(float x, float y) {
    return {__float2half_rn(x), __float2half_rn(y)};
}
inline half2 __float2half2_rn(float x) {
    return __floats2half2_rn(x, x);
}
inline half2 __float22half2_rn(float2 pair) {
    return __floats2half2_rn(pair.x, pair.y);
}
inline float __low2float(half2 pair) {
    return __half2float(pair.x);
}
inline float __high2float(half2 pair) {
    return __half2float(pair.y);
}
inline float2 __half22float2(half2 pair) {
    return {__low2float(pair), __high2float(pair)};
}

inline half2 __hfma2(half2 a, half2 b, half2 c) {
    return __floats2half2_rn(std::fma(__low2float(a), __low2float(b), __low2float(c)),
                             std::fma(__high2float(a), __high2float(b), __high2float(c)));
}
inline half2 __hmul2(half2 a, half2 b) {
    return __hfma2(a, b, {});
}
inline half2 __hsub2(half2 a, half2 b) {
    return __hfma2(b, __float2half2_rn(-1), a);
}

// ---- Bits

inline int __ffs(uint32_t word) {
    return __builtin_ffs(static_cast<int>(word));
}
inline int __clzll(unsigned long long word) {
    return std::countl_zero(word);
}

inline uint32_t insert(uint32_t bits, uint32_t mask, uint32_t others) {
    return (bits & mask) | others;
}

// A selector's top bit asks for copies of the byte's sign.
inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t result = 0;
    for (int i = 0; i < 4; ++i, selectors >>= 4) {
        const uint32_t byte = (selectors & 4 ? high : low) >> (selectors & 3) * 8 & 0xff;
        result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
    return result;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
    return permute(low, high, selectors & 0x7777);
}

// ---- Memory

template <class Element>
Element __ldg(const Element *from) {
    return *from;
}
#define __ldcg __ldg
inline uint32_t load_once(const void *from) {
    return *static_cast<const uint32_t *>(from);
}
inline uint4 load_four_once(const void *from) {
    return *static_cast<const uint4 *>(from);
}
inline void prefetch_line(const void * /*address*/) {}
inline void prefetch_near(const void * /*address*/) {}
inline const std::byte *settled(const std::byte *address) {
    return address;
}
inline uint32_t shared_address(const void *pointer) {
    return static_cast<const std::byte *>(pointer) - shared_memory;
}
template <class Element>
void start_copy(Element *to, const Element *from) {
    *to = *from;
}
inline void await_copies() {}
inline void __threadfence() {}
inline void __trap() {
    std::abort();
}

inline uint32_t atomicAdd(uint32_t *word, uint32_t more) {
    return std::exchange(*word, *word + more);
}
inline uint32_t atomicOr(uint32_t *word, uint32_t bits) {
    return std::exchange(*word, *word | bits);
}
inline uint32_t atomicMax(uint32_t *word, uint32_t other) {
    return std::exchange(*word, max(*word, other));
}
template <class Word>
Word atomicExch(Word *word, Word other) {
    return std::exchange(*word, other);
}
inline uint32_t atomicInc(uint32_t *word, uint32_t most) {
    return std::exchange(*word, *word >= most ? 0 : *word + 1);
}

// ---- Threads together

template <class Value>
Value __shfl_sync(uint32_t /*mask*/, Value x, uint32_t lane) {
    std::memcpy(&x, emulator::exchange(&x, sizeof x).words[lane % emulator::kLanes], sizeof x);
    return x;
}
template <class Value>
Value __shfl_xor_sync(uint32_t mask, Value x, uint32_t distance) {
    return __shfl_sync(mask, x, threadIdx.x ^ distance);
}
template <class Value>
Value __shfl_up_sync(uint32_t mask, Value x, uint32_t distance) {
    const uint32_t lane = threadIdx.x % emulator::kLanes;
    return __shfl_sync(mask, x, lane >= distance ? lane - distance : lane);
}
inline uint32_t warp_highest_word(uint32_t word) {
    for (const auto &words : emulator::exchange(&word, sizeof word).words) {
        word = max(word, words[0]);
    }
    return word;
}
inline uint32_t __ballot_sync(uint32_t /*mask*/, bool yes) {
    const uint32_t own = yes;
    uint32_t votes = 0;
    uint32_t lane = 0;
    for (const auto &words : emulator::exchange(&own, sizeof own).words) {
        votes |= words[0] << lane++;
    }
    return votes;
}
inline void __syncwarp() {
    __shfl_sync(0, 0, 0);
}
inline bool __syncthreads_or(bool yes) {
    return emulator::vote(yes);
}
inline void __syncthreads() {
    emulator::vote(false);
}

void multiply_add(float (&sums)[4], uint4 left, uint32_t first, uint32_t second);
void multiply_add(int32_t (&sums)[4], uint4 left, uint32_t first, uint32_t second);
void multiply_add_fp8(float (&sums)[4], uint4 left, uint32_t first, uint32_t second);
uint32_t to_fp8(uint32_t low, uint32_t high);
uint4 load_matrices(uint32_t row_address);
uint32_t transpose_matrix(uint32_t word);
