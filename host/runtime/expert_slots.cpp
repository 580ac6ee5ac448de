#include "expert_slots.hpp"

#include <cmath>
#include <numeric>
#include <utility>

namespace backplane {
namespace {

// A use counts half after so many tokens.
constexpr float half_life = 32;

// Uploading an expert costs more than computing it once. So it must lead by this many standard
// deviations, which chance seldom gives: under random routing the slots are hardly ever refilled.
constexpr float least_lead = 2.5F;

} // namespace

ExpertSlots::ExpertSlots(uint32_t expert_count, uint32_t slot_count)
    : uses_(expert_count), slots_(expert_count, BP_NONE) {
    std::iota(slots_.begin(), slots_.begin() + slot_count, 0);
}

void ExpertSlots::age() {
    constexpr float forgotten = 1e-6F; // far above the subnormal numbers, which are slow
    const float factor = std::exp2(-1 / half_life);
    for (float &uses : uses_) {
        uses = uses > forgotten ? uses * factor : 0;
    }
}

std::optional<ExpertSlots::Fill> ExpertSlots::begin_fill() {
    uint32_t best = BP_NONE;  // of the experts without a slot
    uint32_t worst = BP_NONE; // of the others
    for (uint32_t expert = 0; expert < uses_.size(); ++expert) {
        if (slots_[expert] == BP_NONE) {
            best = best == BP_NONE || uses_[expert] > uses_[best] ? expert : best;
        } else {
            worst = worst == BP_NONE || uses_[expert] < uses_[worst] ? expert : worst;
        }
    }

    // A count that fades has half of its mean as its variance.
    if (fill_ || best == BP_NONE || worst == BP_NONE ||
        uses_[best] - uses_[worst] <= least_lead * std::sqrt((uses_[best] + uses_[worst]) / 2)) {
        return std::nullopt;
    }
    fill_ = Fill{std::exchange(slots_[worst], BP_NONE), best};
    return fill_;
}

void ExpertSlots::finish_fill() {
    if (const std::optional<Fill> fill = std::exchange(fill_, std::nullopt)) {
        slots_[fill->expert] = fill->slot;
    }
}

} // namespace backplane
