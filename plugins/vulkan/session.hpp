// What the programs of one session share: scratch memory, staging buffers and flights.
#pragma once

#include <optional>

#include "backplane/staging.hpp"
#include "uploads.hpp"

namespace backplane::vulkan {

// What bp_device.context points to. The device is opened for its first session, so that listing
// it is quick, and stays open with its pipelines for later ones.
class Card {
public:
    Card(Hardware found, const Settings &chosen) : hardware(std::move(found)), settings(chosen) {}

    struct Opened {
        Opened(const Hardware &hardware, const Settings &settings)
            : gpu(hardware, settings.host), pipelines(gpu, settings.cache_directory) {}

        Gpu gpu;
        Pipelines pipelines;
    };

    Opened &open();

    const Hardware hardware;
    const Settings &settings;

private:
    std::mutex mutex_;
    std::unique_ptr<Opened> opened_;
};

class Session {
public:
    Session(const bp_device &device, const bp_session_options &options);
    ~Session();
    Session(const Session &) = delete;
    Session &operator=(const Session &) = delete;

    const Card &card() const { return card_; }
    Gpu &gpu() const { return opened_.gpu; }
    const plugin::Readers &readers() const { return readers_; }

    // It may move as it grows, and holds nothing from one step to the next.
    void reserve_scratch(size_t bytes);
    const Buffer &scratch() const { return scratch_; }

    // A buffer of `count` items, which `fill` writes, some at a time, straight into the device's
    // memory or into a staging buffer. There are two of those, so that filling overlaps copying.
    static constexpr size_t kUploadBytes = Uploads::kStagedBytes;
    Buffer load(size_t count, size_t item_bytes, const Uploads::Fill &fill);

    // For weights that go up beside steps.
    Uploads &uploads() { return uploads_ ? *uploads_ : uploads_.emplace(gpu()); }

    // Returns room for streamed matrices, which programs share where it is large enough.
    std::shared_ptr<const Buffer> ring(size_t bytes);

    // Later steps wait for the fills of slots up to the last mark.
    void mark_fills() { fills_ = uploads().mark(); }
    void await_fills();

    // Uploads the codebooks of all weight types, the first time.
    VkDeviceAddress codebooks();

    // For commands that belong to no step. Call begin and submit on it.
    Flight &errand() { return errands_[errands_begun_++ % 2]; }

    // Flights are used again, by any program.
    std::unique_ptr<Flight> take_flight();
    void return_flight(std::unique_ptr<Flight> flight) {
        idle_flights_.push_back(std::move(flight));
    }

private:
    Card &card_;
    Card::Opened &opened_;
    plugin::Readers readers_;
    Buffer scratch_;
    Buffer codebooks_;
    std::optional<Uploads> uploads_;
    std::weak_ptr<const Buffer> ring_;
    std::optional<Timeline> fills_;
    std::array<Flight, 2> errands_;
    size_t errands_begun_ = 0;
    std::vector<std::unique_ptr<Flight>> idle_flights_;
};

} // namespace backplane::vulkan
