#include "expert_plan.hpp"

#include "backplane/adapter.hpp"
#include "backplane/scratch.hpp"
#include "plan.hpp"

namespace backplane::cuda {
namespace {

uint32_t choose_batch_size(uint32_t choices, uint32_t experts) {
    // A large batch, however empty, takes about as long as two small ones.
    return choices <= 2 * kSmallBatch * experts ? kSmallBatch : kBlockTokens;
}

} // namespace

ExpertShape::ExpertShape(const bp_graph &graph, const bp_node &matmul)
    : weights(*bp_graph_weight(&graph, matmul.weights[0])),
      chosen(bp_graph_value(&graph, matmul.inputs[1])->width / 2),
      sums(matmul.op == BP_OP_EXPERT_SUM) {}

ExpertPlan::ExpertPlan(const ExpertShape &shape, uint32_t tokens)
    : choice_count(tokens * shape.chosen), input_rows(shape.sums ? choice_count : tokens),
      batch_size(choose_batch_size(choice_count, shape.weights.depth)),
      // Each expert can have one batch that is not full.
      batch_count(std::min(choice_count, choice_count / batch_size + shape.weights.depth)),
      operand_rows(batch_size == kBlockTokens ? batch_count * kBlockTokens : input_rows), bytes(0) {
    const auto append = [&](size_t size) {
        const size_t offset = bytes;
        bytes += plugin::round_up<size_t>(size, plugin::ScratchLayout::kAlignment);
        return offset;
    };
    // A norm that adds up the results writes its own operand over this one.
    append(std::max(operand_bytes(operand_rows, shape.weights.columns),
                    shape.sums ? operand_bytes(tokens, shape.weights.rows) : 0));
    order_offset = append(sizeof(uint32_t) * choice_count);
    results_offset = append(shape.sums ? sizeof(float) * choice_count * shape.weights.rows : 0);
}

} // namespace backplane::cuda
