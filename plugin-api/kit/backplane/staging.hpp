// For plugins written in C++: stages weights for a device on a few threads, since one alone copies
// out of the file cache at a fraction of what a GPU's bus takes. No part of the ABI.
#pragma once

#include <algorithm>
#include <future>
#include <thread>
#include <vector>

#include "backplane/adapter.hpp"

namespace backplane::plugin {

class Readers {
public:
    explicit Readers(const bp_session_options &options)
        : count_(std::clamp(options.thread_count != 0 ? options.thread_count
                                                      : std::thread::hardware_concurrency(),
                            1U, kMaxThreads)) {}

    // Calls body(first, count) for shares of the items, and passes on what it throws.
    template <class Body>
    void share(size_t item_count, size_t item_bytes, Body body) const {
        const size_t threads =
            std::clamp<size_t>(item_count * item_bytes / kMinShareBytes, 1, count_);
        const size_t each = divide_up(item_count, threads);
        std::vector<std::future<void>> shares;
        for (size_t first = 0; first < item_count; first += each) {
            shares.push_back(std::async(first == 0 ? std::launch::deferred : std::launch::async,
                                        body, first, std::min(each, item_count - first)));
        }
        for (std::future<void> &share : shares) {
            share.get();
        }
    }

private:
    static constexpr uint32_t kMaxThreads = 8;
    static constexpr size_t kMinShareBytes = 1 << 20;

    size_t count_;
};

} // namespace backplane::plugin
