#include "context.hpp"

#include <algorithm>
#include <utility>

namespace backplane::cuda {

Context::Context(const Driver &driver, CUdevice device) : driver_(driver), device_(device) {
    check(driver.cuDevicePrimaryCtxRetain(&handle_, device), "open the card");
}

Context::~Context() {
    driver_.cuDevicePrimaryCtxRelease(device_);
}

int Context::attribute(CUdevice_attribute attribute) const {
    int value = 0;
    check(driver_.cuDeviceGetAttribute(&value, attribute, device_), "query the card");
    return value;
}

// Should this fail, so does the next call, which is checked.
Context::Scope::Scope(const Context &context) : driver_(context.driver_) {
    driver_.cuCtxPushCurrent(context.handle_);
}

Context::Scope::~Scope() {
    CUcontext popped = nullptr;
    driver_.cuCtxPopCurrent(&popped);
}

Owned<CUstream> make_stream(const Context &context, int priority) {
    CUstream stream = nullptr;
    check(context.driver().cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, priority),
          "make a stream");
    return {stream, {&context, context.driver().cuStreamDestroy}};
}

Owned<CUevent> make_event(const Context &context, unsigned flags) {
    CUevent event = nullptr;
    check(context.driver().cuEventCreate(&event, flags), "make an event");
    return {event, {&context, context.driver().cuEventDestroy}};
}

DeviceMemory::DeviceMemory(const Context &context, size_t bytes)
    : context_(&context), size_(bytes) {
    const std::string action = "allocate " + std::to_string((bytes >> 20) + 1) + " MiB on the card";
    check(context.driver().cuMemAlloc(&address_, bytes), action.c_str());
}

DeviceMemory::~DeviceMemory() {
    if (address_ != 0) {
        const Context::Scope scope(*context_);
        context_->driver().cuMemFree(address_);
    }
}

DeviceMemory &DeviceMemory::operator=(DeviceMemory &&other) noexcept {
    swap(other);
    return *this;
}

void DeviceMemory::swap(DeviceMemory &other) noexcept {
    std::swap(context_, other.context_);
    std::swap(address_, other.address_);
    std::swap(size_, other.size_);
}

std::byte *PinnedMemory::reserve(const Context &context, size_t bytes) {
    if (bytes > size_) {
        const size_t size = std::max({bytes, 2 * std::exchange(size_, 0), size_t{64} << 10});
        memory_.reset();
        void *memory = nullptr;
        check(context.driver().cuMemHostAlloc(&memory, size, 0), "pin host memory");
        memory_ = {memory, {&context, context.driver().cuMemFreeHost}};
        size_ = size;
    }
    return data();
}

} // namespace backplane::cuda
