#include "handover.hpp"

#include "backplane/strips.hpp"
#include "shader_arguments.hpp"

namespace backplane::vulkan {
namespace {

bool is_quantized_product(const bp_graph &graph, const bp_node &node) {
    return node.op == BP_OP_MATMUL &&
           bp_traits(bp_graph_weight(&graph, node.weights[0])->type).block_length > 1;
}

bool can_receive(const bp_graph &graph, const plugin::FusedLinear &linear) {
    return (!linear.norm || linear.norm->op == BP_OP_RMS_NORM) &&
           std::ranges::all_of(linear.projections, [&](const plugin::Projection &projection) {
               return is_quantized_product(graph, projection.matmul) &&
                      (!projection.gate || is_quantized_product(graph, *projection.gate));
           });
}

// A workgroup must have whole groups of columns. Attention notes no squares.
bool can_give(const bp_graph &graph, const plugin::Phase &phase, const plugin::FusedLinear &next) {
    if (phase.writes != std::vector{next.input}) {
        return false;
    }
    if (const auto *fused = std::get_if<plugin::FusedAttention>(&phase.work)) {
        return !next.norm &&
               bp_graph_cache(&graph, fused->attention.cache)->head_size % strips::kGroupColumns ==
                   0;
    }
    const auto *linear = std::get_if<plugin::FusedLinear>(&phase.work);
    return linear && !plugin::uses_experts(linear->projections.front().matmul);
}

} // namespace

Handovers::Handovers(const bp_graph &graph, const std::vector<plugin::Phase> &phases)
    : received(phases.size() + 1) {
    size_t widest = 0;
    for (size_t i = 1; i < phases.size(); ++i) {
        const auto *linear = std::get_if<plugin::FusedLinear>(&phases[i].work);
        if (linear && can_receive(graph, *linear) && can_give(graph, phases[i - 1], *linear)) {
            received[i] = {.value = linear->input,
                           .gain = linear->norm ? linear->norm->weights[0] : BP_NONE,
                           .epsilon = linear->norm ? linear->norm->parameters.norm.epsilon : 0};
            widest = std::max<size_t>(widest, bp_graph_value(&graph, linear->input)->width);
        }
    }

    // Two places in turn, since a phase may read one operand while it writes the next.
    const size_t operand_bytes =
        kMostHandedTokens * widest / strips::kGroupColumns * kByteGroupBytes;
    for (size_t i = 1; i < phases.size(); i += 2) {
        if (std::optional<Handover> &handover = received[i]) {
            handover->offset = operand_bytes;
        }
    }
    bytes = 2 * operand_bytes;
}

} // namespace backplane::vulkan
