#include "variant_writer.hpp"

#include <algorithm>

namespace backplane {
namespace {

bp_node node_of(uint32_t op, uint32_t first_input, uint32_t second_input = BP_NONE) {
    bp_node node{.op = op, .cache = BP_NONE};
    std::ranges::fill(node.inputs, BP_NONE);
    std::ranges::fill(node.weights, BP_NONE);
    node.inputs[0] = first_input;
    node.inputs[1] = second_input;
    return node;
}

} // namespace

ModelGraph without_nodes(const ModelGraph &model) {
    ModelGraph result = model;
    result.graph = {.limits = model.graph.limits,
                    .weights = model.graph.weights,
                    .weight_names = model.graph.weight_names,
                    .caches = model.graph.caches,
                    .subgraphs = {}};
    result.node_layers.clear();
    result.variants.clear();
    return result;
}

SubgraphWriter::SubgraphWriter(ModelGraph &result) : result_(result) {
    result.graph.subgraphs.push_back(
        {.first_value = static_cast<uint32_t>(result.graph.values.size())});
}

uint32_t SubgraphWriter::add_value(bp_value shape) {
    result_.graph.values.push_back(shape);
    return static_cast<uint32_t>(result_.graph.values.size() - 1);
}

uint32_t SubgraphWriter::add_port(const std::string &name, bp_value shape) {
    const uint32_t value = add_value(shape);
    result_.graph.inputs.push_back(value);
    result_.graph.subgraphs.back().inputs.push_back({name, value});
    return value;
}

void SubgraphWriter::add_output(const std::string &name, uint32_t value) {
    result_.graph.outputs.push_back(value);
    result_.graph.subgraphs.back().outputs.push_back({name, value});
}

uint32_t SubgraphWriter::append(bp_node node, bp_value shape) {
    node.output = add_value(shape);
    result_.graph.nodes.push_back(node);
    result_.node_layers.push_back(layer_);
    return node.output;
}

uint32_t SubgraphWriter::selected(uint32_t value) {
    const auto [entry, is_new] = selections_.try_emplace(value, value);
    if (is_new && shape(value).rows != BP_ROWS_SELECTED) {
        entry->second =
            append(node_of(BP_OP_SELECT_ROWS, value), {BP_ROWS_SELECTED, shape(value).width});
    }
    return entry->second;
}

VariantWriter::VariantWriter(const ModelGraph &plain, uint32_t subgraph, ModelGraph &result)
    : SubgraphWriter(result), plain_(plain), subgraph_(subgraph) {}

void VariantWriter::copy_nodes(const Rewrite &rewrite) {
    const Graph &graph = plain_.graph;
    std::vector<uint32_t> copies(graph.values.size());
    for (const Port &port : graph.subgraphs[subgraph_].inputs) {
        copies[port.value] = add_port(port.name, graph.values[port.value]);
    }
    for (size_t index = 0; index < graph.nodes.size(); ++index) {
        if (bp_node node = graph.nodes[index]; graph.subgraph_of(node.output) == subgraph_) {
            for (uint32_t &value : node.inputs) {
                value = value == BP_NONE ? BP_NONE : copies[value];
            }
            set_layer(plain_.node_layers[index]);
            copies[node.output] = rewrite(node, index);
        }
    }
    for (const Port &port : graph.subgraphs[subgraph_].outputs) {
        add_output(port.name, copies[port.value]);
    }
}

uint32_t VariantWriter::copy(const bp_node &node) {
    return append(node, plain_.graph.values[node.output]);
}

uint32_t VariantWriter::input(const std::string &name, uint32_t width, uint32_t like) {
    const auto [entry, is_new] = inputs_.try_emplace(name);
    if (is_new) {
        entry->second = add_port(name, {BP_ROWS_TOKENS, width});
    }
    return shape(like).rows == BP_ROWS_SELECTED ? selected(entry->second) : entry->second;
}

uint32_t VariantWriter::combine(uint32_t op, uint32_t a, uint32_t b) {
    return append(node_of(op, a, b), result_.graph.values[a]);
}

uint32_t VariantWriter::matmul(uint32_t x, uint32_t weight) {
    bp_node node = node_of(BP_OP_MATMUL, x);
    node.weights[0] = weight;
    return append(node, {result_.graph.values[x].rows, result_.graph.weights[weight].rows});
}

uint32_t append_weight(ModelGraph &model, const Tensor &matrix) {
    const auto columns = static_cast<uint32_t>(matrix.shape[0]);
    model.graph.weights.push_back({.type = matrix.type,
                                   .columns = columns,
                                   .rows = static_cast<uint32_t>(matrix.element_count() / columns),
                                   .depth = 1});
    model.graph.weight_names.push_back(matrix.name);
    model.sources.push_back({matrix.name, matrix.read});
    return static_cast<uint32_t>(model.sources.size() - 1);
}

std::vector<const bp_node *> readers_of(const Graph &graph, uint32_t value) {
    std::vector<const bp_node *> readers;
    for (const bp_node &node : graph.nodes) {
        if (std::ranges::count(node.inputs, value) != 0) {
            readers.push_back(&node);
        }
    }
    return readers;
}

} // namespace backplane
