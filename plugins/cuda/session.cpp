#include "session.hpp"

#include <algorithm>
#include <utility>

namespace backplane::cuda {
namespace {

// Earlier drivers cannot capture a launch that overlaps its predecessor.
constexpr int kOverlappingDriver = 12030;

} // namespace

Session::Session(const bp_device &device, const bp_session_options &options)
    : card_(*static_cast<Card *>(device.context)) {
    const Context::Scope scope(context());
    stream_ = make_stream(context());
    side_stream_ = make_stream(context());
    lanes_.emplace(context(), stream(), options);
}

void Session::drain() const noexcept {
    const Context::Scope scope(context());
    lanes_->drain();
    driver().cuStreamSynchronize(stream());
}

DeviceMemory Session::allocate_zeros(size_t bytes) {
    DeviceMemory memory(context(), bytes);
    check(driver().cuMemsetD8Async(memory.address(), 0, bytes, stream()), "clear memory");
    return memory;
}

void Session::reserve_scratch(size_t bytes) {
    if (bytes > scratch_.size()) {
        check(driver().cuStreamSynchronize(stream()), "finish the queued work");

        // The old goes first, so that the card never has both. Earlier programs need it back.
        const size_t before = std::exchange(scratch_, DeviceMemory()).size();
        try {
            scratch_ = allocate_zeros(bytes);
        } catch (const DriverError &) {
            scratch_ = before != 0 ? allocate_zeros(before) : DeviceMemory();
            throw;
        }
    }
}

std::shared_ptr<const DeviceMemory> Session::ring(size_t bytes) {
    std::shared_ptr<const DeviceMemory> memory = bytes != 0 ? ring_.lock() : nullptr;
    if (bytes > (memory ? memory->size() : 0)) {
        memory = std::make_shared<DeviceMemory>(allocate_zeros(bytes));
        ring_ = memory;
    }
    return memory;
}

void Session::mark_fills() {
    const Context::Scope scope(context());
    lanes_->set(fills_);
    has_fills_ = true;
}

void Session::await_fills() {
    if (std::exchange(has_fills_, false)) {
        const Context::Scope scope(context());
        lanes_->await(fills_);
    }
}

Flight Session::take_flight() {
    if (idle_flights_.empty()) {
        return {.done = make_event(context())};
    }
    Flight flight = std::move(idle_flights_.back());
    idle_flights_.pop_back();
    return flight;
}

void Session::copy_beside(CUdeviceptr to, const void *from, size_t bytes) {
    check(driver().cuMemcpyHtoDAsync(to, from, bytes, side_stream_.get()), "send a step");
    check(driver().cuStreamSynchronize(side_stream_.get()), "send a step");
}

void Session::launch_untyped(CUstream queue, const Kernel &kernel, const LaunchShape &shape,
                             void *arguments) {
    const auto [x, y, z] = shape.grid;
    if (x == 0 || y == 0 || z == 0) {
        return;
    }
    CUlaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (kernel.is_modern && driver().version >= kOverlappingDriver) {
        attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attributes[count++].value.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.is_paired) {
        attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        attributes[count++].value.clusterDim = {1, 2, 1};
    }
    const CUlaunchConfig config{.gridDimX = x,
                                .gridDimY = y,
                                .gridDimZ = z,
                                .blockDimX = shape.threads,
                                .blockDimY = 1,
                                .blockDimZ = 1,
                                .sharedMemBytes = shape.shared_bytes,
                                .hStream = queue,
                                .attrs = attributes,
                                .numAttrs = count};
    check(driver().cuLaunchKernelEx(&config, kernel.function, &arguments, nullptr),
          "launch a kernel");
}

} // namespace backplane::cuda
