#include "arrangement.hpp"

#include <algorithm>
#include <numeric>

#include "expert_parts.hpp"
#include "graph_sizing.hpp"
#include "node_devices.hpp"
#include "partial_devices.hpp"
#include "weight_rules.hpp"

namespace backplane {
namespace {

constexpr uint32_t default_cpu_batch = 512;
constexpr uint32_t default_gpu_batch = 2048;

bool names_matrix(const bp_node &node) {
    return node.op == BP_OP_MATMUL || node.op == BP_OP_HEAD_MATMUL || node.op == BP_OP_EMBED ||
           multiplies_experts(node);
}

} // namespace

Arranger::Arranger(const PlacementTask &task, std::vector<double> shares)
    : task_(task), cpu_(task.cpu()), shares_(std::move(shares)),
      first_gpu_(static_cast<uint32_t>(
          std::ranges::find_if(shares_, [](double share) { return share > 0; }) - shares_.begin())),
      ruled_devices_(apply_weight_rules(task)), is_table_(find_tables(task.model.graph)),
      of_experts_(find_expert_nodes(task.model.graph)) {
    std::partial_sum(shares_.begin(), shares_.end(), shares_.begin());
}

uint32_t Arranger::batch(const Layout &layout) const {
    const bool uses_gpus = layout.gpu_layers > 0 || layout.streams;
    uint32_t tokens = layout.batch;
    if (tokens == 0) {
        tokens =
            uses_gpus && task_.devices[first_gpu_].is_gpu() ? default_gpu_batch : default_cpu_batch;
    }
    for (uint32_t index = uses_gpus ? first_gpu_ : cpu_; index <= cpu_; ++index) {
        if (const uint32_t limit = task_.devices[index].info.max_step_tokens) {
            tokens = std::min(tokens, limit);
        }
    }
    return tokens;
}

Placement Arranger::arrange(const Layout &layout) const {
    const auto &[model, devices, options] = task_;
    Placement placement{
        .graph = sized_graph(task_, layout, batch(layout)),
        .stream_from = options.stream_from,
        .streaming_device = first_gpu_,
        .context = layout.context,
        .cache_tokens = options.shares_cache ? shared_pages(options, layout) * BP_PAGE_TOKENS : 0};
    for (const PageGroup &group : model.page_groups) {
        placement.page_counts.push_back(page_count(task_, layout, group, placement.graph.limits));
    }
    placement.history_pages = history_pages(model, layout);

    const std::vector<LayerDevices> layers = layer_devices(layout);
    const std::vector<uint32_t> wished = wished_devices(layout, layers);
    std::vector<uint32_t> node_devices =
        assign_nodes(placement.graph, model.node_layers, wished, devices);
    leave_short_runs(placement.graph, wished, devices, node_devices);
    count_layers(placement, layers, wished, node_devices);
    placement.parts = cut(placement.graph, node_devices);
    if (layout.streams) {
        add_streaming(placement, std::move(node_devices));
    }
    if (layout.expert_slots > 1) {
        add_expert_slots(placement, layers, layout.expert_slots);
    }
    return placement;
}

bool Arranger::keeps_devices(const Layout &layout) const {
    Layout least = layout;
    least.spare_pages = 0;
    least.seats = 0;
    if (task_.options.context == 0) {
        least.context = std::min(layout.context, least_context);
    }
    const std::vector<uint32_t> node_devices =
        assign_nodes(sized_graph(task_, least, batch(least)), task_.model.node_layers,
                     wished_devices(least, layer_devices(least)), task_.devices);
    const Graph graph = sized_graph(task_, layout, batch(layout));
    const bp_graph view = graph.view();
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
        if (graph.nodes[i].cache != BP_NONE &&
            !task_.devices[node_devices[i]].supports(view, graph.nodes[i])) {
            return false;
        }
    }
    return true;
}

std::vector<Arranger::LayerDevices> Arranger::layer_devices(const Layout &layout) const {
    const ModelGraph &model = task_.model;
    std::vector<LayerDevices> layers(model.movable_layers() - layout.gpu_layers, {cpu_, cpu_});
    for (uint32_t layer = 0; layer < layout.gpu_layers; ++layer) {
        const double middle = (layer + 0.5) / layout.gpu_layers * shares_.back();
        const auto gpu =
            static_cast<uint32_t>(std::ranges::upper_bound(shares_, middle) - shares_.begin());
        layers.push_back({gpu, gpu});
    }

    // Unless the user named the first layers, they are spread out, to relieve every GPU.
    const uint64_t moved = std::min(layout.cpu_experts, model.layer_count);
    for (uint64_t i = 0; i < moved; ++i) {
        layers[task_.options.cpu_expert_layers ? i : i * model.layer_count / moved].experts = cpu_;
    }

    // A layer's experts stay together, on the CPU if a rule sends any of them there.
    for (size_t i = 0; i < model.graph.nodes.size(); ++i) {
        const bp_node &node = model.graph.nodes[i];
        if (multiplies_experts(node) && ruled_devices_[node.weights[0]] != BP_NONE) {
            LayerDevices &layer = layers[model.node_layers[i]];
            layer.experts =
                std::max(layer.is_ruled ? layer.experts : 0, ruled_devices_[node.weights[0]]);
            layer.is_ruled = true;
        }
    }
    return layers;
}

std::vector<uint32_t> Arranger::wished_devices(const Layout &layout,
                                               std::span<const LayerDevices> layers) const {
    const Graph &graph = task_.model.graph;
    std::vector<uint32_t> wished;
    std::vector<uint32_t> ruled_values(graph.values.size(), BP_NONE); // the devices that make them

    // A node without a matrix follows its inputs, if rules have sent all of them to one device.
    const auto ruled_device = [&](const bp_node &node) {
        if (names_matrix(node)) {
            return ruled_devices_[node.weights[0]];
        }
        const auto agrees = [&](uint32_t input) {
            return input == BP_NONE || ruled_values[input] == ruled_values[node.inputs[0]];
        };
        return node.cache == BP_NONE && std::ranges::all_of(node.inputs, agrees)
                   ? ruled_values[node.inputs[0]]
                   : BP_NONE;
    };

    for (size_t i = 0; i < graph.nodes.size(); ++i) {
        const bp_node &node = graph.nodes[i];
        const LayerDevices &layer = layers[task_.model.node_layers[i]];
        uint32_t &device = wished.emplace_back(layer.device);
        if (of_experts_[i]) {
            device = layer.experts;
        } else if (const uint32_t ruled = ruled_device(node); ruled != BP_NONE) {
            device = ruled_values[node.output] = ruled;
        } else if (layout.cpu_tables && node.op == BP_OP_EMBED && is_table_[node.weights[0]]) {
            device = cpu_;
        } else if (layout.gpu_caches && node.cache != BP_NONE && device == cpu_) {
            // The RoPE that leads up to it goes along, since a GPU fuses the two.
            device = first_gpu_;
            for (size_t before = i; before > 0 && graph.nodes[before - 1].op == BP_OP_ROPE;) {
                wished[--before] = first_gpu_;
            }
        }
    }
    return wished;
}

// A layer counts as the CPU's if its own device has left it most of the matrices.
void Arranger::count_layers(Placement &placement, std::span<const LayerDevices> layers,
                            std::span<const uint32_t> wished,
                            std::span<const uint32_t> node_devices) const {
    const Graph &graph = placement.graph;
    std::vector<double> kept_bytes(layers.size()); // less those that it left
    for (size_t i = 0; i < graph.nodes.size() && graph.subgraph_of(graph.nodes[i].output) == 0;
         ++i) {
        const bp_node &node = graph.nodes[i];
        const uint32_t layer = task_.model.node_layers[i];
        const bool is_away = node_devices[i] != layers[layer].device;
        if (node.op == BP_OP_MATMUL) {
            kept_bytes[layer] +=
                (node_devices[i] == wished[i] ? 1 : -1) * multiplied_bytes(graph, node);
        }
        placement.cpu_expert_layers +=
            node.op == BP_OP_EXPERT_SUM && is_away && node_devices[i] == cpu_;
        placement.gpu_holds_caches |=
            node.cache != BP_NONE && is_away && wished[i] != cpu_ && layers[layer].device == cpu_;
        if (names_matrix(node) && !of_experts_[i] && is_away && node_devices[i] == wished[i]) {
            const bool is_ruled = ruled_devices_[node.weights[0]] != BP_NONE;
            placement.ruled_weights += is_ruled;
            placement.cpu_holds_tables |= !is_ruled;
        }
        if (node_devices[i] != wished[i] && node_devices[i] == cpu_ && node.op != BP_OP_SAMPLE &&
            !of_experts_[i]) {
            ++placement.declined_nodes;
        }
    }
    placement.layer_counts.resize(task_.devices.size());
    for (size_t layer = 0; layer < layers.size(); ++layer) {
        ++placement.layer_counts[kept_bytes[layer] < 0 ? cpu_ : layers[layer].device];
    }
}

// Partitions the graph, and leaves BP_OP_SAMPLE out where the host samples. The CPU must know
// the operation too, since it takes any part that its device refuses later.
std::vector<Part> Arranger::cut(const Graph &graph, std::span<const uint32_t> node_devices) const {
    std::vector<Part> parts = partition(graph, node_devices);
    const bp_graph view = graph.view();
    for (Part &part : parts) {
        const bp_node &last = part.nodes.back();
        if (last.op == BP_OP_SAMPLE &&
            !(task_.options.samples_on_device && task_.devices[part.device].supports(view, last) &&
              task_.devices[cpu_].supports(view, last))) {
            std::erase(part.outputs, last.output);
            part.nodes.pop_back();
        }
    }
    return parts;
}

// Attention stays with its cache, tables cannot stream, and the few selected rows are not worth an
// upload. A matrix that a GPU holds for another node is not streamed either.
void Arranger::add_streaming(Placement &placement, std::vector<uint32_t> node_devices) const {
    Graph &graph = placement.graph;
    const bp_graph view = graph.view();
    const Device &gpu = task_.devices[first_gpu_];
    const bool streams_experts = can_stream_experts(gpu);

    bool cpu_has_caches = false;
    std::vector<bool> is_held(graph.weights.size());
    std::vector<bool> keeps_experts(task_.model.movable_layers(), !streams_experts);
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
        const bp_node &node = graph.nodes[i];
        cpu_has_caches |= node.cache != BP_NONE && node_devices[i] == cpu_;
        if (names_matrix(node) && node_devices[i] != cpu_) {
            is_held[node.weights[0]] = true;
        }
        if (of_experts_[i] && !gpu.supports(view, node)) {
            keeps_experts[task_.model.node_layers[i]] = true;
        }
    }

    bool streams = false;
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
        const bp_node &node = graph.nodes[i];
        const uint32_t measure = node.op == BP_OP_SELECT_ROWS ? node.inputs[0] : node.output;
        const bool stays = node.op == BP_OP_EMBED || node.cache != BP_NONE ||
                           (node.op == BP_OP_ROPE && cpu_has_caches) ||
                           (of_experts_[i] && keeps_experts[task_.model.node_layers[i]]) ||
                           graph.values[measure].rows != BP_ROWS_TOKENS;
        if (node_devices[i] != cpu_ || stays || !gpu.supports(view, node)) {
            continue;
        }
        node_devices[i] = first_gpu_;
        if ((node.op == BP_OP_MATMUL || multiplies_experts(node)) && !is_held[node.weights[0]]) {
            graph.weights[node.weights[0]].hints |= BP_WEIGHT_STREAM;
            streams = true;
        }
    }
    if (streams) {
        placement.streaming_parts = cut(graph, node_devices);
    }
}

void Arranger::add_expert_slots(Placement &placement, std::span<const LayerDevices> layers,
                                uint32_t slot_count) const {
    std::vector<uint32_t> value_layers(placement.graph.values.size());
    for (size_t i = 0; i < placement.graph.nodes.size(); ++i) {
        value_layers[placement.graph.nodes[i].output] = task_.model.node_layers[i];
    }
    for (size_t index = 0; index < placement.parts.size(); ++index) {
        const Part &part = placement.parts[index];
        const LayerDevices &layer = layers[value_layers[part.nodes.front().output]];
        if (part.subgraph == 0 && part.device == cpu_ && layer.device != cpu_ && !layer.is_ruled &&
            can_cache_experts(task_.devices[layer.device])) {
            cache_experts(placement, index, slot_count, layer.device, task_.devices);
        }
    }
}

} // namespace backplane
