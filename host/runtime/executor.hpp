// An executor computes an engine's steps, on the devices of this process or in a chain of
// processes.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph.hpp"

namespace backplane {

class Profile;

struct Capacity {
    uint32_t context = 0;
    GraphLimits limits;
    std::vector<uint32_t> page_counts; // by page group
    uint32_t history_pages = 0;        // of those for states

    uint32_t stages = 1;        // how many steps can be worked on at the same time
    bool can_run_ahead = false; // whether a token may be BP_PREVIOUS_CHOICE, and that pays
    bool samples = false;       // whether steps end with BP_OP_SAMPLE
};

// Counts the uses of experts in the layers that have a cache of them.
struct ExpertCounts {
    uint64_t hits = 0;
    uint64_t misses = 0;
    uint64_t fills = 0; // experts that took another's place

    double hit_rate() const {
        return static_cast<double>(hits) / static_cast<double>(hits + misses);
    }

    ExpertCounts &operator+=(const ExpertCounts &other) {
        return *this = {hits + other.hits, misses + other.misses, fills + other.fills};
    }

    ExpertCounts since(const ExpertCounts &earlier) const {
        return {hits - earlier.hits, misses - earlier.misses, fills - earlier.fills};
    }
};

class Executor {
public:
    Executor() = default;
    Executor(const Executor &) = delete;
    Executor &operator=(const Executor &) = delete;
    virtual ~Executor() = default;

    virtual Capacity capacity() const = 0;

    // Steps end in their order. Two may be in flight, or one for each stage if that is more.
    // A step has the ports of its subgraph.
    virtual void submit(uint32_t subgraph, const bp_step &step) = 0;
    virtual void wait() = 0;

    // Completes the step that was submitted last, as bp_plugin.sample does. It is called only if
    // the capacity says that steps sample.
    virtual void sample(std::span<const bp_sampling> /*rows*/) {}

    // Copies the page in every cache of the group, after the steps submitted so far.
    virtual void copy_page(uint32_t group, uint32_t from, uint32_t to) = 0;

    // Returns whether there is memory now for cache pages that have never been used.
    virtual bool can_touch_new_pages() const { return true; }

    // Returns the ids of the devices that run any node.
    virtual std::vector<std::string> device_ids() const = 0;

    // Returns one line with the devices and their layers.
    virtual std::string summary() const = 0;

    virtual ExpertCounts expert_counts() const { return {}; }

    // Tells `profile` of all later steps. None may be in flight.
    virtual void start_profile(Profile &profile) = 0;
};

} // namespace backplane
