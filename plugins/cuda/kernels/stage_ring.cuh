// Streams contiguous pieces of global memory through a ring of stages in shared memory, ahead of
// the block that works on them. Every thread makes the same calls:
//
//     ring.start();
//     for (uint32_t i = 0; i < count; ++i) {
//         const uint32_t address = ring.acquire(i);
//         ...
//         ring.release();
//     }
//
// With `CanPair`, the kernel may be launched in clusters of two blocks that want the same pieces.
// Each block then fetches half of a piece for both.
#pragma once

#include "common.cuh"

namespace backplane::cuda {

#if __CUDA_ARCH__ >= 900

// On compute capability 12.0 a copy to a cluster's memory is a call into the driver, which reserves
// gigabytes for it. Every toolkit that knows that card can name the block's own memory.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define BP_OWN_SHARED_MEMORY "shared::cta"
#else
#define BP_OWN_SHARED_MEMORY "shared::cluster"
#endif

// Driving the copy engine takes a thread long, so the groups of four warps take turns. Warps meet
// only through the stages' barriers, so they drift apart, and one's arithmetic overlaps another's
// use of the tensor cores.
template <uint32_t Bytes, bool CanPair, class Source>
class StageRing {
public:
    BP_DEVICE StageRing(uint32_t stage_count, uint32_t count, Source source, uint32_t bytes)
        : stage_count_(stage_count), count_(count), source_(source), bytes_(bytes) {
        if (threadIdx.x == 0) {
            for (uint32_t stage = 0; stage < stage_count; ++stage) {
                initialize(filled(stage), 1);
                initialize(drained(stage), (is_paired() ? 2 : 1) * blockDim.x / kWarpSize);
            }
            asm volatile("fence.proxy.async;" ::: "memory");
        }
        if (is_paired()) {
            asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
        } else {
            __syncthreads();
        }
    }

    // Nothing is read before this call, so the ring can be made while the kernel before still runs.
    BP_DEVICE void start() const {
        if (threadIdx.x == 0) {
#pragma unroll 1
            for (uint32_t i = 0; i < min(stage_count_, count_); ++i) {
                fill(i, i);
            }
        }
    }

    // Refills the stage of `Lag` pieces ago, which the slowest warp has most likely left. `held` is
    // 1 where the piece before has not been released.
    template <uint32_t Lag = 2>
    BP_DEVICE uint32_t acquire(uint32_t index, uint32_t held = 0) {
        const bool turns = held != 0 && stage_ + 1 == stage_count_;
        const uint32_t own = turns ? 0 : stage_ + held;
        const uint32_t parity = parity_ ^ (turns ? 1 : 0);
        if (threadIdx.x == (index * kGroupThreads & (blockDim.x - 1)) && index >= Lag &&
            index - Lag + stage_count_ < count_) {
            const bool wrapped = own < Lag;
            const uint32_t stage = own - Lag + (wrapped ? stage_count_ : 0);
            await(drained(stage), parity ^ (wrapped ? 1 : 0));
            fill(stage, index - Lag + stage_count_);
        }
        __syncwarp();
        await(filled(own), parity);
        return address(own);
    }

    BP_DEVICE void release() {
        __syncwarp();
        if (is_paired()) {
            // Only a stage that is filled again concerns the other block, which is then still
            // there.
            if (lane_index() < 2 && ++released_ + stage_count_ <= count_) {
                asm volatile(
                    "{\n.reg .b32 barrier;\n"
                    "mapa.shared::cluster.u32 barrier, %0, %1;\n"
                    "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [barrier];\n}" ::"r"(
                        drained(stage_)),
                    "r"(lane_index())
                    : "memory");
            }
        } else if (lane_index() == 0) {
            asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(drained(stage_)) : "memory");
        }
        if (++stage_ == stage_count_) {
            stage_ = 0;
            parity_ ^= 1;
        }
    }

private:
    static BP_DEVICE bool is_paired() { return CanPair && __clusterSizeInBlocks() == 2; }

    // The compiler would compute an address anew at each use, from a register that is slow to read.
    static BP_DEVICE uint32_t kept_address(const void *pointer) {
        return __shfl_sync(kAllLanes, shared_address(pointer), 0);
    }

    static BP_DEVICE uint64_t *barriers() {
        __shared__ uint64_t all[2 * kMaxStages];
        return all;
    }

    BP_DEVICE uint32_t address(uint32_t stage) const { return stages_ + stage * Bytes; }
    BP_DEVICE uint32_t filled(uint32_t stage) const {
        return barriers_ + 2 * stage * sizeof(uint64_t);
    }
    BP_DEVICE uint32_t drained(uint32_t stage) const { return filled(stage) + sizeof(uint64_t); }

    static BP_DEVICE void initialize(uint32_t barrier, uint32_t arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
    }

    static BP_DEVICE void await(uint32_t barrier, uint32_t parity) {
        asm volatile("{\n.reg .pred done;\n"
                     "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
                     "@!done bra again;\n}" ::"r"(barrier),
                     "r"(parity)
                     : "memory");
    }

    BP_DEVICE void fill(uint32_t stage, uint32_t index) const {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(filled(stage)),
                     "r"(bytes_)
                     : "memory");
        if (is_paired()) {
            const uint32_t offset = __clusterRelativeBlockRank() * bytes_ / 2;
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes."
                         "multicast::cluster "
                         "[%0], [%1], %2, [%3], %4;" ::"r"(address(stage) + offset),
                         "l"(reinterpret_cast<const std::byte *>(source_(index)) + offset),
                         "r"(bytes_ / 2), "r"(filled(stage)), "h"(uint16_t{3})
                         : "memory");
            return;
        }
        asm volatile("cp.async.bulk." BP_OWN_SHARED_MEMORY ".global.mbarrier::complete_tx::bytes "
                     "[%0], [%1], %2, [%3];" ::"r"(address(stage)),
                     "l"(source_(index)), "r"(bytes_), "r"(filled(stage))
                     : "memory");
    }

    uint32_t stage_count_;
    uint32_t count_;
    Source source_;
    uint32_t bytes_;
    uint32_t stages_ = kept_address(shared_memory);
    uint32_t barriers_ = kept_address(barriers());
    uint32_t stage_ = 0;
    uint32_t parity_ = 0;
    uint32_t released_ = 0;
};

#else

// Two stages, which all threads fill.
template <uint32_t Bytes, bool CanPair, class Source>
class StageRing {
public:
    BP_DEVICE StageRing(uint32_t /*stage_count*/, uint32_t count, Source source, uint32_t bytes)
        : count_(count), source_(source), bytes_(bytes) {}

    BP_DEVICE void start() const { fill(0); }

    BP_DEVICE uint32_t acquire(uint32_t index) {
        await_copies();
        __syncthreads();
        if (index + 1 < count_) {
            fill(index + 1);
        }
        return shared_address(stage(index));
    }

    BP_DEVICE void release() {}

private:
    static BP_DEVICE uint4 *stage(uint32_t index) {
        return reinterpret_cast<uint4 *>(shared_memory + index % 2 * Bytes);
    }

    BP_DEVICE void fill(uint32_t index) const {
        const auto *from = reinterpret_cast<const uint4 *>(source_(index));
        uint4 *to = stage(index);
        for (uint32_t i = threadIdx.x; i < bytes_ / sizeof(uint4); i += blockDim.x) {
            start_copy(to + i, from + i);
        }
    }

    uint32_t count_;
    Source source_;
    uint32_t bytes_;
};

#endif

// `source(index)` gives the address of each of `count` pieces, of which the first `bytes` are
// wanted.
template <uint32_t Bytes, bool CanPair = false, class Source>
BP_DEVICE StageRing<Bytes, CanPair, Source> make_ring(uint32_t stage_count, uint32_t count,
                                                      Source source, uint32_t bytes = Bytes) {
    return {stage_count, count, source, bytes};
}

} // namespace backplane::cuda
