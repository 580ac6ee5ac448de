#include "expert_cache.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "backplane/helpers.h"
#include "profile.hpp"

namespace backplane {
namespace {

// The fills beside one step end at this size, which even a slow bus moves well within the step.
constexpr uint64_t max_filled_bytes = 64 << 20;

} // namespace

void ExpertCache::Layer::add_fills(ExpertSlots::Fill fill, std::vector<bp_slot_fill> &fills) const {
    for (bp_weight *weight : slot_weights) {
        fills.push_back({weight, fill.slot, fill.expert});
    }
}

void ExpertCache::add_layer(const CachedExperts &plan, const Part &whole, const Session &gpu,
                            std::vector<bp_weight *> slots, Program hits, Program misses) {
    uint64_t bytes = 0;
    for (const auto &weights : plan.weights) {
        bytes += bp_weight_bytes(&graph_.weights[weights.first]) / plan.expert_count;
    }
    Layer &layer = layers_.emplace_back(Layer{plan, gpu, std::move(slots), bytes,
                                              ExpertSlots(plan.expert_count, plan.slot_count),
                                              std::move(hits), std::move(misses)});
    by_part_[&whole] = &layer;

    std::vector<bp_slot_fill> fills;
    for (uint32_t slot = 0; slot < plan.slot_count; ++slot) {
        layer.add_fills({slot, slot}, fills);
    }
    gpu.fill_slots(fills);
    fills_.try_emplace(&gpu);
}

void ExpertCache::turn_over() {
    for (Layer &layer : layers_) {
        layer.slots.finish_fill();
    }
    uint64_t bytes = 0;
    ExpertCounts added;
    for (size_t turn = 0; turn < layers_.size() && bytes < max_filled_bytes; ++turn) {
        Layer &layer = layers_[next_layer_++ % layers_.size()];
        if (const std::optional<ExpertSlots::Fill> fill = layer.slots.begin_fill()) {
            layer.add_fills(*fill, fills_[&layer.gpu]);
            bytes += layer.expert_bytes;
            ++added.fills;
        }
    }
    count(added);

    for (auto entry = fills_.begin(); entry != fills_.end();) {
        const std::vector<bp_slot_fill> fills = std::exchange(entry->second, {});
        entry->first->fill_slots(fills);
        entry = fills.empty() ? fills_.erase(entry) : std::next(entry);
    }
}

bool ExpertCache::run(const Part &part, const bp_step &step) {
    const auto found = by_part_.find(&part);
    if (found == by_part_.end()) {
        return false;
    }
    Layer &layer = *found->second;
    const CachedExperts &plan = layer.plan;
    const bp_value &shape = graph_.values[part.inputs[1 - plan.rows_port]];
    const uint32_t tokens = bp_row_count(&shape, &step);
    const uint32_t chosen = shape.width / 2;

    for (Side *side : {&hits_, &misses_}) {
        side->tokens.clear();
        side->routing.clear();
    }
    for (uint32_t token = 0; token < tokens; ++token) {
        const float *routing = step.inputs[1 - plan.rows_port] + size_t{token} * shape.width;
        layer.slots.age();
        for (uint32_t choice = 0; choice < chosen; ++choice) {
            const auto expert =
                std::min(static_cast<uint32_t>(routing[choice]), plan.expert_count - 1);
            const uint32_t slot = layer.slots.use(expert);
            Side &side = slot == BP_NONE ? misses_ : hits_;
            side.tokens.push_back(token);
            side.routing.push_back(static_cast<float>(slot == BP_NONE ? expert : slot));
            side.routing.push_back(routing[chosen + choice]);
        }
    }
    const uint64_t uses = uint64_t{tokens} * chosen;
    if (hits_.tokens.empty() || uses > max_expert_uses) {
        count({.misses = uses});
        return false;
    }
    count({.hits = hits_.tokens.size(), .misses = misses_.tokens.size()});

    submit(hits_, plan.hits, layer.hits, step.inputs[plan.rows_port]);
    if (!misses_.tokens.empty()) {
        submit(misses_, plan.misses, layer.misses, step.inputs[plan.rows_port]);
        wait(plan.misses, layer.misses);
    }
    wait(plan.hits, layer.hits);

    const size_t width = graph_.values[part.outputs[0]].width;
    std::fill_n(step.outputs[0], tokens * width, 0.0F);
    for (const Side *side : {&hits_, &misses_}) {
        for (size_t use = 0; use < side->tokens.size(); ++use) {
            float *sums = step.outputs[0] + side->tokens[use] * width;
            std::transform(sums, sums + width, &side->results[use * width], sums, std::plus());
        }
    }
    return true;
}

void ExpertCache::submit(Side &side, const Part &part, Program &program, const float *rows) {
    const auto uses = static_cast<uint32_t>(side.tokens.size());
    const size_t width = graph_.values[part.inputs[0]].width;
    side.rows.clear();
    for (const uint32_t token : side.tokens) {
        side.rows.insert(side.rows.end(), rows + token * width, rows + (token + 1) * width);
    }
    side.results.resize(
        std::max(side.results.size(), size_t{uses} * graph_.values[part.outputs[0]].width));
    if (profile_) {
        profile_->note_submit(part);
    }
    const float *const inputs[] = {side.rows.data(), side.routing.data()};
    program.submit(steps_.make(uses, inputs, side.results.data(), uses));
}

void ExpertCache::wait(const Part &part, Program &program) {
    program.wait();
    if (profile_) {
        profile_->note_wait(part, program.spans());
    }
}

void ExpertCache::count(const ExpertCounts &added) {
    counts_ += added;
    if (profile_) {
        profile_->note_experts(added);
    }
}

void ExpertCache::start_profile(Profile &profile) {
    for (Layer &layer : layers_) {
        layer.hits.start_profile();
        layer.misses.start_profile();
    }
    profile_ = &profile;
}

} // namespace backplane
