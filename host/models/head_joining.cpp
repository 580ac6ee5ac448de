// Joins a draft head to its model's graph. The two then share their weights and page tables, so the
// head's cache is saved, shared and freed with the model's.
#include <algorithm>

#include <fmt/core.h>

#include "draft_heads.hpp"
#include "variant_writer.hpp"

namespace backplane {
namespace {

const bp_node &writer_of(const Graph &graph, uint32_t value) {
    return *std::ranges::find(graph.nodes, value, &bp_node::output);
}

// Returns the input of a subgraph's output matrix.
uint32_t last_hidden_value(const Graph &graph, uint32_t subgraph) {
    const Subgraph &ports = graph.subgraphs[subgraph];
    const bp_node *node = &writer_of(graph, ports.outputs[ports.output_index(logits_port)].value);
    while (node->op != BP_OP_MATMUL) {
        node = &writer_of(graph, node->inputs[0]);
    }
    const bp_node &before = writer_of(graph, node->inputs[0]);
    return before.op == BP_OP_HADAMARD ? before.inputs[0] : before.output;
}

// Returns what a layer's first norm reads.
uint32_t layer_input(const ModelGraph &model, uint32_t subgraph, uint32_t layer) {
    for (size_t i = 0; i < model.graph.nodes.size(); ++i) {
        const bp_node &node = model.graph.nodes[i];
        if (model.node_layers[i] == layer && model.graph.subgraph_of(node.output) == subgraph &&
            (node.op == BP_OP_RMS_NORM || node.op == BP_OP_LAYER_NORM)) {
            return node.inputs[0];
        }
    }
    throw std::invalid_argument(fmt::format("it reads layer {}, which the model lacks", layer));
}

// Returns, by value, whether it leads up to a node with a cache.
std::vector<bool> find_cache_sources(const Graph &graph) {
    std::vector<bool> is_source(graph.values.size());
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
        if (node->cache != BP_NONE || is_source[node->output]) {
            is_source[node->output] = true;
            for (const uint32_t input : node->inputs) {
                if (input != BP_NONE) {
                    is_source[input] = true;
                }
            }
        }
    }
    return is_source;
}

// Writes one subgraph from nodes of the model and of the head.
class JoinedWriter : public SubgraphWriter {
public:
    using SubgraphWriter::SubgraphWriter;

    // `copies` has the new values by the old. A result has the kind of rows that its inputs have
    // now.
    void copy(const Graph &from, bp_node node, std::vector<uint32_t> &copies) {
        bp_value result = from.values[node.output];
        std::vector<uint32_t *> inputs;
        for (uint32_t &input : node.inputs) {
            if (input != BP_NONE) {
                inputs.push_back(&(input = copies[input]));
            }
        }
        const auto is_selected = [&](const uint32_t *input) {
            return shape(*input).rows == BP_ROWS_SELECTED;
        };
        if (std::ranges::any_of(inputs, is_selected)) {
            std::ranges::for_each(inputs, [&](uint32_t *input) { *input = selected(*input); });
            result.rows = BP_ROWS_SELECTED;
        } else if (node.op != BP_OP_SELECT_ROWS) {
            result.rows = BP_ROWS_TOKENS;
        }
        copies[node.output] = append(node, result);
    }
};

class Joiner {
public:
    Joiner(const ModelGraph &model, const HeadGraph &head)
        : model_(model), head_(head), own_(head.own.graph), result_(without_nodes(model)) {
        share_weights();
        share_caches();
    }

    ModelGraph join() && {
        const bool has_cache = head_.shared_caches.empty();
        result_.draft_head = {has_cache, head_.token_ids};
        for (const bool fills : has_cache ? std::vector{false, true} : std::vector{false}) {
            for (Variant variant : model_.variants) {
                variant.fills_head = fills;
                result_.variants.push_back(variant);
            }
            for (uint32_t subgraph = 0; subgraph < model_.graph.subgraphs.size(); ++subgraph) {
                write_model(subgraph, fills);
            }
        }
        write_head();
        return std::move(result_);
    }

private:
    void share_weights() {
        Graph &graph = result_.graph;
        for (size_t i = 0; i < own_.weights.size(); ++i) {
            const auto shared = head_.shared_weights.find(own_.weight_names[i]);
            const auto place = shared == head_.shared_weights.end()
                                   ? graph.weight_names.end()
                                   : std::ranges::find(graph.weight_names, shared->second);
            weights_.push_back(static_cast<uint32_t>(place - graph.weight_names.begin()));
            if (place == graph.weight_names.end()) {
                graph.weights.push_back(own_.weights[i]);
                graph.weight_names.push_back(own_.weight_names[i]);
                result_.sources.push_back(head_.own.sources[i]);
            }
        }
    }

    // A head's steps change no sequence, so its own cache can have neither a window nor a state.
    void share_caches() {
        std::vector<PageGroup> &groups = result_.page_groups;
        for (uint32_t i = 0; i < own_.caches.size(); ++i) {
            if (const auto shared = head_.shared_caches.find(i);
                shared != head_.shared_caches.end()) {
                caches_.push_back(shared->second);
                continue;
            }
            if (own_.caches[i].kind == BP_CACHE_STATE) {
                throw std::invalid_argument("it has a recurrent layer");
            }
            if (std::ranges::count(groups, PageGroup{}) == 0) {
                groups.emplace_back();
            }
            caches_.push_back(static_cast<uint32_t>(result_.graph.caches.size()));
            result_.graph.caches.emplace_back(own_.caches[i]).page_table =
                static_cast<uint32_t>(std::ranges::find(groups, PageGroup{}) - groups.begin());
        }
    }

    // The head goes where the model's last layer does, and shares the devices of both tables.
    void copy_own(JoinedWriter &writer, size_t index, std::vector<uint32_t> &copies,
                  uint32_t next_tokens = BP_NONE) const {
        bp_node node = own_.nodes[index];
        for (uint32_t &weight : node.weights) {
            weight = weight == BP_NONE ? BP_NONE : weights_[weight];
        }
        node.cache = node.cache == BP_NONE ? BP_NONE : caches_[node.cache];
        const bool is_output = head_.own.node_layers[index] == head_.own.layer_count;
        writer.set_layer(node.op == BP_OP_EMBED ? 0 : model_.layer_count - (is_output ? 0 : 1));
        if (node.op == BP_OP_EMBED && node.flags == 0 && next_tokens != BP_NONE) {
            node.flags = BP_EMBED_BY_INPUT;
            node.inputs[0] = next_tokens;
            copies[node.output] = writer.append(node, own_.values[node.output]);
        } else {
            writer.copy(own_, node, copies);
        }
    }

    void bind(const JoinedWriter &writer, const Port &port, uint32_t value,
              std::vector<uint32_t> &copies) const {
        if (writer.shape(value).width != own_.values[port.value].width) {
            throw std::invalid_argument(
                fmt::format("it was made for a model that is {} wide, and this one is {}",
                            own_.values[port.value].width, writer.shape(value).width));
        }
        copies[port.value] = value;
    }

    // Returns the hidden rows, which the head may first mix from several values of the model.
    uint32_t write_hidden(JoinedWriter &writer, std::span<const uint32_t> taps) const {
        if (own_.subgraphs.size() == 1) {
            return taps[0];
        }
        std::vector<uint32_t> copies(own_.values.size());
        for (size_t i = 0; i < taps.size(); ++i) {
            bind(writer, own_.subgraphs[1].inputs[i], taps[i], copies);
        }
        for (size_t i = 0; i < own_.nodes.size(); ++i) {
            if (own_.subgraph_of(own_.nodes[i].output) == 1) {
                copy_own(writer, i, copies);
            }
        }
        return copies[own_.subgraphs[1].outputs[0].value];
    }

    // Writes as much of the head as its cache needs.
    void write_filling(JoinedWriter &writer, uint32_t hidden) const {
        const std::vector<bool> is_needed = find_cache_sources(own_);
        const uint32_t next_tokens = writer.add_port(next_token_port, {BP_ROWS_TOKENS, 1});
        std::vector<uint32_t> copies(own_.values.size());
        bind(writer, own_.subgraphs[0].inputs.at(0), hidden, copies);
        for (size_t i = 0; i < own_.nodes.size(); ++i) {
            if (is_needed[own_.nodes[i].output]) {
                copy_own(writer, i, copies, next_tokens);
            }
        }
    }

    // To fill the head's cache, the model's last layer may have to keep all its rows.
    void write_model(uint32_t subgraph, bool fills) {
        const Graph &graph = model_.graph;
        const uint32_t last = last_hidden_value(graph, subgraph);
        std::vector<uint32_t> taps;
        for (const uint32_t layer : head_.tapped_layers) {
            taps.push_back(layer_input(model_, subgraph, layer));
        }
        taps.resize(std::max<size_t>(taps.size(), 1), last);
        bool keeps_rows = fills && std::ranges::any_of(taps, [&](uint32_t tap) {
                              return graph.values[tap].rows == BP_ROWS_SELECTED;
                          });

        JoinedWriter writer(result_);
        std::vector<uint32_t> copies(graph.values.size());
        for (const Port &port : graph.subgraphs[subgraph].inputs) {
            copies[port.value] = writer.add_port(port.name, graph.values[port.value]);
        }
        for (size_t i = 0; i < graph.nodes.size(); ++i) {
            const bp_node &node = graph.nodes[i];
            if (graph.subgraph_of(node.output) != subgraph) {
                continue;
            }
            writer.set_layer(model_.node_layers[i]);
            if (keeps_rows && node.op == BP_OP_SELECT_ROWS) {
                copies[node.output] = copies[node.inputs[0]];
                continue;
            }
            writer.copy(graph, node, copies);
            if (node.output == last) {
                keeps_rows = false;
                for (uint32_t &tap : taps) {
                    tap = fills ? copies[tap] : writer.selected(copies[tap]);
                }
                const uint32_t hidden = write_hidden(writer, taps);
                if (fills) {
                    write_filling(writer, hidden);
                }
                writer.set_layer(model_.node_layers[i]);
                writer.add_output(hidden_port, writer.selected(hidden));
                copies[last] = writer.selected(copies[last]);
            }
        }
        for (const Port &port : graph.subgraphs[subgraph].outputs) {
            writer.add_output(port.name, copies[port.value]);
        }
    }

    void write_head() {
        const Subgraph &ports = own_.subgraphs[0];
        const uint32_t width = result_.graph.values[result_.graph.output(hidden_port)].width;
        if (own_.values[own_.output(hidden_port)].width != width) {
            throw std::invalid_argument("it was made for a model of another width");
        }
        JoinedWriter writer(result_);
        std::vector<uint32_t> copies(own_.values.size());
        for (const Port &port : ports.inputs) {
            copies[port.value] = writer.add_port(port.name, own_.values[port.value]);
        }
        for (size_t i = 0; i < own_.nodes.size(); ++i) {
            const bp_node &node = own_.nodes[i];
            if (node.op == BP_OP_EMBED && node.flags == 0 &&
                own_.weights[node.weights[0]].rows < model_.vocabulary_size()) {
                throw std::invalid_argument("it embeds fewer tokens than the model has");
            }
            if (own_.subgraph_of(node.output) == 0) {
                copy_own(writer, i, copies);
            }
        }
        for (const Port &port : ports.outputs) {
            writer.add_output(port.name, copies[port.value]);
        }
    }

    const ModelGraph &model_;
    const HeadGraph &head_;
    const Graph &own_; // the head's
    ModelGraph result_;
    std::vector<uint32_t> weights_; // in the result, by the head's
    std::vector<uint32_t> caches_;
};

} // namespace

ModelGraph with_draft_head(const ModelGraph &graph, const HeadGraph &head) {
    const Graph &own = head.own.graph;
    if (std::ranges::count(own.subgraphs[0].inputs, hidden_port, &Port::name) != 1 ||
        !head.own.token_inputs.empty() || head.own.short_context != 0) {
        throw std::invalid_argument("heads of its kind are not supported");
    }
    return Joiner(graph, head).join();
}

} // namespace backplane
