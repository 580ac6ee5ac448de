// For plugins written in C++: groups a graph's nodes into phases that are each worth one kernel.
// No part of the ABI.
//
// A transformer layer becomes five: norm with Q, K and V; RoPE with attention; the output
// projection with its residual; norm with gate, up and activation; down with its residual. A node
// that joins no other is a phase of its own. So BP_OP_SAMPLE is the last phase, which a plugin
// leaves out of `submit` and runs in `sample`.
#pragma once

#include <algorithm>
#include <optional>
#include <variant>
#include <vector>

#include "backplane/helpers.h"

namespace backplane::plugin {

inline bool is_norm(const bp_node &node) {
    return node.op == BP_OP_RMS_NORM || node.op == BP_OP_LAYER_NORM;
}

// Returns the length of the runs that a norm treats apart.
inline uint32_t norm_size(const bp_graph &graph, const bp_node &norm) {
    return norm.flags & BP_NORM_BY_GROUPS ? norm.parameters.norm.group_size
                                          : bp_graph_weight(&graph, norm.weights[0])->columns;
}

inline bool uses_experts(const bp_node &node) {
    return node.op == BP_OP_EXPERT_MATMUL || node.op == BP_OP_EXPERT_SUM;
}

// The parameters of BP_OP_CLAMPED_GATED_ACTIVATION.
struct Clamp {
    float limit = 0;
    float slope = 0;
};

// output = matmul + residual, where `matmul` may first be activated, or be multiplied by the
// activated `gate`.
struct Projection {
    bp_node matmul;
    std::optional<bp_node> gate;
    std::optional<uint32_t> activation; // BP_ACTIVATION_*
    uint32_t residual = BP_NONE;
    uint32_t output = BP_NONE;
    std::optional<Clamp> clamp; // joins it to the gate instead of an activation
};

// All the matmuls of one input, which may first be normalized as a whole row. With
// FusionOptions::experts it can instead be one projection by experts, without a norm.
struct FusedLinear {
    uint32_t input = BP_NONE;
    std::optional<bp_node> norm;
    std::vector<Projection> projections;
};

// The inputs of `attention` are the values before their norm and their rotation.
struct FusedAttention {
    bp_node attention;
    std::optional<bp_node> query_rope;
    std::optional<bp_node> key_rope;
    std::optional<bp_node> head_norms[3]; // RMS norms of the queries, the keys and the values
};

// What follows a norm in its phase: output = (norm + residual) * factor.
struct NormTail {
    uint32_t residual = BP_NONE;
    float factor = 1;
};

struct Phase {
    std::variant<FusedLinear, FusedAttention, bp_node> work;
    std::vector<uint32_t> reads; // values
    std::vector<uint32_t> writes;
    NormTail tail; // where `work` is a norm's node, which then has the tail's output
};

struct FusionOptions {
    bool experts = false;    // their matmuls become FusedLinear, not bare nodes
    bool clamps = false;     // a Projection may have a clamp
    bool norm_tails = false; // a Phase may have a tail
    bool head_norms = false; // a FusedAttention may have norms, if its head size is a multiple of 4
};

class Fuser {
public:
    explicit Fuser(const bp_graph &graph)
        : graph_(graph), readers_(graph.values.count), writers_(graph.values.count),
          exported_(graph.values.count), pending_(graph.values.count) {
        for (uint32_t i = 0; i < graph.nodes.count; ++i) {
            const bp_node *node = bp_graph_node(&graph, i);
            writers_[node->output] = node;
            pending_[node->output] = true;
            exported_[node->output] = bp_find_port(&graph.outputs, node->output) != BP_NONE;
            for (const uint32_t input : present(node->inputs)) {
                readers_[input].push_back(node);
            }
        }
    }

    std::vector<Phase> phases(FusionOptions options) && {
        options_ = options;
        std::vector<Phase> phases;
        for (uint32_t i = 0; i < graph_.nodes.count; ++i) {
            const bp_node &node = *bp_graph_node(&graph_, i);
            if (!pending_[node.output] || joins_attention(node) || is_head_norm(node)) {
                continue;
            }
            if (node.op == BP_OP_MATMUL || joins_matmuls(node)) {
                phases.push_back(linear(node));
            } else if (options.experts && uses_experts(node)) {
                phases.push_back(experts(node));
            } else if (node.op == BP_OP_ATTENTION) {
                phases.push_back(attention(node));
            } else if (options.norm_tails && is_norm(node)) {
                phases.push_back(norm_with_tail(node));
            } else {
                phases.push_back({take(node), present(node.inputs), {node.output}});
            }
        }
        return phases;
    }

private:
    static std::vector<uint32_t> present(const uint32_t (&slots)[BP_MAX_NODE_INPUTS]) {
        std::vector<uint32_t> values(std::begin(slots), std::end(slots));
        std::erase(values, BP_NONE);
        return values;
    }

    bp_node take(const bp_node &node) {
        pending_[node.output] = false;
        return node;
    }

    // The one node that needs a value, if it has this operation. Then the value need not exist.
    const bp_node *sole_reader(uint32_t value, uint32_t op) const {
        const auto &readers = readers_[value];
        const bool sole = readers.size() == 1 && !exported_[value] && readers[0]->op == op;
        return sole ? readers[0] : nullptr;
    }

    bool joins_attention(const bp_node &node) const {
        const bp_node *reader = sole_reader(node.output, BP_OP_ATTENTION);
        return node.op == BP_OP_ROPE && node.flags == 0 && reader &&
               reader->inputs[2] != node.output &&
               bp_graph_cache(&graph_, reader->cache)->head_size == node.parameters.rope.head_size;
    }

    bool is_head_norm(const bp_node &node) const {
        const bp_node *rope = sole_reader(node.output, BP_OP_ROPE);
        const bp_node *reader = sole_reader(
            rope && joins_attention(*rope) ? rope->output : node.output, BP_OP_ATTENTION);
        if (!options_.head_norms || node.op != BP_OP_RMS_NORM || node.flags != 0 || !reader) {
            return false;
        }
        const uint32_t size = bp_graph_weight(&graph_, node.weights[0])->columns;
        return size == bp_graph_cache(&graph_, reader->cache)->head_size && size % 4 == 0;
    }

    bool joins_matmuls(const bp_node &node) const {
        if (!is_norm(node) || node.flags != 0) {
            return false;
        }
        const auto is_matmul = [](const bp_node *reader) { return reader->op == BP_OP_MATMUL; };
        const bool whole_row = bp_graph_weight(&graph_, node.weights[0])->columns ==
                               bp_graph_value(&graph_, node.output)->width;
        const auto &readers = readers_[node.output];
        return whole_row && !exported_[node.output] && !readers.empty() &&
               std::ranges::all_of(readers, is_matmul);
    }

    Phase linear(const bp_node &first) {
        FusedLinear fused{.input = first.inputs[0]};
        if (first.op != BP_OP_MATMUL) {
            fused.norm = take(first);
        }
        Phase phase{.reads = {fused.input}};
        for (const bp_node *reader : readers_[fused.norm ? first.output : fused.input]) {
            if (reader->op == BP_OP_MATMUL && pending_[reader->output]) {
                Projection projection = activated(*reader);
                projection.residual = take_residual(projection.output, phase);
                phase.writes.push_back(projection.output);
                fused.projections.push_back(projection);
            }
        }
        phase.work = fused;
        return phase;
    }

    Phase experts(const bp_node &node) {
        Phase phase{.reads = present(node.inputs)};
        Projection projection = node.op == BP_OP_EXPERT_MATMUL
                                    ? activated(node)
                                    : Projection{.matmul = take(node), .output = node.output};
        projection.residual = take_residual(projection.output, phase);
        phase.writes = {projection.output};
        phase.work = FusedLinear{.input = node.inputs[0], .projections = {projection}};
        return phase;
    }

    Projection activated(const bp_node &matmul) {
        if (const bp_node *activation = sole_reader(matmul.output, BP_OP_ACTIVATION)) {
            return {.matmul = take(matmul),
                    .activation = activation->parameters.activation.function,
                    .output = take(*activation).output};
        }
        const bp_node *clamped =
            options_.clamps ? sole_reader(matmul.output, BP_OP_CLAMPED_GATED_ACTIVATION) : nullptr;
        const bp_node *gated =
            clamped ? clamped : sole_reader(matmul.output, BP_OP_GATED_ACTIVATION);
        const auto is_sibling = [&](uint32_t value) {
            const bp_node *writer = writers_[value];
            return writer && writer->op == matmul.op && pending_[value] &&
                   std::ranges::equal(writer->inputs, matmul.inputs) &&
                   sole_reader(value, gated->op);
        };
        if (!gated || !is_sibling(gated->inputs[0]) || !is_sibling(gated->inputs[1])) {
            return {.matmul = take(matmul), .output = matmul.output};
        }
        Projection projection{.matmul = take(*writers_[gated->inputs[1]]),
                              .gate = take(*writers_[gated->inputs[0]]),
                              .output = take(*gated).output};
        if (clamped) {
            projection.clamp = {gated->parameters.clamped.limit, gated->parameters.clamped.slope};
        } else {
            projection.activation = gated->parameters.activation.function;
        }
        return projection;
    }

    // If all that happens to `output` is the addition of an earlier value, that joins the phase:
    // `output` becomes the sum, and the earlier value is returned. Otherwise BP_NONE.
    uint32_t take_residual(uint32_t &output, Phase &phase) {
        const bp_node *sum = sole_reader(output, BP_OP_ADD);
        if (!sum) {
            return BP_NONE;
        }
        const uint32_t other = sum->inputs[sum->inputs[0] == output ? 1 : 0];
        if (pending_[other] || std::ranges::count(phase.writes, other) != 0) {
            return BP_NONE;
        }
        output = take(*sum).output;
        phase.reads.push_back(other);
        return other;
    }

    Phase norm_with_tail(const bp_node &node) {
        bp_node norm = take(node);
        Phase phase{.reads = {norm.inputs[0]}};
        phase.tail.residual = take_residual(norm.output, phase);
        if (const bp_node *scale = sole_reader(norm.output, BP_OP_SCALE)) {
            phase.tail.factor = scale->parameters.scale.factor;
            norm.output = take(*scale).output;
        }
        phase.work = norm;
        phase.writes = {norm.output};
        return phase;
    }

    Phase attention(const bp_node &node) {
        FusedAttention fused{.attention = take(node)};
        const auto absorb = [&](uint32_t op, uint32_t &input, std::optional<bp_node> &absorbed) {
            if (input != BP_NONE && pending_[input] && writers_[input]->op == op) {
                absorbed = take(*writers_[input]);
                input = absorbed->inputs[0];
            }
        };
        absorb(BP_OP_ROPE, fused.attention.inputs[0], fused.query_rope);
        absorb(BP_OP_ROPE, fused.attention.inputs[1], fused.key_rope);
        for (size_t i = 0; i < std::size(fused.head_norms); ++i) {
            absorb(BP_OP_RMS_NORM, fused.attention.inputs[i], fused.head_norms[i]);
        }
        return {fused, present(fused.attention.inputs), {node.output}};
    }

    const bp_graph &graph_;
    FusionOptions options_;

    // By value.
    std::vector<std::vector<const bp_node *>> readers_;
    std::vector<const bp_node *> writers_;
    std::vector<bool> exported_;
    std::vector<bool> pending_; // no phase has taken its node yet
};

inline std::vector<Phase> fuse(const bp_graph &graph, FusionOptions options = {}) {
    return Fuser(graph).phases(options);
}

} // namespace backplane::plugin
