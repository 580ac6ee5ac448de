// Decides which of one layer's experts have the slots on a GPU, by their recent use.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backplane/graph.h"

namespace backplane {

class ExpertSlots {
public:
    struct Fill {
        uint32_t slot;
        uint32_t expert;
    };

    // At first, slot n has expert n.
    ExpertSlots(uint32_t expert_count, uint32_t slot_count);

    // Notes a use, and returns the expert's slot or BP_NONE.
    uint32_t use(uint32_t expert) {
        ++uses_[expert];
        return slots_[expert];
    }

    // Lets the uses so far count less. Call it for each token.
    void age();

    // Empties the slot that is used least, if an expert without one is used clearly more. That
    // expert has the slot from the next call of `finish_fill` on.
    std::optional<Fill> begin_fill();
    void finish_fill();

private:
    std::vector<float> uses_;     // by expert
    std::vector<uint32_t> slots_; // by expert
    std::optional<Fill> fill_;
};

} // namespace backplane
