// How kernels are declared, and the instructions beyond CUDA C++ that every card has. Those of
// Hopper alone stand where they are used.
#pragma once

#include <cstddef>
#include <cstdint>

#include <cuda_fp16.h>

#define BP_DEVICE __device__ __forceinline__
#define BP_DEVICE_CALL __device__ __noinline__
#define BP_DEVICE_DATA __device__
#define BP_UNROLL _Pragma("unroll")

// Toolkits before 12.4 lack the FP8 matmul that all such cards share.
#define BP_HAS_FP8                                                                                 \
    (__CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204)

// The host finds kernels by their plain names, and each takes one struct, `args`. So many blocks of
// so many threads must fit a multiprocessor.
#define BP_KERNEL(name, Arguments, threads, blocks)                                                \
    extern "C" __global__ __launch_bounds__(threads, blocks) void name(                            \
        const __grid_constant__ Arguments args)

namespace backplane::cuda {

// All of a block's dynamic shared memory.
extern __shared__ __align__(128) std::byte shared_memory[];

// ---- Memory

// Both read what no kernel writes and a step reads once. They leave the L1 cache to what is read
// again, and their lines are the first to leave the L2 cache.
#if __CUDA_ARCH__ >= 800
BP_DEVICE uint64_t evict_first() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}
#define BP_LOAD_ONCE(type, to, from, policy)                                                       \
    "ld.global.nc.L1::no_allocate.L2::cache_hint." type " " to ", [" from "], " policy ";"
#else
BP_DEVICE uint64_t evict_first() {
    return 0;
}
#define BP_LOAD_ONCE(type, to, from, policy)                                                       \
    "ld.global.nc.L1::no_allocate." type " " to ", [" from "]; // " policy
#endif

BP_DEVICE uint32_t load_once(const void *from) {
    uint32_t word;
    asm(BP_LOAD_ONCE("u32", "%0", "%1", "%2") : "=r"(word) : "l"(from), "l"(evict_first()));
    return word;
}

BP_DEVICE uint4 load_four_once(const void *from) {
    uint4 words;
    asm(BP_LOAD_ONCE("v4.u32", "{%0, %1, %2, %3}", "%4", "%5")
        : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
        : "l"(from), "l"(evict_first()));
    return words;
}

// The same address, which the compiler will no longer take apart. Constants added to it then become
// part of a load, where it would add them to one of the terms and compute each sum anew.
BP_DEVICE const std::byte *settled(const std::byte *address) {
    asm("" : "+l"(address));
    return address;
}

BP_DEVICE void prefetch_line(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

BP_DEVICE void prefetch_near(const void *address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

BP_DEVICE uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// From global to shared memory. It has arrived once this thread has awaited its copies.
BP_DEVICE void start_copy(uint4 *to, const uint4 *from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
                 : "memory");
#else
    *to = *from;
#endif
}

BP_DEVICE void start_copy(float *to, const float *from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
                 : "memory");
#else
    *to = *from;
#endif
}

BP_DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// ---- Arithmetic

BP_DEVICE float two_to(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

BP_DEVICE float root(float x) {
    float result;
    asm("sqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// Returns the largest of the warp's words in every lane.
BP_DEVICE uint32_t warp_highest_word(uint32_t word) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(0xffffffff, word);
#else
    for (uint32_t distance = 16; distance > 0; distance /= 2) {
        word = max(word, __shfl_xor_sync(0xffffffff, word, distance));
    }
    return word;
#endif
}

// (bits & mask) | others, as the one instruction that the compiler does not find.
BP_DEVICE uint32_t insert(uint32_t bits, uint32_t mask, uint32_t others) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
    return result;
}

// Unlike __byte_perm it does not first clear the selectors' top bits.
BP_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
    return result;
}

// ---- Tensor cores. Lane 4q + t has elements 2t and 2t + 1 of row q of an 8x8 matrix of f16.

// sums += left * right, where lane 4q + t has rows 2t and 2t + 1 of column q of `right` in `first`,
// and the rows 8 further in `second`.
BP_DEVICE void multiply_add(float (&sums)[4], uint4 left, uint32_t first, uint32_t second) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(first), "r"(second));
#else
    const auto half_depth = [&](uint32_t upper, uint32_t lower, uint32_t right) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(upper), "r"(lower), "r"(right));
    };
    half_depth(left.x, left.y, first);
    half_depth(left.z, left.w, second);
#endif
}

// The same for bytes, unsigned on the left and signed on the right, so that a word has four columns
// of `left` or four rows of `right`.
BP_DEVICE void multiply_add(int32_t (&sums)[4], uint4 left, uint32_t first, uint32_t second) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(first), "r"(second));
#else
    const auto quarter = [&](int row, uint32_t word, uint32_t right) {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(sums[2 * row]), "+r"(sums[2 * row + 1])
            : "r"(word), "r"(right));
    };
    quarter(0, left.x, first);
    quarter(1, left.y, first);
    quarter(0, left.z, second);
    quarter(1, left.w, second);
#endif
}

// The same for FP8 on both sides. The plugin uses this and the next from compute capability 8.9 on.
BP_DEVICE void multiply_add_fp8(float (&sums)[4], uint4 left, uint32_t first, uint32_t second) {
#if BP_HAS_FP8
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(first), "r"(second));
#else
    __trap();
#endif
}

// Rounds two pairs of f16 to four bytes of FP8.
BP_DEVICE uint32_t to_fp8(uint32_t low, uint32_t high) {
    uint32_t word = 0;
#if BP_HAS_FP8
    asm("{\n.reg .b16 low, high;\n"
        "cvt.rn.satfinite.e4m3x2.f16x2 low, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f16x2 high, %2;\n"
        "mov.b32 %0, {low, high};\n}"
        : "=r"(word)
        : "r"(low), "r"(high));
#else
    __trap();
#endif
    return word;
}

// Four matrices from shared memory. Each 8 lanes give the addresses of the rows of one.
BP_DEVICE uint4 load_matrices(uint32_t row_address) {
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(row_address));
    return words;
}

BP_DEVICE uint32_t transpose_matrix(uint32_t word) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    return word;
}

} // namespace backplane::cuda
