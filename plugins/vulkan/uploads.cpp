#include "uploads.hpp"

#include <utility>

namespace backplane::vulkan {
namespace {

constexpr const char *kUploadAction = "upload a weight";

Owned<VkSemaphore> make_timeline(const Gpu &gpu) {
    const VkSemaphoreTypeCreateInfo type{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                         .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
    return gpu.make(
        gpu.api().vkCreateSemaphore, gpu.api().vkDestroySemaphore,
        VkSemaphoreCreateInfo{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, .pNext = &type},
        "make a semaphore");
}

} // namespace

Uploads::Uploads(Gpu &gpu)
    : gpu_(gpu), api_(gpu.api()), computed_(make_timeline(gpu)), copied_(make_timeline(gpu)) {}

// The copies so far need not wait, and so go first.
void Uploads::follow(Flight &flight) {
    mark();
    flight.flush({computed_.get(), ++computed_count_});
}

void Uploads::copy(const Buffer &source, size_t from, const Buffer &target, size_t to,
                   size_t bytes) {
    const VkBufferCopy region{from, to, bytes};
    api_.vkCmdCopyBuffer(open_batch(), source.handle(), target.handle(), 1, &region);
}

void Uploads::write(const Buffer &target, size_t to, size_t count, size_t item_bytes,
                    const Fill &fill) {
    const size_t run = std::max<size_t>(1, kStagedBytes / item_bytes);
    for (size_t first = 0; first < count; first += run) {
        Staging &staging = staging_[staging_turns_++ % kStagingBuffers];
        VkSemaphore semaphore = copied_.get();
        const VkSemaphoreWaitInfo until{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                        .semaphoreCount = 1,
                                        .pSemaphores = &semaphore,
                                        .pValues = &staging.end};
        check(api_.vkWaitSemaphores(gpu_.device(), &until, UINT64_MAX), kUploadAction);

        const size_t items = std::min(run, count - first);
        if (items * item_bytes > staging.buffer.size()) {
            staging.buffer =
                Buffer(gpu_, std::max(kStagedBytes, item_bytes), Buffer::Place::kUpload);
        }
        fill(first, items, staging.buffer.mapping());
        copy(staging.buffer, 0, target, to + first * item_bytes, items * item_bytes);
        staging.end = mark().value;
    }
}

void Uploads::update(const Buffer &target, size_t to, const void *from, size_t bytes) {
    constexpr size_t kMostBytes = 65536; // of one such command
    for (size_t done = 0; done < bytes; done += kMostBytes) {
        api_.vkCmdUpdateBuffer(open_batch(), target.handle(), to + done,
                               std::min(kMostBytes, bytes - done),
                               static_cast<const std::byte *>(from) + done);
    }
}

Timeline Uploads::mark() {
    if (std::exchange(is_open_, false)) {
        Batch &batch = batches_.back();
        check(api_.vkEndCommandBuffer(batch.commands), kUploadAction);
        gpu_.submit_transfer(batch.commands, {computed_.get(), computed_count_},
                             {copied_.get(), copied_count_ + 1});
        batch.end = ++copied_count_;
    }
    return {copied_.get(), copied_count_};
}

// It takes the oldest batch again, if that has ended.
VkCommandBuffer Uploads::open_batch() {
    if (is_open_) {
        return batches_.back().commands;
    }
    uint64_t ended = 0;
    check(api_.vkGetSemaphoreCounterValue(gpu_.device(), copied_.get(), &ended), kUploadAction);
    Batch batch;
    if (!batches_.empty() && batches_.front().end <= ended) {
        batch = std::move(batches_.front());
        batches_.pop_front();
        check(api_.vkResetCommandPool(gpu_.device(), batch.pool.get(), 0), kUploadAction);
    } else {
        batch.pool =
            gpu_.make(api_.vkCreateCommandPool, api_.vkDestroyCommandPool,
                      VkCommandPoolCreateInfo{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                              .queueFamilyIndex = gpu_.hardware().transfer_family},
                      "make a command pool");
        const VkCommandBufferAllocateInfo info{.sType =
                                                   VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                               .commandPool = batch.pool.get(),
                                               .commandBufferCount = 1};
        check(api_.vkAllocateCommandBuffers(gpu_.device(), &info, &batch.commands), kUploadAction);
    }
    const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                        .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    check(api_.vkBeginCommandBuffer(batch.commands, &info), kUploadAction);
    is_open_ = true;
    return batches_.emplace_back(std::move(batch)).commands;
}

} // namespace backplane::vulkan
