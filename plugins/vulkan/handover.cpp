#include "handover.hpp"

#include "backplane/scratch.hpp"
#include "backplane/strips.hpp"
#include "product_blocks.hpp"

namespace backplane::vulkan {
namespace {

using strips::kGroupColumns;

const bp_weight_info &first_weight(const bp_graph &graph, const bp_node &node) {
    return *bp_graph_weight(&graph, node.weights[0]);
}

// A product takes part until it may use tiles, which experts may once their choices are sorted.
uint32_t most_tokens(const bp_graph &graph, const plugin::FusedLinear &linear, Path path) {
    const Experts experts(graph, linear.projections.front().matmul);
    if (experts.chosen == 0) {
        return path == Path::kMatrix ? kLeastNarrowTokens - 1 : kMostHandedTokens;
    }
    return std::min(kMostHandedTokens, experts.count / experts.chosen);
}

// Both functions give the most tokens for which a phase can do its part, or 0.
uint32_t tokens_received(const bp_graph &graph, const plugin::FusedLinear &linear, Path path) {
    const auto is_quantized = [&](const bp_node &product) {
        return formats::is_quantized(first_weight(graph, product).type);
    };
    const bool reads_bytes =
        std::ranges::all_of(linear.projections, [&](const plugin::Projection &projection) {
            return is_quantized(projection.matmul) &&
                   (!projection.gate || is_quantized(*projection.gate));
        });
    const bool suits_norm = !linear.norm || linear.norm->op == BP_OP_RMS_NORM;
    return reads_bytes && suits_norm ? most_tokens(graph, linear, path) : 0;
}

// A workgroup must have whole groups of columns. A norm in the receiver is too much for attention,
// which notes no squares, and for a row of several choices, which have a gain each.
uint32_t tokens_given(const bp_graph &graph, const plugin::Phase &phase, bool has_norm, Path path) {
    if (const auto *linear = std::get_if<plugin::FusedLinear>(&phase.work)) {
        const bp_node &product = linear->projections.front().matmul;
        const bool can_give = phase.writes.size() == 1 &&
                              first_weight(graph, product).rows % kGroupColumns == 0 &&
                              !(has_norm && product.op == BP_OP_EXPERT_MATMUL);
        return can_give ? most_tokens(graph, *linear, path) : 0;
    }
    if (const auto *fused = std::get_if<plugin::FusedAttention>(&phase.work)) {
        const uint32_t head_size = bp_graph_cache(&graph, fused->attention.cache)->head_size;
        return !has_norm && head_size % kGroupColumns == 0 ? kMostHandedTokens : 0;
    }
    const auto &node = std::get<bp_node>(phase.work);
    const bool can_give = plugin::is_norm(node)
                              ? plugin::norm_size(graph, node) % kGroupColumns == 0
                              : is_elementwise(node);
    return can_give ? kMostHandedTokens : 0;
}

} // namespace

// The first product that can receive a value decides its form. Later ones take that if it suits.
Handovers::Handovers(const bp_graph &graph, const std::vector<plugin::Phase> &phases, Path path)
    : by_value_(graph.values.count), received_(phases.size(), BP_NONE) {
    std::vector<const plugin::Phase *> writers(graph.values.count);
    for (size_t i = 0; i < phases.size(); ++i) {
        for (const uint32_t value : phases[i].writes) {
            writers[value] = &phases[i];
        }
        const auto *linear = std::get_if<plugin::FusedLinear>(&phases[i].work);
        if (!linear || !writers[linear->input]) {
            continue;
        }
        const uint32_t value = linear->input;
        const uint32_t gain = linear->norm ? linear->norm->weights[0] : BP_NONE;
        const uint32_t tokens =
            std::min(tokens_received(graph, *linear, path),
                     tokens_given(graph, *writers[value], gain != BP_NONE, path));
        std::optional<Handover> &handover = by_value_[value];
        if (!handover && tokens > 0) {
            const uint64_t groups = bp_graph_value(&graph, value)->width / kGroupColumns;
            handover = {.value = value,
                        .gain = gain,
                        .most_tokens = tokens,
                        .offset = plugin::float_bytes(graph, value),
                        .bytes = tokens * groups * kByteGroupBytes};
        }
        if (handover && handover->gain == gain && tokens > 0) {
            handover->most_tokens = std::min(handover->most_tokens, tokens);
            received_[i] = value;
        }
    }
}

} // namespace backplane::vulkan
