#include "expert_parts.hpp"

#include <algorithm>
#include <map>

#include "node_devices.hpp"

namespace backplane {
namespace {

// Returns whether a node treats each choice's run of its inputs as it would a whole row.
bool works_on_each_choice(const bp_node &node) {
    constexpr uint32_t elementwise[] = {BP_OP_ADD,        BP_OP_MULTIPLY,
                                        BP_OP_SCALE,      BP_OP_CLAMP,
                                        BP_OP_SOFT_CAP,   BP_OP_CLAMPED_GATED_ACTIVATION,
                                        BP_OP_ACTIVATION, BP_OP_GATED_ACTIVATION};
    return std::ranges::count(elementwise, node.op) != 0;
}

// Returns the part as it is for one choice in each row, with new values.
Part for_single_choices(Graph &graph, const Part &part, uint32_t chosen) {
    const uint32_t rows = part.nodes.front().inputs[0];
    const uint32_t routing = part.nodes.front().inputs[1];
    std::map<uint32_t, uint32_t> new_values{{BP_NONE, BP_NONE}};
    const auto renew = [&](uint32_t &value) {
        const auto [entry, is_new] = new_values.try_emplace(value, graph.values.size());
        if (is_new) {
            const bool is_whole = value == rows || value == part.outputs[0];
            const uint32_t width = graph.values[value].width / (is_whole ? 1 : chosen);
            graph.values.push_back({BP_ROWS_TOKENS, width});
        }
        value = entry->second;
    };

    const auto uses = static_cast<uint32_t>(
        std::min<uint64_t>(max_expert_uses, uint64_t{graph.limits.max_tokens} * chosen));
    Part single = part;
    single.inputs = {rows, routing};
    single.limits = GraphLimits{.max_tokens = uses, .max_pages = pages_for(uses)};
    std::ranges::for_each(single.inputs, renew);
    for (bp_node &node : single.nodes) {
        std::ranges::for_each(node.inputs, renew);
        renew(node.output);
    }
    renew(single.outputs[0]);
    return single;
}

} // namespace

bool has_only_experts(const Part &part) {
    const bp_node &first = part.nodes.front();
    const bp_node &last = part.nodes.back();
    const auto is_inner = [&](uint32_t value) {
        return std::ranges::count(part.inputs, value) == 0;
    };
    const auto belongs = [&](const bp_node &node) {
        if (!multiplies_experts(node)) {
            return works_on_each_choice(node) && std::ranges::all_of(node.inputs, is_inner);
        }
        return node.flags == 0 && node.inputs[1] == first.inputs[1] &&
               (&node == &last
                    ? is_inner(node.inputs[0])
                    : node.op == BP_OP_EXPERT_MATMUL && node.inputs[0] == first.inputs[0]);
    };
    return last.op == BP_OP_EXPERT_SUM && part.inputs.size() == 2 &&
           part.outputs == std::vector{last.output} && std::ranges::all_of(part.nodes, belongs);
}

void cache_experts(Placement &placement, size_t part, uint32_t slot_count, uint32_t gpu,
                   std::span<const Device> devices) {
    Graph &graph = placement.graph;
    const Part &whole = placement.parts[part];
    const bp_graph view = graph.view();
    const auto is_supported = [&](const bp_node &node) {
        return devices[gpu].supports(view, node);
    };
    if (!has_only_experts(whole) || !std::ranges::all_of(whole.nodes, is_supported)) {
        return;
    }
    const bp_node &first = whole.nodes.front();
    const uint32_t expert_count = graph.weights[first.weights[0]].depth;
    if (slot_count >= expert_count) {
        return;
    }

    const uint32_t chosen = graph.values[first.inputs[1]].width / 2;
    CachedExperts cached{.part = part,
                         .rows_port = whole.inputs[0] == first.inputs[0] ? 0U : 1U,
                         .expert_count = expert_count,
                         .slot_count = slot_count,
                         .misses = for_single_choices(graph, whole, chosen)};
    cached.hits = cached.misses;
    cached.hits.device = gpu;
    for (bp_node &node : cached.hits.nodes) {
        for (uint32_t &weight : node.weights) {
            if (weight == BP_NONE) {
                continue;
            }
            bp_weight_info slots = graph.weights[weight];
            (slots.depth > 1 ? slots.depth : slots.rows) = slot_count;
            slots.hints &= ~uint32_t{BP_WEIGHT_STREAM} & ~uint32_t{BP_WEIGHT_KEEP_IN_PLACE};
            cached.weights.emplace_back(weight, graph.weights.size());
            graph.weight_names.push_back("slots of " + graph.weight_names[weight]);
            graph.weights.push_back(slots);
            weight = cached.weights.back().second;
        }
    }
    placement.cached_experts.push_back(std::move(cached));
}

} // namespace backplane
