// Watches a fixed split at work, and tells whether a cache of experts would be faster.
#pragma once

#include <map>

#include "expert_slots.hpp"
#include "placement.hpp"

namespace backplane {

class CacheForecast {
public:
    // `fixed` has an alternative with a cache of experts.
    explicit CacheForecast(const Placement &fixed);

    // Call the first for each part of a step but the last, and the second once the step has ended.
    // Only steps of one token for each sequence count.
    void note_part(const Part &part, const bp_step &step, double seconds);
    void note_step(double seconds);

    // Returns the hit rate that the cache would have had lately, if that makes it clearly faster.
    std::optional<double> verdict() const { return verdict_; }

private:
    struct Layer {
        uint32_t routing_port;
        bp_value routing;
        uint32_t expert_count;
        ExpertSlots slots;
    };

    struct Window {
        uint32_t steps = 0;
        uint64_t uses = 0;
        uint64_t hits = 0;
        double seconds = 0;
        double expert_seconds = 0; // of the CPU, among those
    };

    std::map<const Part *, Layer> layers_;
    double all_layers_;
    double cached_layers_;
    bool step_counts_ = false;
    Window window_;
    std::optional<double> verdict_;
};

} // namespace backplane
