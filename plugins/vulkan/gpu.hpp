// A logical device with its queues, and the objects that are made on it.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "hardware.hpp"

namespace backplane::vulkan {

class Gpu;

template <class Handle>
struct Destroy {
    VkDevice device = VK_NULL_HANDLE;
    void (*function)(VkDevice, Handle, const VkAllocationCallbacks *) = nullptr;

    void operator()(Handle handle) const { function(device, handle, nullptr); }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle>>;

// A value of a timeline semaphore, or none.
struct Timeline {
    VkSemaphore semaphore = VK_NULL_HANDLE;
    uint64_t value = 0;
};

class Gpu {
public:
    Gpu(const Hardware &hardware, const bp_host &host);
    ~Gpu();
    Gpu(const Gpu &) = delete;
    Gpu &operator=(const Gpu &) = delete;

    const Hardware &hardware() const { return hardware_; }
    VkDevice device() const { return device_; }
    const VolkDeviceTable &api() const { return api_; }

    // make(api().vkCreateFence, api().vkDestroyFence, info, "make a fence")
    template <class Info, class Handle>
    Owned<Handle>
    make(VkResult (*create)(VkDevice, const Info *, const VkAllocationCallbacks *, Handle *),
         decltype(Destroy<Handle>::function) destroy, const Info &info, const char *action) const {
        Handle handle = VK_NULL_HANDLE;
        check(create(device_, &info, nullptr, &handle), action);
        return {handle, {device_, destroy}};
    }

    // Tries each of the memory types in turn, until one has room.
    Owned<VkDeviceMemory> allocate(VkMemoryAllocateInfo info, std::span<const uint32_t> types,
                                   const char *action) const;

    // Sessions on different threads share the queues.
    void submit(VkCommandBuffer commands, VkFence fence, Timeline awaited, Timeline signalled) {
        submit_to(queue_, commands, fence, awaited, signalled);
    }
    void submit_transfer(VkCommandBuffer commands, Timeline awaited, Timeline signalled) {
        submit_to(transfer_queue_, commands, VK_NULL_HANDLE, awaited, signalled);
    }
    void drain() noexcept;

private:
    void submit_to(VkQueue queue, VkCommandBuffer commands, VkFence fence, Timeline awaited,
                   Timeline signalled);

    const Hardware &hardware_;
    const bp_host &host_;
    mutable std::atomic<bool> has_spilled_ = false;
    VkDevice device_ = VK_NULL_HANDLE;
    VolkDeviceTable api_{};
    VkQueue queue_ = VK_NULL_HANDLE;
    VkQueue transfer_queue_ = VK_NULL_HANDLE; // may be the same
    std::mutex queue_mutex_;
};

class Buffer {
public:
    enum class Place {
        kDevice,
        kRefilled, // the device's, which the queue for transfers writes
        kShared,   // the device's, and mapped: only where Hardware::shares_memory
        kUpload,   // the host writes it once, in order
        kDownload, // the host reads it
    };

    Buffer() = default;
    Buffer(const Gpu &gpu, size_t bytes, Place place);

    // Lets the device copy from pages of the host's memory, where Hardware::imports_pages.
    Buffer(const Gpu &gpu, const void *pages, size_t bytes);

    VkBuffer handle() const { return buffer_.get(); }
    size_t size() const { return size_; }
    VkDeviceAddress address(size_t offset = 0) const { return address_ + offset; }
    std::byte *mapping() const { return mapping_; }

private:
    Owned<VkDeviceMemory> memory_;
    Owned<VkBuffer> buffer_;
    size_t size_ = 0;
    VkDeviceAddress address_ = 0;
    std::byte *mapping_ = nullptr;
};

} // namespace backplane::vulkan
