// A placed model, loaded on its devices.
#pragma once

#include <chrono>
#include <deque>
#include <queue>

#include "cache_forecast.hpp"
#include "executor.hpp"
#include "expert_cache.hpp"
#include "residences.hpp"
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
    ExpertCounts expert_counts() const override { return experts_.counts(); }
    void start_profile(Profile &profile) override;

    // Changes to the placement's alternative with a cache of experts, which it must have. No step
    // may be in flight. `submit` calls this once the forecast says so.
    void begin_to_cache_experts();

private:
    std::deque<Route> load_routes(std::span<Part> parts);
    Route load_route(std::span<Part> parts);
    void load_cached_experts(bool has_started);
    void finish_loading();

    Placement placement_;
    std::vector<Device> devices_;
    FileWatch files_;
    Residences residences_;
    ExpertCache experts_;
    std::deque<Route> resident_;            // by subgraph
    std::deque<Route> streaming_;           // by subgraph, or empty
    std::optional<CacheForecast> forecast_; // while a cache of experts is an alternative
    std::chrono::steady_clock::time_point submitted_;
    Profile *profile_ = nullptr;
    std::queue<Route *> in_flight_;
    bool has_streamed_ = false;
    bool has_warned_ = false;
};

} // namespace backplane
