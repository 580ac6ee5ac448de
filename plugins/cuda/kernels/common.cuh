// Small things that all kernels use.
#pragma once

#include "../kernel_arguments.hpp"

#ifdef __CUDACC__ // the tests' emulator brings its own
#include "instructions.cuh"
#endif

// For a long lambda. As a call, it would keep all that it captures in memory.
#define BP_INLINE __attribute__((always_inline))

namespace backplane::cuda {

constexpr uint32_t kAllLanes = 0xffffffff;

// Hopper's tensor cores work for four warps at a time.
[[maybe_unused]] constexpr uint32_t kGroupThreads = 4 * kWarpSize;

BP_DEVICE uint32_t lane_index() {
    return threadIdx.x % kWarpSize;
}

// Through a shuffle, which tells the compiler that it is the same for the whole warp.
BP_DEVICE uint32_t warp_index() {
    return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
}

// Tensor cores see a warp as 8 quads of 4 lanes.
BP_DEVICE uint32_t quad_index() {
    return lane_index() / 4;
}
BP_DEVICE uint32_t quad_lane() {
    return threadIdx.x % 4;
}

BP_DEVICE uint32_t divide_up(uint32_t value, uint32_t unit) {
    return (value + unit - 1) / unit;
}

// From compute capability 9.0 on, a kernel starts while the one before it still runs. It lets its
// own successor start at once, and until it has waited it may touch only weights and the step.
BP_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

BP_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

BP_DEVICE void begin_kernel() {
    release_next_kernel();
    await_previous_kernel();
}

// The whole warp asks for a range, aligned to 16 bytes, to be brought into the L2 cache.
BP_DEVICE void prefetch_range(const void *begin, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    if (lane_index() == 0) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(begin), "r"(bytes));
    }
#else
    for (uint32_t offset = 128 * lane_index(); offset < bytes; offset += 128 * kWarpSize) {
        prefetch_line(static_cast<const char *>(begin) + offset);
    }
#endif
}

// The same, a line for each lane. On Hopper this does not hold up the copy engine.
BP_DEVICE void prefetch_lines(const void *begin, uint32_t bytes) {
    for (uint32_t offset = 128 * lane_index(); offset < bytes; offset += 128 * kWarpSize) {
        prefetch_line(static_cast<const char *>(begin) + offset);
    }
}

BP_DEVICE half2 as_half2(uint32_t word) {
    return *reinterpret_cast<half2 *>(&word);
}
BP_DEVICE uint32_t as_word(half2 pair) {
    return *reinterpret_cast<uint32_t *>(&pair);
}
BP_DEVICE uint32_t to_halves(float low, float high) {
    return as_word(__floats2half2_rn(low, high));
}

// The first or the second two bytes of a word. With 0x64 above it, a byte is the f16 of 1024 more.
BP_DEVICE uint32_t biased_bytes(uint32_t word, int index) {
    return __byte_perm(word, 0x64, index == 0 ? 0x4140 : 0x4342);
}

// Those bytes themselves, each less `zero`.
BP_DEVICE half2 byte_pair(uint32_t word, int index, int zero) {
    return __hsub2(as_half2(biased_bytes(word, index)), __float2half2_rn(1024 + zero));
}

BP_DEVICE uint16_t to_half(float x) {
    return __half_as_ushort(__float2half_rn(x));
}

// Returns the power of two that divides any number up to `bound` to under 2^15. Numbers down to
// 2^-29 of the bound then keep all the bits of f16.
BP_DEVICE float scale_for(float bound) {
    constexpr uint32_t kExponent = 0x7f800000;
    return __uint_as_float((__float_as_uint(fmaxf(bound, 0x1p-56f)) & kExponent) - (14 << 23));
}
constexpr float kScaledBound = 0x1p15f;

BP_DEVICE float inverse_of_power(float power_of_two) {
    return __uint_as_float((254 << 23) - __float_as_uint(power_of_two));
}

struct Sum {
    BP_DEVICE float operator()(float a, float b) const { return a + b; }
    BP_DEVICE float2 operator()(float2 a, float2 b) const { return {a.x + b.x, a.y + b.y}; }
};

struct Highest {
    template <class Number>
    BP_DEVICE Number operator()(Number a, Number b) const {
        return max(a, b);
    }
};

template <class Number>
BP_DEVICE Number exchange_lanes(Number x, uint32_t distance) {
    return __shfl_xor_sync(kAllLanes, x, distance);
}
BP_DEVICE float2 exchange_lanes(float2 x, uint32_t distance) {
    return {exchange_lanes(x.x, distance), exchange_lanes(x.y, distance)};
}

// Over each run of `Lanes` lanes, which all get the result.
template <uint32_t Lanes = kWarpSize, class Number, class Combine>
BP_DEVICE Number reduce_lanes(Number x, Combine combine) {
    BP_UNROLL
    for (uint32_t distance = Lanes / 2; distance > 0; distance /= 2) {
        x = combine(x, exchange_lanes(x, distance));
    }
    return x;
}

// The numbers must not be negative. They then order as their bits do, with NaN above all.
BP_DEVICE float warp_highest(float x) {
    return __uint_as_float(warp_highest_word(__float_as_uint(x)));
}

// The sum over this lane and those before it.
template <class Number>
BP_DEVICE Number running_sum(Number x) {
    BP_UNROLL
    for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
        const Number earlier = __shfl_up_sync(kAllLanes, x, distance);
        x += lane_index() >= distance ? earlier : 0;
    }
    return x;
}

template <class Number, class Combine>
BP_DEVICE Number reduce_warp(Number x, Combine combine) {
    return reduce_lanes(x, combine);
}

// Two reductions of words are much quicker than five exchanges.
BP_DEVICE unsigned long long reduce_warp(unsigned long long x, Highest /*combine*/) {
    const uint32_t high = warp_highest_word(static_cast<uint32_t>(x >> 32));
    const uint32_t low = warp_highest_word(x >> 32 == high ? static_cast<uint32_t>(x) : 0);
    return static_cast<unsigned long long>(high) << 32 | low;
}

// Zero must be neutral for `combine`.
template <class Number, class Combine>
BP_DEVICE Number reduce_block(Number x, Combine combine) {
    __shared__ Number by_warp[kWarpSize];
    x = reduce_warp(x, combine);
    if (blockDim.x == kWarpSize) {
        return x;
    }
    __syncthreads();
    if (lane_index() == 0) {
        by_warp[threadIdx.x / kWarpSize] = x;
    }
    __syncthreads();
    return reduce_warp(lane_index() < blockDim.x / kWarpSize ? by_warp[lane_index()] : Number{},
                       combine);
}

// True in the last of `count` blocks to call it, which may then read what all of them wrote, past
// its L1 cache. The counter goes back to zero for the next kernel.
BP_DEVICE bool is_last_to_arrive(uint32_t *counter, uint32_t count) {
    __threadfence();
    __syncthreads();
    const bool last =
        __syncthreads_or(threadIdx.x == 0 && atomicInc(counter, count - 1) == count - 1);
    __threadfence();
    return last;
}

BP_DEVICE float sigmoid(float x) {
    return __fdividef(1.0f, 1.0f + __expf(-x));
}

BP_DEVICE float softplus(float x) {
    return fmaxf(x, 0) + log1pf(__expf(-fabsf(x)));
}

// By formula 7.1.26 of Abramowitz and Stegun for erfc, which is within 1.5e-7.
BP_DEVICE float gelu(float x) {
    const float t = __fdividef(1, 1 + 0.231641888f * fabsf(x));
    const float tail =
        t *
        (0.127414796f +
         t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f)))) *
        two_to(-0.721347520f * x * x);
    return x * (x > 0 ? 1 - tail : tail);
}

// The function is chosen once for all, which lets the elements' instructions overlap.
template <int Count>
BP_DEVICE void activate(uint32_t function, float (&all)[Count]) {
    const auto apply = [&](auto formula) {
        BP_UNROLL
        for (float &x : all) {
            x = formula(x);
        }
    };
    switch (function) {
    case BP_ACTIVATION_SILU:
        return apply([](float x) { return x * sigmoid(x); });
    case BP_ACTIVATION_GELU_TANH: // (1 + tanh u) / 2 = sigmoid(2u)
        return apply(
            [](float x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); });
    case BP_ACTIVATION_SIGMOID:
        return apply([](float x) { return sigmoid(x); });
    case BP_ACTIVATION_GELU:
        return apply([](float x) { return gelu(x); });
    case BP_ACTIVATION_SQUARED_RELU:
        return apply([](float x) { return x < 0 ? 0 : x * x; });
    case BP_ACTIVATION_SIGMOID_ROOT:
        return apply([](float x) { return sigmoid(copysignf(root(fabsf(x)), x)); });
    default:
        return;
    }
}

BP_DEVICE float activate(uint32_t function, float x) {
    float one[] = {x};
    activate(function, one);
    return one[0];
}

BP_DEVICE float clamped_gated(float gate, float up, float limit, float slope) {
    gate = fminf(gate, limit);
    return gate * sigmoid(slope * gate) * (fminf(fmaxf(up, -limit), limit) + 1);
}

BP_DEVICE const uint32_t *page_table_of(const StepArrays &step, uint32_t table, uint32_t sequence) {
    return step.page_tables + (table * step.sequence_count + sequence) * *step.page_stride;
}

// How RoPE makes one element of a head. It has no branch, so that the loads for many heads overlap.
class ElementRotation {
public:
    BP_DEVICE ElementRotation(const Rotation &rotation, uint32_t token, uint32_t index)
        : index_(index) {
        const uint32_t pair_count = rotation.pair_count;
        const bool turns = index < 2 * pair_count;
        const bool adjacent = rotation.pairing == BP_ROPE_ADJACENT;
        const bool second = adjacent ? index % 2 != 0 : index >= pair_count;
        const uint32_t distance = !turns ? 0 : adjacent ? 1 : pair_count;
        const uint32_t pair = adjacent ? index / 2 : index - (second ? pair_count : 0);
        angle_ =
            turns ? reinterpret_cast<const float2 *>(rotation.angles) + (token * pair_count + pair)
                  : nullptr;
        partner_ = second ? index - distance : index + distance;
        scale_ = turns ? rotation.scale : 1;
        sign_ = second ? 1 : -1;
    }

    // The head is first multiplied by `gain`, unless that is null.
    BP_DEVICE float operator()(const float *head, const float *gain = nullptr) const {
        const float2 turn = angle_ ? *angle_ : float2{1, 0};
        const float own = scale_ * turn.x * (gain ? gain[index_] : 1);
        const float partner = scale_ * sign_ * turn.y * (gain ? gain[partner_] : 1);
        return head[index_] * own + head[partner_] * partner;
    }

private:
    const float2 *angle_;
    uint32_t index_;
    uint32_t partner_;
    float scale_;
    float sign_;
};

} // namespace backplane::cuda
