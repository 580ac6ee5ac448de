// Matmuls on tensor cores, in f16 with f32 sums.
//
// The left operand is always a warp's 16x16 in registers: lane 4q + t has columns 2t and 2t + 1 of
// rows q and q + 8, and then the same of the next 8 columns. Sums come in pieces of 16x8, of which
// that lane has columns 2t and 2t + 1 of row q, and then of row q + 8.
#pragma once

#include "common.cuh"

namespace backplane::cuda {

// A right operand in shared memory is made of 8x8 matrices of 128 bytes, each holding 8 consecutive
// elements of 8 columns. Those of the same columns follow one another, and the next 8 columns start
// `stride` bytes further.
constexpr uint32_t kCoreBytes = 128;

// Multiplies over 32 columns, of which each lane of a quad has eight consecutive ones in all three.
BP_DEVICE void multiply_rows(float (&sums)[4], uint4 upper, uint4 lower, uint4 right) {
    multiply_add(sums, {upper.x, lower.x, upper.y, lower.y}, right.x, right.y);
    multiply_add(sums, {upper.z, lower.z, upper.w, lower.w}, right.z, right.w);
}

// With FP8, two elements take the place of each f16 in both operands.
enum class Factors { kHalves, kFp8 };

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define BP_SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define BP_SUMS_8(i) BP_SUMS_4(i), BP_SUMS_4(i + 1)
#define BP_SUMS_16(i) BP_SUMS_8(i), BP_SUMS_8(i + 2)

// The names of so many sums in an instruction.
#define BP_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define BP_NAMES_24 BP_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define BP_NAMES_32 BP_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define BP_NAMES_48                                                                                \
    BP_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define BP_NAMES_64                                                                                \
    BP_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#define BP_GROUP_MATMUL(columns, sum_names, factor_names, ...)                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" sum_names        \
                 "}, " factor_names ", 1, 1, 1, 0;"                                                \
                 : __VA_ARGS__                                                                     \
                 : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(right))

// Four warps multiply together, each with its own left operand, and do not wait for the result.
template <int Pieces, Factors Kind>
BP_DEVICE void start_group_matmul(float (*sums)[4], uint4 left, uint64_t right) {
    if constexpr (Kind == Factors::kFp8) {
        static_assert(Pieces == 16);
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" BP_NAMES_64
                     "}, {%64, %65, %66, %67}, %68, 1, 1, 1;"
                     : BP_SUMS_16(0), BP_SUMS_16(4), BP_SUMS_16(8), BP_SUMS_16(12)
                     : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(right));
    } else if constexpr (Pieces == 4) {
        BP_GROUP_MATMUL(32, BP_NAMES_16, "{%16, %17, %18, %19}, %20", BP_SUMS_16(0));
    } else if constexpr (Pieces == 6) {
        BP_GROUP_MATMUL(48, BP_NAMES_24, "{%24, %25, %26, %27}, %28", BP_SUMS_16(0), BP_SUMS_8(4));
    } else if constexpr (Pieces == 8) {
        BP_GROUP_MATMUL(64, BP_NAMES_32, "{%32, %33, %34, %35}, %36", BP_SUMS_16(0), BP_SUMS_16(4));
    } else if constexpr (Pieces == 12) {
        BP_GROUP_MATMUL(96, BP_NAMES_48, "{%48, %49, %50, %51}, %52", BP_SUMS_16(0), BP_SUMS_16(4),
                        BP_SUMS_16(8));
    } else {
        static_assert(Pieces == 16);
        BP_GROUP_MATMUL(128, BP_NAMES_64, "{%64, %65, %66, %67}, %68", BP_SUMS_16(0), BP_SUMS_16(4),
                        BP_SUMS_16(8), BP_SUMS_16(12));
    }
}

// Keeps the compiler from moving other uses of these registers across the asynchronous matmul.
template <int Tiles, int Pieces>
BP_DEVICE void pin(float (&all_sums)[Tiles][Pieces][4]) {
    BP_UNROLL
    for (int i = 0; i < Tiles * Pieces; ++i) {
        float(*sums)[4] = all_sums[i / Pieces];
        asm volatile("" : BP_SUMS_4(i % Pieces)::"memory");
    }
}

// Starts sums += left * right, for a right operand of 16 * Steps rows and 8 * Pieces columns. Every
// warp of the block must call it. Neither `sums` nor `left` may be touched before it has been
// awaited.
template <int Pieces, Factors Kind = Factors::kHalves, int Steps>
BP_DEVICE void start_matmuls(float (*sums)[4], uint4 (&left)[Steps], uint32_t right,
                             uint32_t stride) {
    constexpr int kWidest = Pieces < 16 ? Pieces : 16;
    const uint64_t descriptor =
        (right & 0x3ffff) >> 4 | uint64_t{kCoreBytes >> 4} << 16 | uint64_t{stride >> 4} << 32;
    BP_UNROLL
    for (uint4 &words : left) {
        asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
    }
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    BP_UNROLL
    for (int step = 0; step < Steps; ++step) {
        BP_UNROLL
        for (int piece = 0; piece < Pieces; piece += kWidest) {
            const uint32_t offset = step * 2 * kCoreBytes + piece * stride;
            start_group_matmul<kWidest, Kind>(sums + piece, left[step], descriptor + (offset >> 4));
        }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all calls of start_matmuls but the last `Pending`.
template <int Pending>
BP_DEVICE void await_matmuls() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Has a block's groups of four warps start their matmuls in turn, so that one loads its weights
// while the next multiplies. Every warp takes and passes as many turns as any other.
class Turns {
public:
    BP_DEVICE explicit Turns(bool is_on) : is_on_(is_on) {
        if (next_ == kFirstBarrier) {
            pass();
        }
    }

    BP_DEVICE ~Turns() {
        if (own_ == kFirstBarrier) {
            take();
        }
    }

    BP_DEVICE void take() const {
        if (is_on_) {
            asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(2 * kGroupThreads) : "memory");
        }
    }

    BP_DEVICE void pass() const {
        if (is_on_) {
            asm volatile("bar.arrive %0, %1;" ::"r"(next_), "n"(2 * kGroupThreads) : "memory");
        }
    }

private:
    static constexpr uint32_t kFirstBarrier = 1; // after that of __syncthreads

    bool is_on_;
    uint32_t own_ = kFirstBarrier + warp_index() / 4;
    uint32_t next_ = own_ == blockDim.x / kGroupThreads ? kFirstBarrier : own_ + 1;
};

// sums[tile] += left[tile] * right, for a right operand of 16 * Steps rows and 8 * Pieces columns.
template <Factors Kind = Factors::kHalves, int Steps, int Pieces>
BP_DEVICE void multiply_shared(float (&sums)[1][Pieces][4], uint4 (&left)[1][Steps], uint32_t right,
                               uint32_t stride) {
    pin(sums);
    start_matmuls<Pieces, Kind>(sums[0], left[0], right, stride);
    await_matmuls<0>();
    pin(sums);
}

#else

template <Factors Kind>
BP_DEVICE void multiply_piece(float (&sums)[4], uint4 left, uint32_t first, uint32_t second) {
    if constexpr (Kind == Factors::kHalves) {
        multiply_add(sums, left, first, second);
    } else {
        multiply_add_fp8(sums, left, first, second);
    }
}

// With `is_half`, it leaves out the second half of the pieces.
template <Factors Kind = Factors::kHalves, int Tiles, int Steps, int Pieces>
BP_DEVICE void multiply_shared(float (&sums)[Tiles][Pieces][4], uint4 (&left)[Tiles][Steps],
                               uint32_t right, uint32_t stride, bool is_half = false) {
    // One load brings 16 rows of two pieces: each 8 lanes name the rows of one 8x8 matrix.
    const uint32_t lane_address = right + lane_index() % 16 * 16 + lane_index() / 16 * stride;
    BP_UNROLL
    for (int step = 0; step < Steps; ++step) {
        BP_UNROLL
        for (int piece = 0; piece < Pieces; piece += 2) {
            if (is_half && piece >= Pieces / 2) {
                break;
            }
            const uint4 words =
                load_matrices(lane_address + step * 2 * kCoreBytes + piece * stride);
            BP_UNROLL
            for (int tile = 0; tile < Tiles; ++tile) {
                multiply_piece<Kind>(sums[tile][piece], left[tile][step], words.x, words.y);
                multiply_piece<Kind>(sums[tile][piece + 1], left[tile][step], words.z, words.w);
            }
        }
    }
}

#endif

} // namespace backplane::cuda
