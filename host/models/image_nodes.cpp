#include "image_nodes.hpp"

#include <algorithm>

#include "model_builder.hpp"
#include "tensor_views.hpp"

namespace backplane {
namespace {

// Pairs take turns among time, row and column, for as long as the section of each lasts.
std::vector<float> interleaved_axes(const Model &model, uint32_t pairs) {
    const auto architecture = model.metadata.get<std::string>("general.architecture");
    const auto find = [&](const char *key) {
        return model.metadata.find_array<uint32_t>(architecture + key);
    };
    // Ollama has another name for them, and its first files of Qwen3-VL have none.
    auto sections = find(".rope.dimension_sections");
    sections = sections ? sections : find(".rope.mrope_section");
    if (!sections && architecture.starts_with("qwen3vl")) {
        sections = {24, 20, 20};
    }
    if (!sections || sections->size() < 3) {
        throw std::invalid_argument("it lacks the key rope.dimension_sections, which this tower's "
                                    "images need; use the projector that is published with it");
    }
    std::vector<float> axes(pairs);
    for (uint32_t pair = 0; pair < pairs; ++pair) {
        axes[pair] = static_cast<float>(pair / 3 < (*sections)[pair % 3] ? pair % 3 : 0);
    }
    return axes;
}

// Where the model scales its embeddings, the tower's rows take the place of the scaled ones.
size_t find_embedding(const Graph &graph) {
    const auto embeds_tokens = [](const bp_node &node) {
        return node.op == BP_OP_EMBED && node.flags == 0;
    };
    const bp_node *node = &*std::ranges::find_if(graph.nodes, embeds_tokens);
    for (auto readers = readers_of(graph, node->output);
         readers.size() == 1 && (readers[0]->op == BP_OP_SCALE || readers[0]->op == BP_OP_HADAMARD);
         readers = readers_of(graph, node->output)) {
        node = readers[0];
    }
    return node - graph.nodes.data();
}

// A RoPE that takes its positions from an input NAME reads the port "coordinates at NAME".
std::string coordinates_for(const Graph &graph, const bp_node &rope) {
    for (const Port &port : graph.subgraphs[graph.subgraph_of(rope.output)].inputs) {
        if (port.value == rope.inputs[1]) {
            return std::string(coordinates_port) + " at " + port.name;
        }
    }
    return coordinates_port;
}

} // namespace

ImageNodes::ImageNodes(const Model &model, const ModelGraph &plain, ModelGraph &result)
    : plain_(plain), tower_(describe_tower(model.tower)), looks_ahead_(plain.movable_layers()),
      embedding_(find_embedding(plain.graph)) {
    for (const bp_node &node : plain.graph.nodes) {
        if (tower_.has_coordinates && node.op == BP_OP_ROPE && !axes_.contains(node.weights[0])) {
            const uint32_t pairs = plain.graph.weights[node.weights[0]].columns;
            axes_[node.weights[0]] =
                append_weight(result, make_vector("RoPE axes", interleaved_axes(model, pairs)));
        }
    }
    if (tower_.ahead != Tower::Ahead::nowhere) {
        result.whole_tile_tokens = tower_.max_tile_tokens;
        ModelBuilder layers(model, 0);
        for (uint32_t layer = 0; layer < plain.layer_count; ++layer) {
            layers.begin_layer(layer);
            looks_ahead_[layer] =
                tower_.ahead == Tower::Ahead::everywhere || layers.attention_shape().is_local;
        }
    }
}

bp_node ImageNodes::adjusted(VariantWriter &writer, bp_node node, size_t plain_index) const {
    if (node.op == BP_OP_ROPE && tower_.has_coordinates) {
        node.flags |= BP_ROPE_BY_COORDINATES;
        node.inputs[1] = writer.input(
            coordinates_for(plain_.graph, plain_.graph.nodes[plain_index]), 3, node.inputs[0]);
        node.weights[1] = axes_.at(node.weights[0]);
    } else if (node.op == BP_OP_ATTENTION && looks_ahead_[plain_.node_layers[plain_index]]) {
        node.flags |= BP_ATTENTION_AHEAD;
        node.inputs[3] = writer.input(ahead_port, 1, node.inputs[0]);
    }
    return node;
}

uint32_t ImageNodes::joined(VariantWriter &writer, uint32_t y, size_t plain_index) const {
    const auto add_rows = [&](const std::string &port) {
        y = writer.combine(BP_OP_ADD, y, writer.input(port, writer.width(y), y));
    };
    const std::vector<uint32_t> &layers = plain_.node_layers;
    if (plain_index % (layers.size() / plain_.graph.subgraphs.size()) == embedding_) {
        y = writer.combine(BP_OP_SCALE_ROWS, y, writer.input(kept_port, 1, y));
        add_rows(given_port);
    }
    const uint32_t layer = layers[plain_index];
    if (layer < std::min<size_t>(tower_.deepstack_layers.size(), plain_.layer_count) &&
        layers[plain_index + 1] != layer) {
        add_rows(deepstack_port(layer));
    }
    return y;
}

} // namespace backplane
