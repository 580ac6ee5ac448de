#include "updates.hpp"

#include <algorithm>
#include <optional>
#include <set>

#include "backplane/offloading.hpp"

namespace backplane::cuda {
namespace {

// A larger matrix is better served by the kernels for matmuls.
constexpr uint32_t kLargestRank = 1024;

// The nodes of one update but A and its mask.
struct Match {
    const bp_node *base;
    const bp_node *expansion;
    const bp_node *sum;  // adds the expansion's result
    const bp_node *term; // makes the other term of that sum: the base, or its sum with a residual
};

class Matcher {
public:
    explicit Matcher(const bp_graph &graph)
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
               matrix_of(node).type == BP_TYPE_F16 && !plugin::is_streamed(matrix_of(node));
    }

    // Returns the node that multiplies A's result by an input of the graph, or null.
    const bp_node *masking_of(const bp_node &reduction) const {
        const bp_node *reader = sole_reader(reduction.output, BP_OP_MULTIPLY);
        return reader && !writers_[reader->inputs[1]] ? reader : nullptr;
    }

    // Returns nothing unless every reader of `reduced` updates a matmul of `input`.
    std::vector<Match> matches(uint32_t input, uint32_t reduced) const {
        std::vector<Match> all;
        for (const bp_node *reader : readers_[reduced]) {
            const std::optional<Match> found = match(input, *reader);
            if (!found || is_exported(reduced) ||
                std::ranges::count(all, found->base, &Match::base) != 0) {
                return {};
            }
            all.push_back(*found);
        }
        return all;
    }

private:
    std::optional<Match> match(uint32_t input, const bp_node &expansion) const {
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
                return Match{base, &expansion, sum, term};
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

} // namespace

// The node that made the other term of an update's sum now makes the sum's value.
UpdatedNodes::UpdatedNodes(const bp_graph &graph) {
    const Matcher matcher(graph);
    std::set<const bp_node *> removed;
    std::set<uint32_t> reduced_inputs;
    std::map<const bp_node *, uint32_t> new_outputs;
    for (uint32_t i = 0; i < graph.nodes.count; ++i) {
        const bp_node &reduction = *bp_graph_node(&graph, i);
        if (!matcher.is_plain_matmul(reduction) || removed.contains(&reduction) ||
            new_outputs.contains(&reduction) || reduced_inputs.contains(reduction.inputs[0])) {
            continue;
        }
        const bp_node *masking = matcher.masking_of(reduction);
        const uint32_t reduced = (masking ? masking : &reduction)->output;
        const std::vector<Match> matches = matcher.matches(reduction.inputs[0], reduced);
        const auto is_taken = [&](const Match &match) {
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
            updates[base == term ? sum->output : base->output] = {
                reduction.weights[0], expansion->weights[0],
                masking ? masking->inputs[1] : BP_NONE};
            largest_rank = std::max(largest_rank, bp_graph_value(&graph, reduced)->width);
        }
    }
    for (uint32_t i = 0; i < graph.nodes.count; ++i) {
        if (const bp_node *node = bp_graph_node(&graph, i); !removed.contains(node)) {
            const auto renamed = new_outputs.find(node);
            nodes.emplace_back(*node).output =
                renamed == new_outputs.end() ? node->output : renamed->second;
        }
    }
}

const Update *UpdatedNodes::any_of(const plugin::FusedLinear &linear) const {
    for (const plugin::Projection &projection : linear.projections) {
        for (const Update *update :
             {of(projection.matmul), projection.gate ? of(*projection.gate) : nullptr}) {
            if (update) {
                return update;
            }
        }
    }
    return nullptr;
}

} // namespace backplane::cuda
