// For plugins written in C++: finds the low-rank updates that adapters add to matmuls,
// y = W x + B (mask * (A x)). Where the kernels of W compute them too, an adapter costs no phase of
// its own. No part of the ABI.
#pragma once

#include <cmath>
#include <map>
#include <set>

#include "backplane/decode.h"
#include "backplane/fusion.hpp"
#include "backplane/offloading.hpp"

namespace backplane::plugin {

// All updates of one input have the same A and the same mask.
struct Update {
    uint32_t reduction; // the weight A, which is F16 and has a multiple of 8 rows
    uint32_t expansion; // the weight B, which is F16 too
    uint32_t mask;      // an input of the graph, or BP_NONE
};

// Matrices that share an A have zeros in the columns of B for each other's part of it.
struct ExpansionBounds {
    uint32_t first = 0; // of the columns that have anything else; a multiple of 8
    uint32_t end = 0;
    float row_norm = 0; // the largest
};

inline ExpansionBounds expansion_bounds(const bp_weight_info &info,
                                        const bp_weight_source &source) {
    std::vector<bp_f16> halves(size_t{info.rows} * info.columns);
    read_weight(source, 0, bp_weight_bytes(&info), halves.data());
    ExpansionBounds bounds{.first = info.columns};
    for (auto row = halves.begin(); row != halves.end(); row += info.columns) {
        float squares = 0;
        for (uint32_t column = 0; column < info.columns; ++column) {
            if (const float element = bp_f16_to_f32(row[column]); element != 0) {
                squares += element * element;
                bounds.first = std::min(bounds.first, column / 8 * 8);
                bounds.end = std::max(bounds.end, column + 1);
            }
        }
        bounds.row_norm = std::max(bounds.row_norm, std::sqrt(squares));
    }
    return bounds;
}

// A larger matrix is better served by the kernels for matmuls.
constexpr uint32_t kLargestRank = 1024;

// The nodes of one update but A and its mask.
struct UpdateMatch {
    const bp_node *base;
    const bp_node *expansion;
    const bp_node *sum;  // adds the expansion's result
    const bp_node *term; // makes the other term of that sum: the base, or its sum with a residual
};

class UpdateMatcher {
public:
    explicit UpdateMatcher(const bp_graph &graph)
        : graph_(graph), readers_(graph.values.count), writers_(graph.values.count) {
        for (uint32_t i = 0; i < graph.nodes.count; ++i) {
            const bp_node *node = bp_graph_node(&graph, i);
            writers_[node->output] = node;
            for (const uint32_t input : node->inputs) {
                if (input != BP_NONE) {
                    readers_[input].push_back(node);
                }
            }
        }
    }

    // Returns whether the node is a matmul by a resident matrix of F16, without a bias.
    bool is_plain_matmul(const bp_node &node) const {
        return node.op == BP_OP_MATMUL && node.weights[1] == BP_NONE &&
               matrix_of(node).type == BP_TYPE_F16 && !is_streamed(matrix_of(node));
    }

    const bp_node *writer_of(uint32_t value) const { return writers_[value]; }

    // Returns the node that multiplies A's result by an input of the graph, or null.
    const bp_node *masking_of(const bp_node &reduction) const {
        const bp_node *reader = sole_reader(reduction.output, BP_OP_MULTIPLY);
        return reader && !writers_[reader->inputs[1]] ? reader : nullptr;
    }

    // Returns nothing unless every reader of `reduced` updates a matmul of `input`.
    std::vector<UpdateMatch> matches(uint32_t input, uint32_t reduced) const {
        std::vector<UpdateMatch> all;
        for (const bp_node *reader : readers_[reduced]) {
            const std::optional<UpdateMatch> found = match(input, *reader);
            if (!found || is_exported(reduced) ||
                std::ranges::count(all, found->base, &UpdateMatch::base) != 0) {
                return {};
            }
            all.push_back(*found);
        }
        return all;
    }

private:
    std::optional<UpdateMatch> match(uint32_t input, const bp_node &expansion) const {
        const bp_node *sum = sole_reader(expansion.output, BP_OP_ADD);
        if (!sum || !is_plain_matmul(expansion) || sum->inputs[1] != expansion.output) {
            return std::nullopt;
        }
        const bp_weight_info &matrix = matrix_of(expansion);
        const bp_node *term = sole_writer(sum->inputs[0]);
        if (!term || matrix.columns % 8 != 0 || matrix.columns > kLargestRank ||
            chooses_experts(sum->output)) {
            return std::nullopt;
        }
        const bool adds = term->op == BP_OP_ADD;
        for (const bp_node *base : {adds ? sole_writer(term->inputs[0]) : term,
                                    adds ? sole_writer(term->inputs[1]) : nullptr}) {
            if (base && base->op == BP_OP_MATMUL && base->inputs[0] == input) {
                return UpdateMatch{base, &expansion, sum, term};
            }
        }
        return std::nullopt;
    }

    const bp_weight_info &matrix_of(const bp_node &node) const {
        return *bp_graph_weight(&graph_, node.weights[0]);
    }

    bool is_exported(uint32_t value) const {
        return bp_find_port(&graph_.outputs, value) != BP_NONE;
    }

    // A router has a kernel of its own.
    bool chooses_experts(uint32_t value) const {
        return std::ranges::count(readers_[value], BP_OP_ROUTE_EXPERTS, &bp_node::op) != 0;
    }

    bool has_one_reader(uint32_t value) const {
        return readers_[value].size() == 1 && !is_exported(value);
    }

    const bp_node *sole_reader(uint32_t value, uint32_t op) const {
        return has_one_reader(value) && readers_[value][0]->op == op ? readers_[value][0] : nullptr;
    }

    // Returns the node that writes a value which only one node reads, or null.
    const bp_node *sole_writer(uint32_t value) const {
        return has_one_reader(value) ? writers_[value] : nullptr;
    }

    const bp_graph &graph_;
    std::vector<std::vector<const bp_node *>> readers_; // by value
    std::vector<const bp_node *> writers_;
};

// A graph's nodes without those that make up its updates.
class UpdatedNodes {
public:
    // Says whether a plugin's kernels can multiply by this A. The node that writes x may be null.
    using TakesReduction = bool (*)(const bp_weight_info &matrix, const bp_node *writer);

    // The node that made the other term of an update's sum now makes the sum's value.
    explicit UpdatedNodes(const bp_graph &graph, TakesReduction takes = nullptr) {
        const UpdateMatcher matcher(graph);
        std::set<const bp_node *> removed;
        std::set<uint32_t> reduced_inputs;
        std::map<const bp_node *, uint32_t> new_outputs;
        for (uint32_t i = 0; i < graph.nodes.count; ++i) {
            const bp_node &reduction = *bp_graph_node(&graph, i);
            if (!matcher.is_plain_matmul(reduction) || removed.contains(&reduction) ||
                new_outputs.contains(&reduction) || reduced_inputs.contains(reduction.inputs[0]) ||
                (takes && !takes(*bp_graph_weight(&graph, reduction.weights[0]),
                                 matcher.writer_of(reduction.inputs[0])))) {
                continue;
            }
            const bp_node *masking = matcher.masking_of(reduction);
            const uint32_t reduced = (masking ? masking : &reduction)->output;
            const std::vector<UpdateMatch> matches = matcher.matches(reduction.inputs[0], reduced);
            const auto is_taken = [&](const UpdateMatch &match) {
                return removed.contains(match.base) || removed.contains(match.term) ||
                       new_outputs.contains(match.sum);
            };
            if (std::ranges::any_of(matches, is_taken)) {
                continue;
            }
            for (const auto &[base, expansion, sum, term] : matches) {
                removed.insert({&reduction, masking, expansion, sum});
                reduced_inputs.insert(reduction.inputs[0]);
                new_outputs[term] = sum->output;
                updates_[base == term ? sum->output : base->output] = {
                    reduction.weights[0], expansion->weights[0],
                    masking ? masking->inputs[1] : BP_NONE};
                largest_rank_ = std::max(largest_rank_, bp_graph_value(&graph, reduced)->width);
            }
        }
        for (uint32_t i = 0; i < graph.nodes.count; ++i) {
            if (const bp_node *node = bp_graph_node(&graph, i); !removed.contains(node)) {
                const auto renamed = new_outputs.find(node);
                nodes_.emplace_back(*node).output =
                    renamed == new_outputs.end() ? node->output : renamed->second;
            }
        }
    }

    // Works like the function of that name. A phase also reads the mask of its updates.
    std::vector<Phase> fuse(bp_graph graph, FusionOptions options) const {
        graph.nodes = {nodes_.data(), static_cast<uint32_t>(nodes_.size()), sizeof(bp_node)};
        std::vector<Phase> phases = plugin::fuse(graph, options);
        for (Phase &phase : phases) {
            const auto *linear = std::get_if<FusedLinear>(&phase.work);
            const Update *update = linear ? any_of(*linear) : nullptr;
            if (update && update->mask != BP_NONE) {
                phase.reads.push_back(update->mask);
            }
        }
        return phases;
    }

    // Returns null for a matmul of those phases that has no update.
    const Update *of(const bp_node &matmul) const {
        const auto found = updates_.find(matmul.output);
        return found == updates_.end() ? nullptr : &found->second;
    }

    // Returns one of the phase's updates, or null.
    const Update *any_of(const FusedLinear &linear) const {
        for (const Projection &projection : linear.projections) {
            for (const Update *update :
                 {of(projection.matmul), projection.gate ? of(*projection.gate) : nullptr}) {
                if (update) {
                    return update;
                }
            }
        }
        return nullptr;
    }

    uint32_t largest_rank() const { return largest_rank_; }

private:
    std::vector<bp_node> nodes_;
    std::map<uint32_t, Update> updates_; // by the output of W's node among those
    uint32_t largest_rank_ = 0;
};

} // namespace backplane::plugin
