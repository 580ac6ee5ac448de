#include "lanes.hpp"

namespace backplane::cuda {
namespace {

constexpr const char *kUploadAction = "upload a weight";

// Repacking goes before the blocks of a long matmul, or the bus would stand idle behind it.
constexpr int kLanePriority = -1;

} // namespace

Lanes::Lane::Lane(const Context &context, const plugin::Readers &readers)
    : context_(context), readers_(readers), stream_(make_stream(context, kLanePriority)),
      staged_(make_event(context)) {}

const DeviceMemory &Lanes::Lane::landing(size_t bytes) {
    if (bytes > landing_.size()) {
        check(context_.driver().cuStreamSynchronize(stream()), kUploadAction);
        landing_ = DeviceMemory(context_, std::max(bytes, kRunBytes));
    }
    return landing_;
}

void Lanes::Lane::copy(CUdeviceptr to, const void *from, size_t bytes) const {
    check(context_.driver().cuMemcpyHtoDAsync(to, from, bytes, stream()), kUploadAction);
}

void Lanes::Lane::read(CUdeviceptr to, const bp_weight_source &source, size_t row_bytes,
                       size_t first_row, size_t rows) {
    check(context_.driver().cuEventSynchronize(staged_.get()), kUploadAction);
    std::byte *buffer = staging_.reserve(context_, rows * row_bytes);
    readers_.share(rows, row_bytes, [&](size_t row, size_t count) {
        plugin::read_weight(source, (first_row + row) * row_bytes, count * row_bytes,
                            buffer + row * row_bytes);
    });
    copy(to, buffer, rows * row_bytes);
    check(context_.driver().cuEventRecord(staged_.get(), stream()), kUploadAction);
}

Lanes::Lanes(const Context &context, CUstream main, const bp_session_options &options)
    : context_(context), main_(main), readers_(options), main_reached_(make_event(context)) {
    for (size_t lane = 0; lane < kCount; ++lane) {
        lanes_.emplace_back(context, readers_);
    }
}

void Lanes::follow_main() const {
    check(context_.driver().cuEventRecord(main_reached_.get(), main_), kUploadAction);
    for (const Lane &lane : lanes_) {
        check(context_.driver().cuStreamWaitEvent(lane.stream(), main_reached_.get(), 0),
              kUploadAction);
    }
}

void Lanes::set(Mark &mark) const {
    for (size_t lane = 0; lane < kCount; ++lane) {
        if (!mark[lane]) {
            mark[lane] = make_event(context_);
        }
        check(context_.driver().cuEventRecord(mark[lane].get(), lanes_[lane].stream()),
              kUploadAction);
    }
}

void Lanes::await(const Mark &mark) const {
    for (const Owned<CUevent> &event : mark) {
        check(context_.driver().cuStreamWaitEvent(main_, event.get(), 0), kUploadAction);
    }
}

void Lanes::join() {
    set(joined_);
    await(joined_);
}

void Lanes::drain() const noexcept {
    for (const Lane &lane : lanes_) {
        context_.driver().cuStreamSynchronize(lane.stream());
    }
}

} // namespace backplane::cuda
