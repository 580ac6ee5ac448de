// A placed model, loaded on its devices.
#pragma once

#include <optional>
#include <queue>

#include "placement.hpp"
#include "route.hpp"

namespace backplane {

class Pipeline {
public:
    // A part that its device refuses to compile goes to the CPU, which is the last device.
    Pipeline(Placement placement, std::span<const WeightSource> sources,
             std::span<const Device> devices, uint32_t threads);

    Pipeline(const Pipeline &) = delete;
    Pipeline &operator=(const Pipeline &) = delete;

    const Placement &placement() const { return placement_; }

    // Whether any step has taken the placement's streaming parts.
    bool has_streamed() const { return has_streamed_; }

    // As in Route, by the one that suits the step's size.
    void submit(const bp_step &step);
    void wait();

    // In every cache of a page group, after the steps submitted so far.
    void copy_page(uint32_t group, uint32_t from, uint32_t to);

    void start_profile(Profile &profile);

private:
    // What one device holds. The lists run parallel to the graph's tables.
    struct Residence {
        std::optional<Session> session;
        std::vector<std::optional<Weight>> weights;
        std::vector<std::optional<Cache>> caches;
    };

    Program load(const Part &part, std::span<const WeightSource> sources, const Device &device,
                 uint32_t threads);
    void require_unplaced(uint32_t cache, const Device &device) const;
    Route load_route(std::vector<Part> &parts, std::span<const WeightSource> sources,
                     std::span<const Device> devices, uint32_t threads);

    Placement placement_;
    std::vector<Residence> residences_; // by device
    std::optional<Route> resident_;
    std::optional<Route> streaming_;
    std::queue<Route *> in_flight_;
    bool has_streamed_ = false;
};

} // namespace backplane
