#include "placement.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <thread>

#include <fmt/format.h>

#include "backplane/streaming.h"
#include "log.hpp"
#include "node_devices.hpp"

namespace backplane {
namespace {

// A default context shrinks to this before any layer leaves a GPU, and before weights are left in
// their file.
constexpr uint32_t comfortable_context = 8192;

// Beyond this a position is no longer exact in f32.
constexpr uint32_t max_cached_tokens = 1 << 24;

// A shared cache has room for one window or recurrent state beside this many tokens, which take
// about as much memory; and at least for a conversation with the states that are saved of it.
constexpr uint32_t tokens_per_state = 4096;
constexpr uint32_t least_states = 4;

// A seat is what one more sequence in a step needs: a row of logits, a recurrent state, and this
// many pages for a short text. All rows of logits must fit one buffer of any device.
constexpr uint32_t pages_per_seat = 4;
constexpr uint32_t max_logits = 1 << 27;

// A shared cache takes this much of the memory that is left beside one context, its seats included.
constexpr double cache_share = 1.0 / 2;
constexpr double seat_share = 1.0 / 3;

// For drivers, the host's own needs, and other programs.
constexpr double usable_memory = 0.95;

// A weight crosses to the GPU in about the time that one core multiplies this many tokens by it.
constexpr uint32_t streaming_tokens_per_thread = 16;
constexpr uint32_t least_streaming_tokens = 64;

// Below this, the trips of the activations cost more than the products.
constexpr uint64_t least_streamed_matrix = 1 << 21;

bool can_stream(const Device &device) {
    const auto *streaming = device.extension<bp_streaming>(BP_EXTENSION_STREAMING);
    return streaming && streaming->can_stream(device.handle);
}

// The greatest number in [low, high] that passes a test which small numbers pass, or else `low`.
template <class Test>
uint32_t greatest_passing(uint32_t low, uint32_t high, Test passes) {
    if (low >= high || passes(high)) {
        return std::max(low, high);
    }
    while (high - low > 1) {
        const uint32_t middle = std::midpoint(low, high);
        (passes(middle) ? low : high) = middle;
    }
    return low;
}

class Planner {
public:
    Planner(const ModelGraph &model, std::span<const Device> devices, const EngineOptions &options)
        : model_(model), devices_(devices), options_(options),
          cpu_(static_cast<uint32_t>(devices.size() - 1)) {
        std::ranges::transform(devices, std::back_inserter(free_), free_memory);
    }

    Placement plan(uint32_t max_tokens) const {
        const uint32_t all_layers = cpu_ == 0 ? 0 : model_.movable_layers();
        Choice choice{.context = wanted_context(),
                      .gpu_layers = std::min(options_.gpu_layers.value_or(all_layers), all_layers),
                      .cpu_experts = options_.cpu_expert_layers.value_or(0)};

        const auto gpus_fit = [&](const Choice &tried) {
            return !shortage(within_cache_limits(tried), 0, cpu_);
        };
        Choice streamed = choice;
        streamed.gpu_layers = options_.gpu_layers ? choice.gpu_layers : 0;
        streamed.streams = true;
        choice.streams = cpu_ != 0 && can_stream(devices_[0]) && gpus_fit(streamed);
        shrink_context(choice, comfortable_context, gpus_fit);

        // Experts leave first: they are most of a layer's bytes, and a token reads few of them.
        if (!options_.cpu_expert_layers) {
            const uint32_t layers = model_.layer_count;
            choice.cpu_experts = layers - greatest_passing(0, layers, [&](uint32_t kept) {
                                     Choice tried = choice;
                                     tried.cpu_experts = layers - kept;
                                     return gpus_fit(tried);
                                 });
        }
        if (!options_.gpu_layers) {
            choice.gpu_layers = max_layers(choice, gpus_fit);
        }
        choice = within_cache_limits(choice);

        const auto cpu_fits = [&](const Choice &tried) { return !shortage(tried, cpu_, cpu_ + 1); };
        shrink_context(choice, comfortable_context, cpu_fits);
        if (!cpu_fits(choice)) {
            Choice smallest = choice;
            shrink_context(smallest, least_context, cpu_fits);
            choice.keep_in_place = !cpu_fits(smallest);
            if (choice.keep_in_place &&
                std::ranges::any_of(devices_, &Device::shares_host_memory)) {
                // Only the CPU can leave weights in their file, so it relieves an integrated GPU.
                choice.streams = false;
                if (!options_.gpu_layers) {
                    choice.gpu_layers = max_layers(choice, cpu_fits);
                }
            }
            shrink_context(choice, least_context, cpu_fits);
        }

        if (const auto problem = shortage(choice, 0, cpu_ + 1)) {
            throw std::runtime_error(*problem);
        }
        if (choice.keep_in_place) {
            log_warning(
                "the model is larger than the free memory, so it runs from its file, slowly");
        }
        if (options_.context == 0) {
            choice.context = std::min(choice.context, max_tokens);
        }
        if (options_.shares_cache && !choice.keep_in_place) {
            const std::vector<uint64_t> least = needed_bytes(arrange(choice), cpu_ + 1);
            if (options_.wanted_sequences != 0) {
                add_seats(choice, max_tokens, least);
            }
            add_spare_pages(choice, max_tokens, least);
        }
        Placement placement = arrange(choice);
        placement.sessions = options_.sessions;
        placement.bytes = needed_bytes(placement, cpu_ + 1);
        return placement;
    }

private:
    struct Choice {
        uint32_t context;
        uint32_t gpu_layers;
        uint32_t cpu_experts = 0; // layers
        bool streams = false;
        bool keep_in_place = false;
        uint32_t spare_pages = 0; // of a shared cache, beyond one context
        uint32_t seats = 0;
    };

    uint32_t wanted_context() const {
        if (options_.cache_tokens > max_cached_tokens) {
            throw std::runtime_error(fmt::format("a cache of {} tokens is above the limit of {}",
                                                 options_.cache_tokens, max_cached_tokens));
        }
        if (options_.cache_tokens != 0 && options_.cache_tokens < options_.context) {
            throw std::runtime_error(
                fmt::format("a cache of {} tokens cannot hold one context of {}; use a smaller -c",
                            options_.cache_tokens, options_.context));
        }
        const uint32_t limit =
            options_.cache_tokens != 0
                ? options_.cache_tokens
                : max_cached_tokens / (options_.shares_cache ? 1 : options_.sequences);
        if (options_.context > limit) {
            throw std::runtime_error(
                fmt::format("a context of {} tokens is above the limit of {}; use a smaller -c",
                            options_.context, limit));
        }
        if (options_.context > model_.trained_context) {
            const std::string excess =
                fmt::format("a context of {} tokens is longer than the model's {}",
                            options_.context, model_.trained_context);
            if (!model_.can_exceed_context) {
                throw std::runtime_error(excess +
                                         ", which has no later positions; use a smaller -c");
            }
            log_warning(excess + "; its text may degrade beyond that");
        }
        return options_.context != 0 ? options_.context : std::min(model_.trained_context, limit);
    }

    // Leaves a context that the user chose as it is.
    template <class Test>
    void shrink_context(Choice &choice, uint32_t floor, Test fits) const {
        if (options_.context != 0 || choice.context <= floor) {
            return;
        }
        const auto with_pages = [&](uint32_t pages) {
            Choice tried = choice;
            tried.context = std::min(choice.context, pages * BP_PAGE_TOKENS);
            return tried;
        };
        choice =
            with_pages(greatest_passing(pages_for(floor), pages_for(choice.context),
                                        [&](uint32_t pages) { return fits(with_pages(pages)); }));
    }

    // Returns how many of the choice's layers can stay on the GPUs.
    template <class Test>
    static uint32_t max_layers(Choice choice, Test fits) {
        return greatest_passing(0, choice.gpu_layers, [&](uint32_t layers) {
            choice.gpu_layers = layers;
            return fits(choice);
        });
    }

    // A device may decline a node for the size of its cache alone, as where a buffer has a limit.
    // This says whether every node keeps the device that it has with the least cache that we give.
    bool keeps_devices(const Choice &choice) const {
        Choice least = choice;
        least.spare_pages = 0;
        least.seats = 0;
        if (options_.context == 0) {
            least.context = std::min(choice.context, least_context);
        }
        const std::vector<uint32_t> node_devices =
            assign_nodes(sized_graph(least), model_.node_layers, layer_devices(least), devices_);
        const Graph graph = sized_graph(choice);
        const bp_graph view = graph.view();
        for (size_t i = 0; i < graph.nodes.size(); ++i) {
            if (graph.nodes[i].cache != BP_NONE &&
                !devices_[node_devices[i]].supports(view, graph.nodes[i])) {
                return false;
            }
        }
        return true;
    }

    Choice within_cache_limits(Choice choice) const {
        shrink_context(choice, least_context,
                       [&](const Choice &tried) { return keeps_devices(tried); });
        return choice;
    }

    std::vector<LayerDevices> layer_devices(const Choice &choice) const {
        const uint32_t gpu_layers = choice.gpu_layers;
        std::vector<double> shares = options_.split;
        if (shares.empty()) {
            for (const FreeMemory &free : std::span(free_).first(cpu_)) {
                shares.push_back(static_cast<double>(std::max<uint64_t>(free.now, 1)));
            }
        }
        shares.resize(cpu_);
        std::partial_sum(shares.begin(), shares.end(), shares.begin());

        std::vector<LayerDevices> result(model_.movable_layers() - gpu_layers, {cpu_, cpu_});
        for (uint32_t layer = 0; layer < gpu_layers; ++layer) {
            const double middle = (layer + 0.5) / gpu_layers * shares.back();
            const auto gpu =
                static_cast<uint32_t>(std::ranges::upper_bound(shares, middle) - shares.begin());
            result.push_back({gpu, gpu});
        }

        // Unless the user named the first layers, they are spread out, to relieve every GPU.
        const uint64_t moved = std::min(choice.cpu_experts, model_.layer_count);
        for (uint64_t i = 0; i < moved; ++i) {
            result[options_.cpu_expert_layers ? i : i * model_.layer_count / moved].experts = cpu_;
        }
        return result;
    }

    uint32_t sequences(const Choice &choice) const {
        return std::max(options_.sequences, choice.seats);
    }

    // Returns how many sequences the cache is sized for.
    uint32_t cached_sequences(const Choice &choice) const {
        return options_.sizes_cache_for_one && options_.cache_tokens == 0 ? 1 : sequences(choice);
    }

    uint32_t batch(const Choice &choice) const {
        const bool uses_gpu = (choice.gpu_layers > 0 || choice.streams) && devices_[0].is_gpu();
        return options_.batch != 0 ? options_.batch : uses_gpu ? 2048 : 512;
    }

    // Returns whether the devices accept the choice, and it takes at most that share of the memory
    // that is left beside the `least` bytes.
    bool can_spare(const Choice &choice, std::span<const uint64_t> least, double share) const {
        if (!keeps_devices(choice)) {
            return false;
        }
        const std::vector<uint64_t> needed = needed_bytes(arrange(choice), cpu_ + 1);
        for (uint32_t index = 0; index <= cpu_; ++index) {
            const uint64_t left =
                std::max(usable_bytes(choice, index), least[index]) - least[index];
            if (needed[index] > least[index] && static_cast<double>(needed[index] - least[index]) >
                                                    share * static_cast<double>(left)) {
                return false;
            }
        }
        return true;
    }

    // Half of each step stays for prompts.
    void add_seats(Choice &choice, uint32_t max_tokens, std::span<const uint64_t> least) const {
        const uint32_t pages = pages_for(choice.context);
        const bool is_open = options_.cache_tokens == 0;
        const auto with_seats = [&](uint32_t seats) {
            Choice tried = choice;
            tried.seats = seats;
            const uint32_t seated_pages = seats * std::min(pages, pages_per_seat);
            tried.spare_pages = is_open ? std::max(seated_pages, pages) - pages : 0;
            return tried;
        };
        const uint32_t limit = std::min(
            {options_.wanted_sequences, batch(choice) / 2, max_logits / model_.vocabulary_size(),
             is_open ? pages_for(std::min(max_tokens, max_cached_tokens)) / pages_per_seat
                     : pages_for(options_.cache_tokens)});
        choice = with_seats(greatest_passing(0, limit, [&](uint32_t seats) {
            return can_spare(with_seats(seats), least, seat_share);
        }));
    }

    // Adds no more than gives every sequence a whole context.
    void add_spare_pages(Choice &choice, uint32_t max_tokens,
                         std::span<const uint64_t> least) const {
        if (options_.cache_tokens != 0) {
            return;
        }
        const uint64_t pages = pages_for(choice.context);
        const uint64_t limit = pages_for(std::min(max_tokens, max_cached_tokens));
        const uint64_t wanted =
            std::max(pages, std::min(pages * cached_sequences(choice), limit)) - pages;
        choice.spare_pages = greatest_passing(choice.spare_pages, static_cast<uint32_t>(wanted),
                                              [&](uint32_t spare) {
                                                  Choice tried = choice;
                                                  tried.spare_pages = spare;
                                                  return can_spare(tried, least, cache_share);
                                              });
    }

    uint32_t shared_pages(const Choice &choice) const {
        return std::max(pages_for(choice.context) + choice.spare_pages,
                        pages_for(options_.cache_tokens));
    }

    uint32_t page_count(const PageGroup &group, const GraphLimits &limits,
                        const Choice &choice) const {
        uint32_t whole = limits.max_pages * options_.sequences;
        uint32_t holders = options_.sequences;
        if (options_.shares_cache) {
            whole = shared_pages(choice);
            holders = std::clamp(whole / pages_for(std::min(tokens_per_state, choice.context)),
                                 least_states, least_states + 2 * cached_sequences(choice));
        }
        if (group.kind == BP_CACHE_STATE) {
            return choice.seats == 0 ? holders : std::max(holders, choice.seats + least_states);
        }

        // A sequence's window and its new tokens may each end in the middle of a page.
        const uint64_t windows = std::max<uint64_t>(uint64_t{pages_for(group.window) + 2} * holders,
                                                    pages_per_seat * choice.seats) +
                                 pages_for(limits.max_tokens);
        return group.window == 0 ? whole
                                 : static_cast<uint32_t>(std::min<uint64_t>(whole, windows));
    }

    Graph sized_graph(const Choice &choice) const {
        Graph graph = model_.graph;
        const uint32_t max_tokens = static_cast<uint32_t>(std::max<uint64_t>(
            sequences(choice), std::min<uint64_t>(batch(choice), uint64_t{choice.context} *
                                                                     cached_sequences(choice))));
        graph.limits = {.max_tokens = max_tokens,
                        .max_selected =
                            std::clamp(options_.predictions, sequences(choice), max_tokens),
                        .max_sequences = sequences(choice),
                        .max_pages = pages_for(choice.context),
                        .page_table_count = static_cast<uint32_t>(model_.page_groups.size())};

        for (bp_cache_info &cache : graph.caches) {
            cache.page_count =
                page_count(model_.page_groups[cache.page_table], graph.limits, choice);
            if (cache.kind == BP_CACHE_ATTENTION) {
                cache.type = options_.cache_type;
            }
        }
        for (size_t i = 0; choice.keep_in_place && i < graph.weights.size(); ++i) {
            graph.weights[i].hints = model_.sources[i].mapping ? BP_WEIGHT_KEEP_IN_PLACE : 0;
        }
        return graph;
    }

    Placement arrange(const Choice &choice) const {
        Placement placement{.graph = sized_graph(choice),
                            .context = choice.context,
                            .cache_tokens =
                                options_.shares_cache ? shared_pages(choice) * BP_PAGE_TOKENS : 0,
                            .layer_counts = std::vector<uint32_t>(devices_.size())};
        for (const PageGroup &group : model_.page_groups) {
            placement.page_counts.push_back(page_count(group, placement.graph.limits, choice));
        }

        const std::vector<LayerDevices> layers = layer_devices(choice);
        std::vector<uint32_t> node_devices =
            assign_nodes(placement.graph, model_.node_layers, layers, devices_);
        for (const LayerDevices &layer : layers) {
            ++placement.layer_counts[layer.device];
        }
        for (size_t i = 0; i < node_devices.size(); ++i) {
            const bp_node &node = placement.graph.nodes[i];
            placement.cpu_expert_layers += node.op == BP_OP_EXPERT_SUM &&
                                           placement.graph.subgraph_of(node.output) == 0 &&
                                           node_devices[i] != layers[model_.node_layers[i]].device;
        }
        placement.parts = cut(placement.graph, node_devices);
        if (choice.streams) {
            add_streaming(placement, std::move(node_devices));
        }
        return placement;
    }

    // Partitions the graph, and leaves BP_OP_SAMPLE out where the host samples. The CPU must know
    // the operation too, since it takes any part that its device refuses later.
    std::vector<Part> cut(const Graph &graph, std::span<const uint32_t> node_devices) const {
        std::vector<Part> parts = partition(graph, node_devices);
        const bp_graph view = graph.view();
        for (Part &part : parts) {
            const bp_node &last = part.nodes.back();
            if (last.op == BP_OP_SAMPLE &&
                !(options_.samples_on_device && devices_[part.device].supports(view, last) &&
                  devices_[cpu_].supports(view, last))) {
                std::erase(part.outputs, last.output);
                part.nodes.pop_back();
            }
        }
        return parts;
    }

    // Attention stays with its cache, only plain matrices can stream, and the few selected rows are
    // not worth a trip.
    void add_streaming(Placement &placement, std::vector<uint32_t> node_devices) const {
        Graph &graph = placement.graph;
        const bp_graph view = graph.view();
        const std::vector<bool> of_experts = find_expert_nodes(graph);
        std::vector<uint32_t> matrices;
        for (size_t i = 0; i < graph.nodes.size(); ++i) {
            const bp_node &node = graph.nodes[i];
            const bool stays = node.op == BP_OP_EMBED || node.op == BP_OP_ROPE ||
                               node.cache != BP_NONE || of_experts[i] ||
                               graph.values[node.output].rows != BP_ROWS_TOKENS;
            if (node_devices[i] == cpu_ && !stays && devices_[0].supports(view, node)) {
                node_devices[i] = 0;
                if (node.op == BP_OP_MATMUL) {
                    matrices.push_back(node.weights[0]);
                }
            }
        }

        const uint32_t threads =
            options_.threads != 0 ? options_.threads : std::thread::hardware_concurrency();
        const uint32_t from =
            options_.stream_from != 0
                ? options_.stream_from
                : std::max(least_streaming_tokens, streaming_tokens_per_thread * threads);
        const auto is_worth_it = [&](uint32_t matrix) {
            return options_.stream_from != 0 ||
                   uint64_t{graph.weights[matrix].rows} * graph.weights[matrix].columns >=
                       least_streamed_matrix;
        };
        if (from <= graph.limits.max_tokens && std::ranges::any_of(matrices, is_worth_it)) {
            for (const uint32_t matrix : matrices) {
                graph.weights[matrix].hints |= BP_WEIGHT_STREAM;
            }
            placement.streaming_parts = cut(graph, node_devices);
            placement.stream_from = from;
        }
    }

    // Returns the estimates of the devices before `end`. The CPU's includes what the others need of
    // the host's memory, which for an integrated GPU is all that it allocates.
    std::vector<uint64_t> needed_bytes(const Placement &placement, uint32_t end) const {
        std::vector<uint64_t> bytes(devices_.size());
        for (uint32_t index = 0; index < end; ++index) {
            std::vector<bp_graph> graphs;
            for (const auto *parts : {&placement.parts, &placement.streaming_parts}) {
                for (const Part &part : *parts) {
                    if (part.device == index) {
                        graphs.push_back(part.view(placement.graph));
                    }
                }
            }
            const Device &device = devices_[index];
            if (const auto estimate =
                    graphs.empty() ? std::nullopt : estimate_memory(device, graphs)) {
                bytes[index] += estimate->device;
                bytes[cpu_] += estimate->host + estimate->host_loading;
                if (device.shares_host_memory()) {
                    bytes[cpu_] +=
                        estimate->device - std::min(estimate->device, free_[index].dedicated);
                }
            }
        }
        return bytes;
    }

    // What a model needs may come out of memory that other models were given and have not touched
    // yet. A cache that is merely generous may not.
    uint64_t usable_bytes(const Choice &choice, uint32_t index) const {
        if (devices_[index].info.memory_total == 0) {
            return UINT64_MAX;
        }
        const bool is_generous = choice.spare_pages != 0 || choice.seats != 0 ||
                                 (options_.context == 0 && choice.context > comfortable_context);
        return static_cast<uint64_t>(usable_memory *
                                     (is_generous ? free_[index].unclaimed : free_[index].now));
    }

    // Says which of the devices from `first` to `end` lacks memory, if any does.
    std::optional<std::string> shortage(const Choice &choice, uint32_t first, uint32_t end) const {
        if (first == end) {
            return std::nullopt;
        }
        const std::vector<uint64_t> needed = needed_bytes(arrange(choice), end);
        for (uint32_t index = first; index < end; ++index) {
            if (const uint64_t usable = usable_bytes(choice, index); needed[index] > usable) {
                return fmt::format("{} would need {} MiB for weights, scratch and a context of {} "
                                   "tokens, and has {} MiB to give; use a smaller -c{}",
                                   memory_users(index), needed[index] >> 20, choice.context,
                                   usable >> 20, index == cpu_ ? " or model" : " or -ngl");
            }
        }
        return std::nullopt;
    }

    // Names a device for a message, and with the CPU those that share its memory.
    std::string memory_users(uint32_t index) const {
        std::string names = devices_[index].id;
        for (const Device &device : devices_) {
            if (index == cpu_ && device.shares_host_memory()) {
                names += fmt::format(" with {}, which shares its memory,", device.id);
            }
        }
        return names;
    }

    const ModelGraph &model_;
    std::span<const Device> devices_;
    const EngineOptions &options_;
    uint32_t cpu_;
    std::vector<FreeMemory> free_; // by device
};

} // namespace

Placement place(const ModelGraph &model, std::span<const Device> devices,
                const EngineOptions &options, uint32_t max_tokens) {
    return Planner(model, devices, options).plan(max_tokens);
}

std::optional<uint32_t> smaller_cache(const Placement &placement, const EngineOptions &options) {
    const uint32_t pages = pages_for(std::max(placement.context, placement.cache_tokens));
    const uint32_t least = pages_for(options.context != 0 ? options.context : least_context);
    if (options.cache_tokens != 0 || pages <= least) {
        return std::nullopt;
    }
    return std::max(pages / 2, least) * BP_PAGE_TOKENS;
}

} // namespace backplane
