#include "graph_sizing.hpp"

#include <algorithm>

#include "node_devices.hpp"
#include "placement.hpp"

namespace backplane {
namespace {

// A shared cache has room for one window or recurrent state beside this many tokens, which take
// about as much memory; and at least for a conversation with the states that are saved of it.
constexpr uint32_t tokens_per_state = 4096;
constexpr uint32_t least_states = 4;

uint32_t step_sequences(const EngineOptions &options, const Layout &layout) {
    return std::max(options.sequences, layout.seats);
}

// A token reads little of the experts and the tables, so those suffer least in the file.
void leave_in_place(Graph &graph, std::span<const WeightSource> sources, InPlace in_place) {
    const std::vector<bool> is_table = find_tables(graph);
    for (size_t i = 0; i < graph.weights.size(); ++i) {
        if (sources[i].mapping &&
            (in_place == InPlace::all || is_table[i] || graph.weights[i].depth > 1)) {
            graph.weights[i].hints |= BP_WEIGHT_KEEP_IN_PLACE;
        }
    }
}

} // namespace

uint32_t cached_sequences(const EngineOptions &options, const Layout &layout) {
    return options.sizes_cache_for_one && options.cache_tokens == 0
               ? 1
               : step_sequences(options, layout);
}

uint32_t shared_pages(const EngineOptions &options, const Layout &layout) {
    return std::max(pages_for(layout.context) + layout.spare_pages,
                    pages_for(options.cache_tokens));
}

// A state can take a hundred megabytes, so there is always room for only one usual draft.
uint32_t history_pages(const ModelGraph &model, const Layout &layout) {
    constexpr uint32_t least = 4;
    constexpr uint32_t most = 48;
    return model.keeps_history ? std::clamp(layout.seats / 2, least, most) : 0;
}

uint32_t page_count(const PlacementTask &task, const Layout &layout, const PageGroup &group,
                    const GraphLimits &limits) {
    const EngineOptions &options = task.options;
    uint32_t whole = limits.max_pages * options.sequences;
    uint32_t holders = options.sequences;
    if (options.shares_cache) {
        whole = shared_pages(options, layout);
        holders = std::clamp(whole / pages_for(std::min(tokens_per_state, layout.context)),
                             least_states, least_states + 2 * cached_sequences(options, layout));
    }
    if (group.kind == BP_CACHE_STATE) {
        return (layout.seats == 0 ? holders : std::max(holders, layout.seats + least_states)) +
               history_pages(task.model, layout);
    }

    // A sequence's window and its new tokens may each end in the middle of a page.
    const uint64_t windows = std::max<uint64_t>(uint64_t{pages_for(group.window) + 2} * holders,
                                                pages_per_seat * layout.seats) +
                             pages_for(limits.max_tokens);
    return group.window == 0 ? whole : static_cast<uint32_t>(std::min<uint64_t>(whole, windows));
}

Graph sized_graph(const PlacementTask &task, const Layout &layout, uint32_t batch) {
    const auto &[model, devices, options] = task;
    const uint32_t sequences = step_sequences(options, layout);
    const uint64_t cached = uint64_t{layout.context} * cached_sequences(options, layout);
    const uint32_t max_tokens =
        std::max(sequences, static_cast<uint32_t>(std::min<uint64_t>(batch, cached)));

    Graph graph = model.graph;
    graph.limits = {.max_tokens = max_tokens,
                    .max_selected = std::clamp(options.predictions, sequences, max_tokens),
                    .max_sequences = sequences,
                    .max_pages = pages_for(layout.context),
                    .page_table_count = static_cast<uint32_t>(model.page_groups.size())};
    for (bp_cache_info &cache : graph.caches) {
        cache.page_count =
            page_count(task, layout, model.page_groups[cache.page_table], graph.limits);
        if (cache.kind == BP_CACHE_ATTENTION) {
            cache.type = options.cache_type;
        }
    }
    if (layout.in_place != InPlace::none) {
        leave_in_place(graph, model.sources, layout.in_place);
    }
    return graph;
}

} // namespace backplane
