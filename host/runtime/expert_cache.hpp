// Runs the layers whose experts the CPU holds and a GPU caches. The GPU computes the uses of cached
// experts while the CPU computes the others, and the host adds them up.
#pragma once

#include <deque>
#include <map>

#include "executor.hpp"
#include "expert_parts.hpp"
#include "expert_slots.hpp"
#include "plain_step.hpp"

namespace backplane {

class ExpertCache {
public:
    explicit ExpertCache(const Graph &graph) : graph_(graph) {}

    // `slots` has the handles of the plan's weights with slots. This starts to fill them.
    void add_layer(const CachedExperts &plan, const Part &whole, const Session &gpu,
                   std::vector<bp_weight *> slots, Program hits, Program misses);

    // Call this before each step. It replaces some experts, beside that step.
    void turn_over();

    // Computes a part's step to its end. Returns false instead if the part's own program is to do
    // that: it has no cache, nothing hits, or the step is too long.
    bool run(const Part &part, const bp_step &step);

    void start_profile(Profile &profile);
    const ExpertCounts &counts() const { return counts_; }

private:
    struct Layer {
        const CachedExperts &plan;
        const Session &gpu;
        std::vector<bp_weight *> slot_weights;
        uint64_t expert_bytes;
        ExpertSlots slots;
        Program hits;
        Program misses;

        void add_fills(ExpertSlots::Fill fill, std::vector<bp_slot_fill> &fills) const;
    };

    // The uses of experts that one device gets in a step.
    struct Side {
        std::vector<uint32_t> tokens;
        std::vector<float> routing; // an expert or a slot, and a share
        std::vector<float> rows;
        std::vector<float> results;
    };

    void submit(Side &side, const Part &part, Program &program, const float *rows);
    void wait(const Part &part, Program &program);
    void count(const ExpertCounts &added);

    const Graph &graph_;
    std::deque<Layer> layers_;
    std::map<const Part *, Layer *> by_part_;

    // The next fills of each GPU whose last call has started some, or that is to start some.
    std::map<const Session *, std::vector<bp_slot_fill>> fills_;
    size_t next_layer_ = 0; // to get a fill

    PlainStep steps_{max_expert_uses};
    Side hits_;
    Side misses_;
    ExpertCounts counts_;
    Profile *profile_ = nullptr;
};

} // namespace backplane
