// Which expert and which rows a block works on.
#pragma once

#include "common.cuh"

namespace backplane::cuda {

// It is in range even before the routes are written, and leaves nothing of them in the L1 cache.
BP_DEVICE uint32_t expert_of(const Routing &routing, uint32_t token, uint32_t rank) {
    return min(static_cast<uint32_t>(__ldcg(routing.routes + 2 * token * routing.chosen + rank)),
               routing.expert_count - 1);
}

BP_DEVICE uint32_t expert_of(const Routing &routing, uint32_t choice) {
    return expert_of(routing, choice / routing.chosen, choice % routing.chosen);
}

BP_DEVICE float share_of(const Routing &routing, uint32_t token, uint32_t rank) {
    return routing.routes[(2 * token + 1) * routing.chosen + rank];
}

// The row of the output for one member of a batch: a choice or, without experts, a token.
BP_DEVICE uint32_t output_row(const uint32_t *order, const Batch &batch, uint32_t member) {
    return order ? order[batch.first + member] : batch.first + member;
}

BP_DEVICE uint32_t input_row(const Routing &routing, const Batch &batch, uint32_t member) {
    return output_row(routing.order, batch, member) / routing.choices_per_input;
}

} // namespace backplane::cuda
