// Blocks run one after another. Each thread of a block is a fiber, which runs until it must wait
// for its warp or its block. A warp goes as far as it can before the next begins, so a missing
// barrier shows as a wrong result.
#include "launches.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>
#include <vector>

#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>

#include "threads.hpp"

emulator::Index threadIdx;
emulator::Index blockIdx;
emulator::Index blockDim;
emulator::Index gridDim;
std::byte *shared_memory;

namespace emulator {
namespace {

using boost::context::fiber;

// Threads that have returned no longer count.
struct Barrier {
    uint32_t members = 0;
    uint32_t arrived = 0;
    uint32_t round = 0;

    void open_if_complete() {
        if (arrived == members) {
            arrived = 0;
            ++round;
        }
    }
};

// What is shared at a barrier must last until all have read it, and so alternates with its rounds.
struct Warp {
    Barrier barrier{kLanes};
    Exchange exchanges[2];
};

struct Thread {
    fiber itself; // empty once it has returned
    fiber scheduler;
    const Barrier *awaited = nullptr;
    uint32_t round = 0;

    bool can_run() const { return itself && !(awaited && awaited->round == round); }
};

struct Block {
    Barrier barrier;
    bool votes[2] = {};
    std::vector<Warp> warps;
    std::vector<Thread> threads;
};

Block block;

std::map<std::string, Binder> &kernels() {
    static std::map<std::string, Binder> by_name;
    return by_name;
}

void pass(Barrier &barrier) {
    Thread &thread = block.threads[threadIdx.x];
    thread.awaited = &barrier;
    thread.round = barrier.round;
    ++barrier.arrived;
    barrier.open_if_complete();
    thread.scheduler = std::move(thread.scheduler).resume();
}

fiber make_thread(uint32_t index, const std::function<void()> &body) {
    // An odd size spreads the tops of the stacks over the processor's cache.
    static boost::context::pooled_fixedsize_stack stacks((64 << 10) + 256);
    return {std::allocator_arg, stacks, [&body, index](fiber &&scheduler) {
                block.threads[index].scheduler = std::move(scheduler);
                body();
                for (Barrier *barrier : {&block.warps[index / kLanes].barrier, &block.barrier}) {
                    --barrier->members;
                    barrier->open_if_complete();
                }
                return std::move(block.threads[index].scheduler);
            }};
}

// Gives each of a warp's threads a turn, and returns whether any could take it.
bool run_warp(uint32_t warp) {
    bool has_run = false;
    for (uint32_t index = warp * kLanes; index < (warp + 1) * kLanes; ++index) {
        if (Thread &thread = block.threads[index]; thread.can_run()) {
            threadIdx = {index, 0, 0};
            thread.itself = std::move(thread.itself).resume();
            has_run = true;
        }
    }
    return has_run;
}

void run_block(const std::function<void()> &body) {
    block.barrier = {blockDim.x};
    block.warps.assign(blockDim.x / kLanes, {});
    block.threads.resize(blockDim.x);
    for (uint32_t index = 0; index < blockDim.x; ++index) {
        block.threads[index] = {.itself = make_thread(index, body)};
    }
    while (block.barrier.members > 0) {
        bool has_run = false;
        for (uint32_t warp = 0; warp < block.warps.size(); ++warp) {
            while (run_warp(warp)) {
                has_run = true;
            }
        }
        if (!has_run) {
            throw std::logic_error("the threads of a block wait at different barriers");
        }
    }
}

} // namespace

Exchange &exchange(const void *bytes, size_t size) {
    Warp &warp = block.warps[threadIdx.x / kLanes];
    Exchange &current = warp.exchanges[warp.barrier.round % 2];
    current.has_product = false;
    std::memcpy(current.words[threadIdx.x % kLanes], bytes, size);
    pass(warp.barrier);
    return current;
}

bool vote(bool yes) {
    bool &any = block.votes[block.barrier.round % 2];
    any = yes || (any && block.barrier.arrived > 0);
    pass(block.barrier);
    return any;
}

bool add_kernel(const char *name, Binder binder) {
    return kernels().emplace(name, binder).second;
}

Launch make_launch(const std::string &kernel, const void *arguments, const Shape &shape) {
    return [shape, body = kernels().at(kernel)(arguments)] {
        std::vector<std::byte> shared(shape.shared_bytes);
        shared_memory = shared.data();
        gridDim = shape.grid;
        blockDim = {shape.threads, 1, 1};
        for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z) {
            for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
                for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
                    std::ranges::fill(shared, std::byte{0xff}); // not a number, in any type
                    run_block(body);
                }
            }
        }
    };
}

} // namespace emulator
