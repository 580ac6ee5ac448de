#include "model_slice.hpp"

#include <algorithm>
#include <set>
#include <stdexcept>

namespace backplane::cluster {
namespace {

// Those that are written before the layer, and read in it or later.
std::vector<uint32_t> values_crossing(const ModelGraph &model, uint32_t layer) {
    std::set<uint32_t> written;
    std::set<uint32_t> crossing;
    for (size_t i = 0; i < model.graph.nodes.size(); ++i) {
        const bp_node &node = model.graph.nodes[i];
        if (model.node_layers[i] < layer) {
            written.insert(node.output);
        } else {
            std::ranges::copy_if(node.inputs, std::inserter(crossing, crossing.end()),
                                 [&](uint32_t input) { return written.contains(input); });
        }
    }
    return {crossing.begin(), crossing.end()};
}

} // namespace

ModelSlice slice_model(const ModelGraph &model, uint32_t first_layer, uint32_t end_layer) {
    if (!model.graph.inputs.empty()) {
        throw std::runtime_error("the model takes rows from the host in each step, which a cluster "
                                 "does not carry; run it on one machine");
    }
    const bool is_last = end_layer == model.movable_layers();
    ModelSlice slice{model, values_crossing(model, first_layer),
                     is_last ? model.graph.outputs : values_crossing(model, end_layer)};
    ModelGraph &own = slice.model;
    own.has_head = is_last;
    own.layer_count = std::min(end_layer, model.layer_count) - first_layer;
    own.graph.nodes.clear();
    own.node_layers.clear();

    std::set<uint32_t> read;
    std::set<uint32_t> written;
    for (size_t i = 0; i < model.graph.nodes.size(); ++i) {
        if (const uint32_t layer = model.node_layers[i];
            layer >= first_layer && layer < end_layer) {
            const bp_node &node = own.graph.nodes.emplace_back(model.graph.nodes[i]);
            own.node_layers.push_back(layer - first_layer);
            read.insert(std::begin(node.inputs), std::end(node.inputs));
            written.insert(node.output);
        }
    }
    own.graph.inputs = slice.arriving;
    own.graph.outputs = slice.leaving;
    std::erase_if(own.graph.inputs, [&](uint32_t value) { return !read.contains(value); });
    std::erase_if(own.graph.outputs, [&](uint32_t value) { return !written.contains(value); });
    return slice;
}

} // namespace backplane::cluster
