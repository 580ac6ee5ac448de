// What the programs of one device share: its kernels, threads and scratch memory.
#pragma once

#include <vector>

#include "backplane/plugin.h"
#include "kernels.hpp"
#include "memory.hpp"
#include "sampling_kernels.hpp"
#include "thread_pool.hpp"

namespace backplane::cpu {

// A step of up to this many tokens of one sequence gives the same bits as one token after the
// other, if its windows begin in one page. The host's drafts rely on it, so no kernel may switch to
// other arithmetic below this.
constexpr uint32_t kInvariantTokens = 8;

// What bp_device.context points to.
struct DeviceContext {
    const Kernels *kernels;
    const SamplingKernels *sampling;
    uint32_t default_threads;
};

struct Session {
    Session(const bp_device &device, const bp_session_options &options)
        : Session(*static_cast<const DeviceContext *>(device.context), options.thread_count) {}

    Session(const DeviceContext &device, uint32_t thread_count)
        : kernels(*device.kernels), sampling(*device.sampling),
          pool(thread_count != 0 ? thread_count : device.default_threads),
          worker_scratch(pool.size()) {}

    void reserve_worker_scratch(size_t bytes) {
        for (Memory &memory : worker_scratch) {
            memory.reserve(bytes);
        }
    }

    const Kernels &kernels;
    const SamplingKernels &sampling;
    ThreadPool pool;

    // These grow only between steps, and hold nothing from one step to the next.
    Memory values;
    Memory phase_scratch;               // for all workers, during one phase
    std::vector<Memory> worker_scratch; // for one worker, during one phase
};

// Cuts scratch memory into arrays. Without memory it only adds up their sizes, so the same code
// tells how much to reserve.
class Carver {
public:
    Carver() = default;
    explicit Carver(const Memory &memory) : base_(memory.data()) {}

    template <class Element>
    Element *take(size_t count) {
        const size_t offset = used_;
        used_ += round_up<size_t>(count * sizeof(Element), 64);
        return base_ ? reinterpret_cast<Element *>(base_ + offset) : nullptr;
    }

    size_t used() const { return used_; }

private:
    std::byte *base_ = nullptr;
    size_t used_ = 0;
};

} // namespace backplane::cpu
