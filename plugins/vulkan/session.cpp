#include "session.hpp"

#include <utility>

#include "backplane/codebooks.hpp"
#include "shader_arguments.hpp"

namespace backplane::vulkan {

Card::Opened &Card::open() {
    const std::lock_guard lock(mutex_);
    if (!opened_) {
        opened_ = std::make_unique<Opened>(hardware, settings);
    }
    return *opened_;
}

Session::Session(const bp_device &device, const bp_session_options &options)
    : card_(*static_cast<Card *>(device.context)), opened_(card_.open()), readers_(options),
      errands_{{{gpu(), opened_.pipelines}, {gpu(), opened_.pipelines}}} {}

Session::~Session() {
    gpu().drain();
    opened_.pipelines.save();
}

void Session::reserve_scratch(size_t bytes) {
    if (bytes > scratch_.size()) {
        gpu().drain();

        // The old goes first, so that the GPU never has both. Earlier programs need it back.
        const size_t before = std::exchange(scratch_, Buffer()).size();
        try {
            scratch_ = Buffer(gpu(), bytes, Buffer::Place::kDevice);
        } catch (const plugin::Failure &) {
            scratch_ = before != 0 ? Buffer(gpu(), before, Buffer::Place::kDevice) : Buffer();
            throw;
        }
    }
}

Buffer Session::load(size_t count, size_t item_bytes, const Uploads::Fill &fill) {
    if (card_.hardware.shares_memory()) {
        Buffer buffer(gpu(), count * item_bytes, Buffer::Place::kShared);
        fill(0, count, buffer.mapping());
        return buffer;
    }
    Buffer buffer;
    const size_t run = std::max<size_t>(1, kUploadBytes / item_bytes);
    try {
        buffer = Buffer(gpu(), count * item_bytes, Buffer::Place::kDevice);
        for (size_t first = 0; first < count; first += run) {
            const size_t items = std::min(run, count - first);
            Flight &flight = errand();
            flight.begin(items * item_bytes);
            fill(first, items, flight.uploads());
            flight.upload(0, buffer, first * item_bytes, items * item_bytes);
            flight.submit();
        }
    } catch (...) {
        gpu().drain(); // copies into this buffer or its siblings may be under way
        throw;
    }
    return buffer;
}

VkDeviceAddress Session::codebooks() {
    if (codebooks_.size() == 0) {
        std::vector<uint32_t> words((BP_TYPE_IQ1_M + 1 - BP_TYPE_IQ2_XXS) * kCodebookWords);
#define BP_ROW(TYPE, ...)                                                                          \
    std::ranges::copy(formats::Codebook<BP_TYPE_##TYPE>::kEntries,                                 \
                      &words.at((BP_TYPE_##TYPE - BP_TYPE_IQ2_XXS) * kCodebookWords));
        BP_CODEBOOK_FORMATS(BP_ROW)
#undef BP_ROW
        const std::span bytes = std::as_bytes(std::span(words));
        codebooks_ = load(1, bytes.size(),
                          [&](size_t, size_t, std::byte *to) { std::ranges::copy(bytes, to); });
    }
    return codebooks_.address();
}

std::shared_ptr<const Buffer> Session::ring(size_t bytes) {
    std::shared_ptr<const Buffer> buffer = bytes != 0 ? ring_.lock() : nullptr;
    if (bytes > (buffer ? buffer->size() : 0)) {
        buffer = std::make_shared<Buffer>(gpu(), bytes, Buffer::Place::kRefilled);
        ring_ = buffer;
    }
    return buffer;
}

void Session::await_fills() {
    if (const std::optional<Timeline> fills = std::exchange(fills_, std::nullopt)) {
        Flight &flight = errand();
        flight.begin();
        flight.await(*fills);
        flight.submit();
    }
}

std::unique_ptr<Flight> Session::take_flight() {
    if (idle_flights_.empty()) {
        return std::make_unique<Flight>(gpu(), opened_.pipelines);
    }
    std::unique_ptr<Flight> flight = std::move(idle_flights_.back());
    idle_flights_.pop_back();
    return flight;
}

} // namespace backplane::vulkan
