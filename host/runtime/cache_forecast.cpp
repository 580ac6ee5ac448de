#include "cache_forecast.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backplane/helpers.h"
#include "expert_parts.hpp"

namespace backplane {
namespace {

constexpr uint32_t window_steps = 128;

// The change holds a step up for seconds, and is for good, so it must promise this share of the
// time at most.
constexpr double worthwhile_time = 0.9;

} // namespace

CacheForecast::CacheForecast(const Placement &fixed)
    : all_layers_(std::reduce(fixed.layer_counts.begin(), fixed.layer_counts.end())),
      cached_layers_(static_cast<double>(fixed.with_expert_cache->cached_experts.size())) {
    const uint32_t slot_count = fixed.with_expert_cache->cached_experts.front().slot_count;
    for (const Part &part : fixed.parts) {
        if (part.subgraph != 0 || !has_only_experts(part)) {
            continue;
        }
        const bp_node &first = part.nodes.front();
        const uint32_t experts = fixed.graph.weights[first.weights[0]].depth;
        layers_.emplace(&part, Layer{part.inputs[0] == first.inputs[1] ? 0U : 1U,
                                     fixed.graph.values[first.inputs[1]], experts,
                                     ExpertSlots(experts, std::min(slot_count, experts))});
    }
}

void CacheForecast::note_part(const Part &part, const bp_step &step, double seconds) {
    const auto found = layers_.find(&part);
    if (found == layers_.end() || step.token_count != step.sequence_count) {
        return;
    }
    Layer &layer = found->second;
    layer.slots.finish_fill();
    layer.slots.begin_fill();
    for (size_t row = 0; row < bp_row_count(&layer.routing, &step); ++row) {
        const float *routing = step.inputs[layer.routing_port] + row * layer.routing.width;
        layer.slots.age();
        for (uint32_t choice = 0; choice < layer.routing.width / 2; ++choice) {
            const auto expert = static_cast<uint32_t>(routing[choice]);
            window_.hits += layer.slots.use(std::min(expert, layer.expert_count - 1)) != BP_NONE;
            ++window_.uses;
        }
    }
    window_.expert_seconds += seconds;
    step_counts_ = true;
}

// What is not the CPU's experts is the GPU's work and the trips, and a trip is taken to cost one
// layer's share of that. With the cache more layers make a trip, and each makes one more for its
// hits. So where only chance hits, the cache never wins.
void CacheForecast::note_step(double seconds) {
    if (!std::exchange(step_counts_, false)) {
        return;
    }
    window_.seconds += seconds;
    if (++window_.steps < window_steps) {
        return;
    }
    const Window window = std::exchange(window_, {});
    const auto split_layers = static_cast<double>(layers_.size());
    const double hit_rate = static_cast<double>(window.hits) / static_cast<double>(window.uses);
    const double others = window.seconds - window.expert_seconds;
    const double trips = (2 * cached_layers_ - split_layers) * others / all_layers_;
    const double misses = cached_layers_ * (1 - hit_rate) * window.expert_seconds / split_layers;
    if (others + trips + misses < worthwhile_time * window.seconds) {
        verdict_ = hit_rate;
    }
}

} // namespace backplane
