// Copies weights to the GPU beside a session's steps, on the GPU's queue for transfers if it has
// one. Two timeline semaphores order the copies and the steps.
#pragma once

#include <deque>
#include <functional>

#include "flight.hpp"

namespace backplane::vulkan {

class Uploads {
public:
    // Weights pass through staging buffers of about this size.
    static constexpr size_t kStagedBytes = 16 << 20;
    static constexpr size_t kStagingBuffers = 2;

    // Writes some items of a buffer.
    using Fill = std::function<void(size_t first, size_t count, std::byte *to)>;

    explicit Uploads(Gpu &gpu);

    // Later copies wait for the commands that the flight has so far, and for all before them.
    void follow(Flight &flight);

    // Both queue a copy: from the host's memory as a buffer, or of items that `fill` stages.
    void copy(const Buffer &source, size_t from, const Buffer &target, size_t to, size_t bytes);
    void write(const Buffer &target, size_t to, size_t count, size_t item_bytes, const Fill &fill);

    // Queues a copy of a few words, which needs no staging buffer and so never waits for one.
    void update(const Buffer &target, size_t to, const void *from, size_t bytes);

    // Submits the copies so far, and returns the point at which they have ended.
    Timeline mark();

private:
    struct Batch {
        Owned<VkCommandPool> pool;
        VkCommandBuffer commands = VK_NULL_HANDLE;
        uint64_t end = 0; // on `copied_`
    };

    struct Staging {
        Buffer buffer;
        uint64_t end = 0; // of the batch that reads it
    };

    VkCommandBuffer open_batch();

    Gpu &gpu_;
    const VolkDeviceTable &api_;
    Owned<VkSemaphore> computed_;
    Owned<VkSemaphore> copied_;
    uint64_t computed_count_ = 0;
    uint64_t copied_count_ = 0;
    std::deque<Batch> batches_; // the oldest first
    bool is_open_ = false;      // whether the last one is being recorded
    std::array<Staging, kStagingBuffers> staging_;
    size_t staging_turns_ = 0;
};

} // namespace backplane::vulkan
