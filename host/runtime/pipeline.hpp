// A placed model, loaded on its devices.
#pragma once

#include <deque>
#include <optional>
#include <queue>

#include "executor.hpp"
#include "file_watch.hpp"
#include "placement.hpp"
#include "route.hpp"

namespace backplane {

class Pipeline final : public Executor {
public:
    // A part that its device refuses to compile goes to the CPU, which is the last device.
    Pipeline(Placement placement, std::span<const WeightSource> sources,
             std::vector<Device> devices, uint32_t threads);

    Capacity capacity() const override;

    // Takes the route that suits the step's size.
    void submit(uint32_t subgraph, const bp_step &step) override;
    void wait() override;
    void sample(std::span<const bp_sampling> rows) override { in_flight_.back()->sample(rows); }

    void copy_page(uint32_t group, uint32_t from, uint32_t to) override;
    bool can_touch_new_pages() const override;
    std::vector<std::string> device_ids() const override;
    std::string summary() const override;
    void start_profile(Profile &profile) override;

private:
    // What one device holds. The lists run parallel to the graph's tables.
    struct Residence {
        std::shared_ptr<Session> session;
        std::vector<std::optional<Weight>> weights;
        std::vector<std::optional<Cache>> caches;
    };

    Program load(const Part &part, std::span<const WeightSource> sources, const Device &device,
                 uint32_t threads);
    void require_unplaced(uint32_t cache, const Device &device) const;
    std::deque<Route> load_routes(std::span<Part> parts, std::span<const WeightSource> sources,
                                  uint32_t threads);
    Route load_route(std::span<Part> parts, std::span<const WeightSource> sources,
                     uint32_t threads);
    bool runs_a_part(uint32_t device) const;

    Placement placement_;
    std::vector<Device> devices_;
    std::vector<Residence> residences_; // by device
    std::deque<Route> resident_;        // by subgraph
    std::deque<Route> streaming_;       // by subgraph, or empty
    FileWatch files_;
    std::queue<Route *> in_flight_;
    bool has_streamed_ = false;
    bool has_warned_ = false;
};

} // namespace backplane
