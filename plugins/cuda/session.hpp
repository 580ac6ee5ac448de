// One stream on a card, with the scratch memory and the lanes for uploads that its programs share.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>

#include "card.hpp"
#include "lanes.hpp"

namespace backplane::cuda {

using plugin::divide_up;
using plugin::round_up;

struct LaunchShape {
    std::array<uint32_t, 3> grid;
    uint32_t threads;
    uint32_t shared_bytes = 0;
    bool is_paired = false; // in clusters of two blocks along the grid's second dimension
};

// The host's side of a step that is under way.
struct Flight {
    // An output, in pinned memory and where the host wants it.
    struct Delivery {
        uint32_t value;
        float *pinned;
        std::span<float> to;
    };

    PinnedMemory arrays;
    PinnedMemory inputs;
    PinnedMemory outputs;
    PinnedMemory sampling; // the parameters of BP_OP_SAMPLE
    DeviceMemory sampling_on_card;
    std::vector<Delivery> deliveries;
    Owned<CUevent> done;
};

// Its methods are called inside a Scope of its context.
class Session {
public:
    // bp_device.context is the Card.
    Session(const bp_device &device, const bp_session_options &options);
    ~Session() { drain(); }
    Session(const Session &) = delete;
    Session &operator=(const Session &) = delete;

    Card &card() const { return card_; }
    const Context &context() const { return card_.context(); }
    const Driver &driver() const { return context().driver(); }
    CUstream stream() const { return stream_.get(); }

    // Lets all queued work end, and ignores its errors. Needs no Scope.
    void drain() const noexcept;

    DeviceMemory allocate_zeros(size_t bytes);

    // It may move as it grows, and holds nothing from one step to the next.
    void reserve_scratch(size_t bytes);
    const DeviceMemory &scratch() const { return scratch_; }

    // Does nothing for an empty grid.
    template <class Arguments>
    void launch(const Kernel &kernel, const LaunchShape &shape, Arguments arguments) {
        launch_untyped(stream(), kernel, shape, &arguments);
    }

    template <class Arguments>
    void launch_on(CUstream queue, const Kernel &kernel, const LaunchShape &shape,
                   Arguments arguments) {
        launch_untyped(queue, kernel, shape, &arguments);
    }

    Lanes &lanes() { return *lanes_; }

    // Returns room for streamed matrices, which programs share where it is large enough.
    std::shared_ptr<const DeviceMemory> ring(size_t bytes);

    // Later steps wait for the fills of slots up to the last mark. Both need no Scope.
    void mark_fills();
    void await_fills();

    // Copies from pinned memory beside the queued work, and returns once the bytes have arrived.
    void copy_beside(CUdeviceptr to, const void *from, size_t bytes);

    // Flights are used again, by any program, since pinning memory is slow.
    Flight take_flight();
    void return_flight(Flight flight) { idle_flights_.push_back(std::move(flight)); }

private:
    void launch_untyped(CUstream queue, const Kernel &kernel, const LaunchShape &shape,
                        void *arguments);

    Card &card_;
    Owned<CUstream> stream_;
    Owned<CUstream> side_stream_;
    DeviceMemory scratch_;
    std::vector<Flight> idle_flights_;
    std::optional<Lanes> lanes_; // always there; it is made inside a Scope
    std::weak_ptr<const DeviceMemory> ring_;
    Lanes::Mark fills_;
    bool has_fills_ = false;
};

} // namespace backplane::cuda
