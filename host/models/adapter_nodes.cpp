#include "adapter_nodes.hpp"

#include <algorithm>
#include <cstring>
#include <set>

#include <fmt/format.h>

#include "adapter.hpp"
#include "backplane/decode.h"
#include "tensor_views.hpp"

namespace backplane {
namespace {

// A stack's rank is padded to whole vectors of the kernels.
constexpr uint32_t rank_unit = 16;

// A matrix at its place in a larger one.
struct PlacedMatrix {
    Tensor matrix;
    uint64_t column = 0;
    uint64_t row = 0;
    float factor = 1;
};

// Returns an F16 matrix that is zero outside these.
Tensor assembled(std::string name, uint64_t columns, uint64_t rows,
                 std::vector<PlacedMatrix> parts) {
    const auto read = [=](uint64_t first, uint64_t count, std::byte *out) {
        std::vector<bp_f16> halves(count * columns);
        for (const auto &[matrix, column, row, factor] : parts) {
            const uint64_t width = matrix.shape[0];
            const uint64_t begin = std::max(first, row);
            const uint64_t end = std::max(begin, std::min(first + count, row + matrix.shape[1]));
            std::vector<float> values((end - begin) * width);
            if (!values.empty()) {
                widened_to_f32(matrix).read((begin - row) * width * sizeof(float),
                                            std::as_writable_bytes(std::span(values)));
            }
            for (const float *value = values.data(); value != values.data() + values.size();) {
                const uint64_t line = begin - first + (value - values.data()) / width;
                std::generate_n(&halves[line * columns + column], width,
                                [&, scale = factor] { return bp_f32_to_f16(*value++ * scale); });
            }
        }
        std::memcpy(out, halves.data(), halves.size() * sizeof(bp_f16));
    };
    return computed({.name = std::move(name), .type = BP_TYPE_F16, .shape = {columns, rows}},
                    columns * sizeof(bp_f16), read);
}

// Returns the name under which adapters know the matrix of a matmul.
std::string adapted_name(const ModelGraph &graph, uint32_t weight) {
    const auto view = graph.row_views.find(weight);
    const std::string &name =
        view != graph.row_views.end() ? view->second.tensor : graph.graph.weight_names[weight];
    return name == "token_embd.weight" ? "output.weight" : name;
}

std::optional<LowRankUpdate> update_for(const Adapter &adapter, const ModelGraph &graph,
                                        uint32_t weight) {
    const auto found = adapter.updates.find(adapted_name(graph, weight));
    if (found == adapter.updates.end()) {
        return std::nullopt;
    }
    LowRankUpdate update = found->second;
    if (const auto view = graph.row_views.find(weight); view != graph.row_views.end()) {
        update.b = view->second.take(update.b);
    }
    const bp_weight_info &info = graph.graph.weights[weight];
    const bool fits = update.a.shape[0] == info.columns && update.b.shape[1] == info.rows;
    return fits ? std::optional(std::move(update)) : std::nullopt;
}

} // namespace

AdapterNodes::AdapterNodes(const Model &model, const ModelGraph &plain, ModelGraph &result)
    : plain_(plain) {
    std::map<uint32_t, std::vector<uint32_t>> weights_by_input;
    std::set<std::string> taken;
    std::set<uint32_t> transformed; // a matrix that is stored in another basis reads these
    for (const bp_node &node : plain.graph.nodes) {
        const auto adapts = [&](const auto &adapter) {
            return update_for(*adapter, plain, node.weights[0]).has_value();
        };
        if (node.op == BP_OP_HADAMARD) {
            transformed.insert(node.output);
        } else if (node.op == BP_OP_MATMUL && plain.graph.subgraph_of(node.output) == 0 &&
                   !transformed.contains(node.inputs[0]) &&
                   std::ranges::any_of(model.adapters, adapts)) {
            weights_by_input[node.inputs[0]].push_back(node.weights[0]);
            taken.insert(adapted_name(plain, node.weights[0]));
        }
    }
    for (const auto &adapter : model.adapters) {
        result.adapters.scales.push_back(adapter->scale);
        for (const auto &[name, update] : adapter->updates) {
            if (!taken.contains(name)) {
                throw std::invalid_argument(
                    fmt::format("the adapter {} changes {}, which this model does not use as a "
                                "plain matrix; merge the adapter into the model",
                                adapter->path.string(), name));
            }
        }
    }
    for (const auto &[input, weights] : weights_by_input) {
        add_stacks(model, weights, result);
    }
}

void AdapterNodes::add_stacks(const Model &model, const std::vector<uint32_t> &weights,
                              ModelGraph &result) {
    std::vector<PlacedMatrix> a_parts;
    std::map<uint32_t, std::vector<PlacedMatrix>> b_parts;
    std::vector<uint32_t> ranks; // by adapter
    uint32_t rank = 0;
    for (const auto &adapter : model.adapters) {
        const uint32_t first = rank;
        for (const uint32_t weight : weights) {
            if (const auto update = update_for(*adapter, plain_, weight)) {
                a_parts.push_back({.matrix = update->a, .row = rank});
                b_parts[weight].push_back(
                    {.matrix = update->b,
                     .column = rank,
                     .factor = update->factor * folded_scale(adapter->scale)});
                rank += update->rank();
            }
        }
        ranks.push_back(rank - first);
    }
    const uint32_t padding = (rank_unit - rank % rank_unit) % rank_unit;
    ranks.back() += padding;
    rank += padding;

    const std::string mask = fmt::format("adapters {}", fmt::join(ranks, " "));
    result.adapters.masks[mask] = ranks;
    const Graph &graph = plain_.graph;
    const uint32_t a =
        append_weight(result, assembled(graph.weight_names[weights[0]] + ".lora_a",
                                        graph.weights[weights[0]].columns, rank, a_parts));
    for (const auto &[weight, parts] : b_parts) {
        const Tensor b = assembled(graph.weight_names[weight] + ".lora_b", rank,
                                   graph.weights[weight].rows, parts);
        stacks_[weight] = {a, append_weight(result, b), mask};
    }
}

uint32_t AdapterNodes::write(VariantWriter &writer, const bp_node &node, AdapterUse use) {
    uint32_t y = writer.copy(node);
    for (const uint32_t input : node.inputs) {
        if (const auto waiting = deferred_.find(input); waiting != deferred_.end()) {
            const auto [reduced, b] = waiting->second;
            y = writer.combine(BP_OP_ADD, y, writer.matmul(reduced, b));
        }
    }
    const auto found = stacks_.find(node.weights[0]);
    if (use == AdapterUse::none || node.op != BP_OP_MATMUL || found == stacks_.end()) {
        return y;
    }

    const Stacks &stacks = found->second;
    const auto [entry, is_new] = reduced_.try_emplace({node.inputs[0], stacks.a});
    uint32_t &reduced = entry->second;
    if (is_new) {
        reduced = writer.matmul(node.inputs[0], stacks.a);
        if (use == AdapterUse::by_row) {
            const uint32_t mask = writer.input(stacks.mask, writer.width(reduced), reduced);
            reduced = writer.combine(BP_OP_MULTIPLY, reduced, mask);
        }
    }
    const std::vector<const bp_node *> readers = readers_of(plain_.graph, node.output);
    if (readers.size() == 1 && readers[0]->op == BP_OP_ADD) {
        deferred_[y] = {reduced, stacks.b};
        return y;
    }
    return writer.combine(BP_OP_ADD, y, writer.matmul(reduced, stacks.b));
}

} // namespace backplane
