// Queues the copies between pinned memory and the card at one end of a step. One kernel takes the
// place of the small ones, which is quicker than a turn of the copy engine between two kernels.
#pragma once

#include "kernel_arguments.hpp"
#include "session.hpp"

namespace backplane::cuda {

// Its methods are called inside a Scope.
class Carrier {
public:
    // Without the kernel, every copy goes to the copy engine at once.
    Carrier(Session &session, const Kernel *kernel) : session_(session), kernel_(kernel) {}

    // A step that is not replayed needs this first. Its first kernel may start beside ours, and
    // read the step before it waits.
    void use_copy_engine() { kernel_ = nullptr; }

    void send(CUdeviceptr to, const void *from, size_t bytes, const char *action) {
        if (!gather(reinterpret_cast<void *>(to), from, bytes)) {
            check(session_.driver().cuMemcpyHtoDAsync(to, from, bytes, session_.stream()), action);
        }
    }

    void fetch(void *to, CUdeviceptr from, size_t bytes, const char *action) {
        if (!gather(to, reinterpret_cast<const void *>(from), bytes)) {
            check(session_.driver().cuMemcpyDtoHAsync(to, from, bytes, session_.stream()), action);
        }
    }

    // Call this once, after all copies.
    void finish() const {
        if (count_ != 0) {
            session_.launch(*kernel_, {{divide_up(longest_, kRowThreads), count_, 1}, kRowThreads},
                            arguments_);
        }
    }

private:
    static constexpr size_t kMaxCarriedBytes = 128 << 10;

    // The card reaches pinned memory at the host's own address.
    bool gather(void *to, const void *from, size_t bytes) {
        if (!kernel_ || bytes > kMaxCarriedBytes || count_ == kMaxCarried) {
            return false;
        }
        const auto words = static_cast<uint32_t>(bytes / sizeof(uint32_t));
        arguments_.copies[count_++] = {static_cast<const uint32_t *>(from),
                                       static_cast<uint32_t *>(to), words};
        longest_ = std::max(longest_, words);
        return true;
    }

    Session &session_;
    const Kernel *kernel_;
    CarryArguments arguments_{};
    uint32_t count_ = 0;
    uint32_t longest_ = 0;
};

} // namespace backplane::cuda
