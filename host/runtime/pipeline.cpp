#include "pipeline.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "log.hpp"
#include "placement_report.hpp"
#include "stream_threshold.hpp"

namespace backplane {

Pipeline::Pipeline(Placement placement, std::span<const WeightSource> sources,
                   std::vector<Device> devices, uint32_t threads)
    : placement_(std::move(placement)), devices_(std::move(devices)),
      residences_(placement_, sources, devices_, threads, files_), experts_(placement_.graph) {
    resident_ = load_routes(placement_.parts);
    streaming_ = load_routes(placement_.streaming_parts);
    load_cached_experts(false);
    if (!streaming_.empty() && placement_.stream_from == 0) {
        placement_.stream_from = measure_stream_threshold(
            placement_, devices_, [&](const Part &part) { return residences_.compile(part); });
    }
    finish_loading();
    if (placement_.with_expert_cache) {
        forecast_.emplace(placement_);
    }
}

void Pipeline::finish_loading() {
    files_.finish_loading();
    log_placement_details(placement_, devices_);
    residences_.log_loans();
}

// The CPU loads the experts that it is to take over first, so a failure there loses nothing.
// Another program may take the memory that the GPU frees, and the model then runs with what is
// left.
void Pipeline::begin_to_cache_experts() {
    forecast_.reset();
    Placement cached = *std::exchange(placement_.with_expert_cache, nullptr);
    try {
        for (const CachedExperts &experts : cached.cached_experts) {
            residences_.compile(cached.parts[experts.part]);
        }
    } catch (const DeviceError &error) {
        log_warning(fmt::format("{}; the model goes on without a cache of experts", error.what()));
        return;
    }

    resident_.clear();
    streaming_.clear();
    residences_.prepare_for(cached.graph, cached.parts);
    cached.stream_from = placement_.stream_from;
    cached.claims = std::move(placement_.claims);
    placement_ = std::move(cached);
    resident_ = load_routes(placement_.parts);
    try {
        streaming_ = load_routes(placement_.streaming_parts);
    } catch (const DeviceError &error) {
        if (error.status() != BP_OUT_OF_MEMORY) {
            throw;
        }
        log_warning(fmt::format("{}; the CPU reads prompts with its own weights", error.what()));
        placement_.streaming_parts.clear();
    }
    load_cached_experts(true);
    finish_loading();
    if (profile_) {
        start_profile(*profile_);
    }
    log_verbose(summary());
}

std::deque<Route> Pipeline::load_routes(std::span<Part> parts) {
    std::deque<Route> routes;
    while (!parts.empty()) {
        const auto count =
            static_cast<size_t>(std::ranges::count(parts, parts[0].subgraph, &Part::subgraph));
        routes.push_back(load_route(parts.first(count)));
        parts = parts.subspan(count);
    }
    return routes;
}

Route Pipeline::load_route(std::span<Part> parts) {
    std::vector<Program> programs;
    const auto cpu = static_cast<uint32_t>(devices_.size() - 1);
    for (Part &part : parts) {
        try {
            programs.push_back(residences_.compile(part));
        } catch (const DeviceError &error) {
            if (error.status() != BP_UNSUPPORTED || part.device == cpu ||
                !placement_.cpu_takes_refused_parts) {
                throw;
            }
            if (!std::exchange(has_warned_, true)) {
                log_warning(fmt::format("{}; {} takes that part", error.what(), devices_[cpu].id));
            }
            part.device = cpu;
            programs.push_back(residences_.compile(part));
        }
    }
    return {placement_.graph, parts, std::move(programs), experts_};
}

// Where a GPU refuses the slots, the CPU computes all of those experts. It also does where memory
// runs out under a model that has started, which can no longer be placed again.
void Pipeline::load_cached_experts(bool has_started) {
    std::vector<CachedExperts> &plans = placement_.cached_experts;
    for (auto plan = plans.begin(); plan != plans.end();) {
        const uint32_t gpu = plan->hits.device;
        try {
            std::vector<bp_weight *> slots;
            slots.reserve(plan->weights.size());
            for (const auto &[experts, own] : plan->weights) {
                slots.push_back(residences_.make_slots(gpu, experts, own, plan->slot_count));
            }
            experts_.add_layer(*plan, placement_.parts[plan->part], residences_.session(gpu),
                               std::move(slots), residences_.compile(plan->hits),
                               residences_.compile(plan->misses));
            ++plan;
        } catch (const DeviceError &error) {
            if (error.status() != BP_UNSUPPORTED &&
                !(has_started && error.status() == BP_OUT_OF_MEMORY)) {
                throw;
            }
            log_verbose(fmt::format("{}; that layer has no cache of experts", error.what()));
            plan = plans.erase(plan);
        }
    }
}

Capacity Pipeline::capacity() const {
    const std::vector<Part> &parts = placement_.parts;
    const bool is_on_one_device = std::ranges::all_of(
        parts, [&](const Part &part) { return part.device == parts[0].device; });
    return {.context = placement_.context,
            .limits = placement_.graph.limits,
            .page_counts = placement_.page_counts,
            .history_pages = placement_.history_pages,
            .can_run_ahead = is_on_one_device && !devices_[parts[0].device].is_cpu(),
            .samples = !parts.empty() && parts.back().nodes.back().op == BP_OP_SAMPLE};
}

std::vector<std::string> Pipeline::device_ids() const {
    std::vector<std::string> ids;
    for (uint32_t index = 0; index < devices_.size(); ++index) {
        if (std::ranges::count(placement_.parts, index, &Part::device) != 0 ||
            (index == placement_.streaming_device && has_streamed_)) {
            ids.push_back(devices_[index].id);
        }
    }
    return ids;
}

std::string Pipeline::summary() const {
    return placement_line(placement_, devices_);
}

void Pipeline::copy_page(uint32_t group, uint32_t from, uint32_t to) {
    residences_.copy_page(group, from, to);
}

// Only the CPU's caches take their memory as they fill.
bool Pipeline::can_touch_new_pages() const {
    return !residences_.cpu_has_caches() || !is_overdrawn(devices_.back());
}

void Pipeline::start_profile(Profile &profile) {
    for (std::deque<Route> *routes : {&resident_, &streaming_}) {
        for (Route &route : *routes) {
            route.start_profile(profile);
        }
    }
    experts_.start_profile(profile);
    profile_ = &profile;
}

void Pipeline::submit(uint32_t subgraph, const bp_step &step) {
    files_.check();
    if (const auto hit_rate = forecast_ ? forecast_->verdict() : std::nullopt;
        hit_rate && in_flight_.empty()) {
        log_verbose(fmt::format("a cache of experts would hit {:.0f}% of their uses, and pay",
                                100 * *hit_rate));
        begin_to_cache_experts();
    }
    submitted_ = std::chrono::steady_clock::now();
    const bool streams = !streaming_.empty() && step.token_count >= placement_.stream_from;
    Route &route = (streams ? streaming_ : resident_).at(subgraph);
    route.submit(step, forecast_ ? &*forecast_ : nullptr);
    in_flight_.push(&route);
    has_streamed_ |= streams;
}

void Pipeline::wait() {
    Route &route = *in_flight_.front();
    in_flight_.pop();
    route.wait();
    if (forecast_) {
        const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - submitted_;
        forecast_->note_step(taken.count());
    }
    files_.check();
}

} // namespace backplane
