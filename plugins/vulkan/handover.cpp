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
    if (const auto *node = std::get_if<bp_node>(&phase.work)) {
        return plugin::is_norm(*node) &&
               bp_graph_weight(&graph, node->weights[0])->columns % strips::kGroupColumns == 0;
    }
    return !plugin::uses_experts(
        std::get<plugin::FusedLinear>(phase.work).projections.front().matmul);
}

} // namespace

Handovers::Handovers(const bp_graph &graph, const std::vector<plugin::Phase> &phases,
                     const Waves &waves)
    : received(phases.size()), given(phases.size()) {
    std::vector<std::pair<size_t, size_t>> pairs; // of a giver and its receiver
    size_t widest = 0;
    for (size_t i = 1; i < phases.size(); ++i) {
        const auto *linear = std::get_if<plugin::FusedLinear>(&phases[i].work);
        if (!linear || !can_receive(graph, *linear)) {
            continue;
        }
        for (size_t giver = i; giver-- > 0 && waves.of_phase[giver] == waves.of_phase[i - 1];) {
            if (can_give(graph, phases[giver], *linear)) {
                pairs.emplace_back(giver, i);
                widest = std::max<size_t>(widest, bp_graph_value(&graph, linear->input)->width);
            }
        }
    }

    // Two places in turn, since a phase may read one operand while it writes the next.
    const size_t operand_bytes =
        kMostHandedTokens * widest / strips::kGroupColumns * kByteGroupBytes;
    size_t offset = 0;
    for (const auto &[giver, receiver] : pairs) {
        const auto &linear = std::get<plugin::FusedLinear>(phases[receiver].work);
        given[giver] = received[receiver] =
            Handover{.value = linear.input,
                     .gain = linear.norm ? linear.norm->weights[0] : BP_NONE,
                     .epsilon = linear.norm ? linear.norm->parameters.norm.epsilon : 0,
                     .offset = offset};
        offset = operand_bytes - offset;
    }
    bytes = 2 * operand_bytes;
}

} // namespace backplane::vulkan
