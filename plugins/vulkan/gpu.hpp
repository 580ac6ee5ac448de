// A logical device with its queue, and the objects that are made on it.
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

    // Sessions on different threads share the queue.
    void submit(VkCommandBuffer commands, VkFence fence);
    void drain() noexcept;

private:
    const Hardware &hardware_;
    const bp_host &host_;
    mutable std::atomic<bool> has_spilled_ = false;
    VkDevice device_ = VK_NULL_HANDLE;
    VolkDeviceTable api_{};
    VkQueue queue_ = VK_NULL_HANDLE;
    std::mutex queue_mutex_;
};

class Buffer {
public:
    enum class Place {
        kDevice,
        kShared,   // the device's, and mapped: only where Hardware::shares_memory
        kUpload,   // the host writes it once, in order
        kDownload, // the host reads it
    };

    Buffer() = default;
    Buffer(const Gpu &gpu, size_t bytes, Place place);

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
