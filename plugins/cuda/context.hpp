// A card's context, and the things that are made in it and given back to it.
#pragma once

#include <memory>

#include "driver.hpp"

namespace backplane::cuda {

// The primary context, which a program that embeds us shares if it uses CUDA itself.
class Context {
public:
    Context(const Driver &driver, CUdevice device);
    ~Context();
    Context(const Context &) = delete;
    Context &operator=(const Context &) = delete;

    const Driver &driver() const { return driver_; }
    int attribute(CUdevice_attribute attribute) const;

    // Most calls need the context to be current, and ours come from any thread.
    class Scope {
    public:
        explicit Scope(const Context &context);
        ~Scope();
        Scope(const Scope &) = delete;
        Scope &operator=(const Scope &) = delete;

    private:
        const Driver &driver_;
    };

private:
    const Driver &driver_;
    CUdevice device_;
    CUcontext handle_ = nullptr;
};

template <class Handle>
struct Release {
    const Context *context = nullptr;
    CUresult (*function)(Handle) = nullptr;

    void operator()(Handle handle) const {
        const Context::Scope scope(*context);
        function(handle);
    }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release<Handle>>;

// All that follows is made inside a Scope.

// The lower its priority, the sooner a stream's kernels run.
Owned<CUstream> make_stream(const Context &context, int priority = 0);
Owned<CUevent> make_event(const Context &context, unsigned flags = CU_EVENT_DISABLE_TIMING);

class DeviceMemory {
public:
    DeviceMemory() = default;
    DeviceMemory(const Context &context, size_t bytes);
    ~DeviceMemory();
    DeviceMemory(DeviceMemory &&other) noexcept { swap(other); }
    DeviceMemory &operator=(DeviceMemory &&other) noexcept;

    size_t size() const { return size_; }
    CUdeviceptr address(size_t offset = 0) const { return address_ + offset; }

    // For a kernel's arguments only.
    template <class Element = std::byte>
    Element *pointer(size_t offset = 0) const {
        return reinterpret_cast<Element *>(address(offset));
    }

private:
    void swap(DeviceMemory &other) noexcept;

    const Context *context_ = nullptr;
    CUdeviceptr address_ = 0;
    size_t size_ = 0;
};

// Host memory that the card can copy to and from while the host goes on.
class PinnedMemory {
public:
    // Makes it at least this large. The contents are not kept.
    std::byte *reserve(const Context &context, size_t bytes);
    std::byte *data() const { return static_cast<std::byte *>(memory_.get()); }
    size_t size() const { return size_; }

private:
    Owned<void *> memory_;
    size_t size_ = 0;
};

} // namespace backplane::cuda
