// How a matmul with experts is batched for some number of tokens, and what room that takes.
#pragma once

#include "kernel_arguments.hpp"

namespace backplane::cuda {

struct ExpertShape {
    ExpertShape(const bp_graph &graph, const bp_node &matmul);

    bp_weight_info weights;
    uint32_t chosen;
    bool sums; // the results of a token's choices, each of which has an input of its own
};

// Its bytes never shrink as the tokens grow, so the plan for the most tokens has room for all.
struct ExpertPlan {
    ExpertPlan(const ExpertShape &shape, uint32_t tokens);

    uint32_t choice_count;
    uint32_t input_rows;
    uint32_t batch_size; // kSmallBatch or kBlockTokens
    uint32_t batch_count;
    uint32_t operand_rows;

    // In the workspace, which begins with the operand.
    size_t order_offset;
    size_t results_offset;
    size_t bytes;
};

} // namespace backplane::cuda
