#include "session.hpp"

#include <algorithm>

namespace backplane::cuda {
namespace {

// Earlier drivers cannot capture a launch that overlaps its predecessor.
constexpr int kOverlappingDriver = 12030;

} // namespace

Session::Session(const bp_device &device, const bp_session_options &options)
    : card_(*static_cast<Card *>(device.context)), readers_(options) {
    const Context::Scope scope(context());
    stream_ = make_stream(context());
    side_stream_ = make_stream(context());
    for (Staging &staging : staging_) {
        staging.copied = make_event(context());
    }
}

void Session::drain() const noexcept {
    const Context::Scope scope(context());
    driver().cuStreamSynchronize(stream());
}

DeviceMemory Session::allocate_zeros(size_t bytes) {
    DeviceMemory memory(context(), bytes);
    check(driver().cuMemsetD8Async(memory.address(), 0, bytes, stream()), "clear memory");
    return memory;
}

void Session::grow(DeviceMemory &memory, size_t bytes) {
    if (bytes > memory.size()) {
        check(driver().cuStreamSynchronize(stream()), "finish the queued work");
        memory = allocate_zeros(bytes);
    }
}

void Session::reserve_scratch(size_t bytes) {
    grow(scratch_, bytes);
}

const DeviceMemory &Session::landing(size_t bytes) {
    grow(landing_, std::max(bytes, kUploadBytes));
    return landing_;
}

Flight Session::take_flight() {
    if (idle_flights_.empty()) {
        return {.done = make_event(context())};
    }
    Flight flight = std::move(idle_flights_.back());
    idle_flights_.pop_back();
    return flight;
}

void Session::upload(CUdeviceptr to, const bp_weight_source &source, size_t row_bytes,
                     size_t first_row, size_t rows) {
    Staging &staging = staging_[uploads_++ % 2];
    check(driver().cuEventSynchronize(staging.copied.get()), "upload a weight");
    const size_t bytes = rows * row_bytes;
    std::byte *buffer = staging.memory.reserve(context(), bytes);

    readers_.share(rows, row_bytes, [&](size_t row, size_t count) {
        plugin::read_weight(source, (first_row + row) * row_bytes, count * row_bytes,
                            buffer + row * row_bytes);
    });
    check(driver().cuMemcpyHtoDAsync(to, staging.memory.data(), bytes, stream()),
          "upload a weight");
    check(driver().cuEventRecord(staging.copied.get(), stream()), "upload a weight");
}

void Session::copy_beside(CUdeviceptr to, const void *from, size_t bytes) {
    check(driver().cuMemcpyHtoDAsync(to, from, bytes, side_stream_.get()), "send a step");
    check(driver().cuStreamSynchronize(side_stream_.get()), "send a step");
}

void Session::launch_untyped(const Kernel &kernel, const LaunchShape &shape, void *arguments) {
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
                                .hStream = stream(),
                                .attrs = attributes,
                                .numAttrs = count};
    check(driver().cuLaunchKernelEx(&config, kernel.function, &arguments, nullptr),
          "launch a kernel");
}

} // namespace backplane::cuda
