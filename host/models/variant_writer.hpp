// Copies a subgraph of a model, so that images, adapters and draft heads can add their nodes along
// the way.
#pragma once

#include "model_graph.hpp"

namespace backplane {

// Returns the model with its weights and caches, for subgraphs and variants to be written anew.
ModelGraph without_nodes(const ModelGraph &model);

// Begins a subgraph of a model, and appends to it.
class SubgraphWriter {
public:
    explicit SubgraphWriter(ModelGraph &result);

    void set_layer(uint32_t layer) { layer_ = layer; } // of the nodes that follow

    uint32_t add_port(const std::string &name, bp_value shape);
    void add_output(const std::string &name, uint32_t value);
    uint32_t append(bp_node node, bp_value shape);

    // Returns the value's rows for the selected tokens.
    uint32_t selected(uint32_t value);

    bp_value shape(uint32_t value) const { return result_.graph.values[value]; }
    uint32_t width(uint32_t value) const { return shape(value).width; }

protected:
    ModelGraph &result_;

private:
    uint32_t add_value(bp_value shape);

    uint32_t layer_ = 0;
    std::map<uint32_t, uint32_t> selections_; // by the value
};

// Values are those of the copy, unless they are called plain.
class VariantWriter : public SubgraphWriter {
public:
    // Begins a subgraph of `result`, which has the weights and caches of `plain`.
    VariantWriter(const ModelGraph &plain, uint32_t subgraph, ModelGraph &result);

    // Gets a node whose inputs are those of the copy. Returns the value that stands for its result.
    using Rewrite = std::function<uint32_t(const bp_node &node, size_t plain_index)>;
    void copy_nodes(const Rewrite &rewrite);

    // Appends a node as it is. Its `output` is the plain value, which gives the shape.
    uint32_t copy(const bp_node &node);

    // Returns an input with the rows of `like`. A port is made at the first use of its name.
    uint32_t input(const std::string &name, uint32_t width, uint32_t like);

    uint32_t combine(uint32_t op, uint32_t a, uint32_t b); // the result has the shape of `a`
    uint32_t matmul(uint32_t x, uint32_t weight);

private:
    const ModelGraph &plain_;
    uint32_t subgraph_;
    std::map<std::string, uint32_t> inputs_; // by name
};

// Adds a weight to a finished graph, and returns its index.
uint32_t append_weight(ModelGraph &model, const Tensor &matrix);

// Returns the nodes that read a value.
std::vector<const bp_node *> readers_of(const Graph &graph, uint32_t value);

} // namespace backplane
