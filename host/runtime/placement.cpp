#include "placement.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include <fmt/format.h>

#include "arrangement.hpp"
#include "graph_sizing.hpp"
#include "log.hpp"
#include "memory_budget.hpp"
#include "node_devices.hpp"
#include "partial_devices.hpp"

namespace backplane {
namespace {

// Beyond this a position is no longer exact in f32.
constexpr uint32_t max_cached_tokens = 1 << 24;

// All rows of logits must fit one buffer of any device.
constexpr uint32_t max_logits = 1 << 27;

// A shared cache takes this much of the memory that is left beside one context, its seats included.
constexpr double cache_share = 1.0 / 2;
constexpr double seat_share = 1.0 / 3;

// If no matrix has this many weights, the trips to a GPU cost more than the products.
constexpr uint64_t least_streamed_matrix = 1 << 21;

// Streamed weights cross once for each step, so steps grow to one of these lengths. For that,
// weights give up at most this share of the GPU's memory. The scratch must fit one buffer.
constexpr uint32_t streaming_batches[] = {8192, 4096};
constexpr double batch_share = 1.0 / 10;
constexpr double max_scratch_bytes = 1.75 * (1 << 30);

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

// Returns each GPU's share of the layers, which is 0 for one that would make the model slower.
std::vector<double> layer_shares(const PlacementTask &task, const MemoryBudget &budget) {
    std::vector<double> shares = task.options.split;
    shares.resize(task.cpu());
    const Graph least = sized_graph(task, {.context = BP_PAGE_TOKENS}, 1);
    for (uint32_t gpu = 0; gpu < task.cpu(); ++gpu) {
        if (!is_worth_using(task, least, gpu)) {
            shares[gpu] = 0;
        } else if (task.options.split.empty()) {
            shares[gpu] = static_cast<double>(std::max<uint64_t>(budget.free_bytes(gpu), 1));
        }
    }
    return shares;
}

// Searches for the layout that gives the GPUs what gains most for each byte.
class Planner {
public:
    explicit Planner(const PlacementTask &task)
        : model_(task.model), devices_(task.devices), options_(task.options), cpu_(task.cpu()),
          budget_(task), arranger_(task, layer_shares(task, budget_)) {}

    Placement plan(uint32_t max_tokens) const {
        Layout layout = as_asked({.context = wanted_context(), .batch = options_.batch});
        choose_streaming(layout);
        shrink_context(layout, comfortable_context, gpus_fit_);
        layout = within_cache_limits(fill_gpus(layout));
        fit_cpu(layout);
        if (const auto problem = shortage(layout, 0, cpu_ + 1)) {
            throw std::runtime_error(*problem);
        }
        if (layout.in_place != InPlace::none) {
            log_warning(
                fmt::format("the model is larger than the free memory, so {} from its file, slowly",
                            layout.in_place == InPlace::all ? "it runs" : "its experts run"));
        }
        if (options_.context == 0) {
            layout.context = std::min(layout.context, max_tokens);
        }
        lengthen_steps(layout);
        if (options_.shares_cache && layout.in_place == InPlace::none) {
            const std::vector<uint64_t> least = needed_bytes(layout);
            if (options_.wanted_sequences != 0) {
                add_seats(layout, max_tokens, least);
            }
            add_spare_pages(layout, max_tokens, least);
        }
        if (options_.sequences > arranger_.batch(layout)) {
            check_step_limits(layout);
        }
        Placement placement = arranger_.arrange(layout);
        placement.sessions = options_.sessions;
        placement.bytes = budget_.needed_bytes(placement, cpu_ + 1);
        if (!placement.cached_experts.empty() && !options_.caches_experts_at_once) {
            return with_fixed_start(std::move(placement), layout);
        }
        return placement;
    }

private:
    using Test = std::function<bool(const Layout &)>;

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
    void shrink_context(Layout &layout, uint32_t floor, const Test &fits) const {
        if (options_.context != 0 || layout.context <= floor) {
            return;
        }
        const auto with_pages = [&](uint32_t pages) {
            Layout tried = layout;
            tried.context = std::min(layout.context, pages * BP_PAGE_TOKENS);
            return tried;
        };
        layout =
            with_pages(greatest_passing(pages_for(floor), pages_for(layout.context),
                                        [&](uint32_t pages) { return fits(with_pages(pages)); }));
    }

    // Gives the GPUs all that the options let them have.
    Layout as_asked(Layout layout) const {
        const uint32_t all_layers = arranger_.first_gpu() == cpu_ ? 0 : model_.movable_layers();
        layout.gpu_layers = std::min(options_.gpu_layers.value_or(all_layers), all_layers);
        layout.cpu_experts = options_.cpu_expert_layers.value_or(0);
        layout.expert_slots = 0;
        layout.cpu_tables = false;
        return layout;
    }

    bool is_worth_streaming(const Layout &layout) const {
        if (options_.stream_from != 0) {
            return options_.stream_from <=
                   (layout.batch != 0 ? layout.batch : streaming_batches[0]);
        }
        return std::ranges::any_of(model_.graph.nodes, [&](const bp_node &node) {
            if (used_share(model_.graph, node) == 0 ||
                model_.graph.values[node.output].rows != BP_ROWS_TOKENS) {
                return false;
            }
            const bp_weight_info &matrix = model_.graph.weights[node.weights[0]];
            return uint64_t{matrix.rows} * matrix.columns * matrix.depth >= least_streamed_matrix;
        });
    }

    // Streaming comes before any weight that may leave, and so do the caches of all layers, with
    // which a prompt never leaves the GPU. Caches that would take most of it stay with their
    // layers.
    void choose_streaming(Layout &layout) const {
        const uint32_t gpu = arranger_.first_gpu();
        if (gpu == cpu_ || !can_stream(devices_[gpu]) || !is_worth_streaming(layout)) {
            return;
        }
        Layout least = layout;
        if (options_.context == 0) {
            least.context = std::min(layout.context, comfortable_context);
        }
        least.gpu_layers = options_.gpu_layers ? layout.gpu_layers : 0;
        least.cpu_experts = options_.cpu_expert_layers.value_or(model_.layer_count);
        least.cpu_tables = true;
        least.streams = true;
        layout.streams = gpus_fit_(least);

        least.gpu_caches = true;
        layout.gpu_caches = layout.streams && options_.gpu_layers != 0U && gpus_fit_(least) &&
                            (options_.gpu_layers ||
                             needed_bytes(least)[gpu] <= budget_.usable_bytes(least, gpu) / 2);
    }

    // What a token reads least of leaves first: the embeddings, then experts, and then layers.
    Layout fill_gpus(Layout layout) const {
        layout = as_asked(layout);
        if (gpus_fit_(layout)) {
            return layout;
        }
        layout.cpu_tables = true;
        if (!options_.cpu_expert_layers) {
            layout.cpu_experts = fewest_cpu_experts(layout);
            trade_layers_for_slots(layout);
        }
        if (!options_.gpu_layers) {
            layout.gpu_layers = max_layers(layout, gpus_fit_);
        }
        return layout;
    }

    uint32_t fewest_cpu_experts(Layout layout) const {
        const uint32_t layers = model_.layer_count;
        return layers - greatest_passing(0, layers, [&](uint32_t kept) {
                   layout.cpu_experts = layers - kept;
                   return gpus_fit_(layout);
               });
    }

    // Some experts of many layers serve more tokens than all experts of a few. Each further slot
    // gains less, though, and a layer with all its experts needs no trip to the CPU. So the slots
    // stop at the options' share, and whole layers get the rest.
    void trade_layers_for_slots(Layout &layout) const {
        const auto sum = std::ranges::find(model_.graph.nodes, BP_OP_EXPERT_SUM, &bp_node::op);
        if (layout.cpu_experts == 0 || options_.expert_cache == 0 || !layout.streams ||
            sum == model_.graph.nodes.end()) {
            return;
        }
        const uint32_t experts = model_.graph.weights[sum->weights[0]].depth;
        const uint32_t chosen = model_.graph.values[sum->inputs[1]].width / 2;
        const uint32_t wanted = std::max(2U, experts * options_.expert_cache / 100);
        Layout tried = layout;
        tried.expert_slots = wanted;
        tried.cpu_experts = fewest_cpu_experts(tried);
        tried.expert_slots = greatest_passing(0, experts - 1, [&](uint32_t slots) {
            Layout with_slots = tried;
            with_slots.expert_slots = slots;
            return gpus_fit_(with_slots);
        });
        if (tried.expert_slots >= std::clamp(chosen, 2U, wanted) &&
            !arranger_.arrange(tried).cached_experts.empty()) {
            layout = tried;
        }
    }

    // Only the routing can tell whether the cache beats a fixed split, so the model starts on that.
    Placement with_fixed_start(Placement cached, Layout layout) const {
        layout.expert_slots = 0;
        layout.cpu_experts = fewest_cpu_experts(layout);
        Placement fixed = arranger_.arrange(layout);
        fixed.sessions = options_.sessions;
        fixed.bytes = budget_.needed_bytes(fixed, cpu_ + 1);
        std::ranges::transform(fixed.bytes, cached.bytes, fixed.bytes.begin(), std::ranges::max);
        fixed.with_expert_cache = std::make_shared<Placement>(std::move(cached));
        return fixed;
    }

    // Returns how many of the layout's layers can stay on the GPUs.
    static uint32_t max_layers(Layout layout, const Test &fits) {
        return greatest_passing(0, layout.gpu_layers, [&](uint32_t layers) {
            layout.gpu_layers = layers;
            return fits(layout);
        });
    }

    // The context shrinks, and then weights stay in their file: only the experts, if that leaves
    // half of the memory for the pages of them that are in use.
    void fit_cpu(Layout &layout) const {
        shrink_context(layout, comfortable_context, cpu_fits_);
        Layout smallest = layout;
        shrink_context(smallest, least_context, cpu_fits_);
        if (cpu_fits_(smallest)) {
            layout = smallest;
            return;
        }
        layout.in_place = InPlace::experts;
        if (needed_bytes(layout)[cpu_] > budget_.usable_bytes(layout, cpu_) / 2) {
            layout.in_place = InPlace::all;
        }
        if (std::ranges::any_of(devices_, &Device::shares_host_memory)) {
            // Only the CPU can leave weights in their file, so it relieves an integrated GPU.
            layout.streams = layout.gpu_caches = false;
            layout.expert_slots = 0;
            if (!options_.gpu_layers) {
                layout.gpu_layers = max_layers(layout, cpu_fits_);
            }
        }
        shrink_context(layout, least_context, cpu_fits_);
    }

    void lengthen_steps(Layout &layout) const {
        if (options_.batch != 0 || !layout.streams) {
            return;
        }
        const Placement placement = arranger_.arrange(layout);
        if (placement.streaming_parts.empty()) {
            return;
        }
        const uint32_t gpu = arranger_.first_gpu();
        const auto bytes_of = [&](const Placement &arranged) {
            return static_cast<double>(budget_.needed_bytes(arranged, gpu + 1)[gpu]);
        };
        for (const uint32_t batch : streaming_batches) {
            Layout tried = layout;
            tried.batch = batch;
            const Placement longer = arranger_.arrange(tried);
            const double tokens = longer.graph.limits.max_tokens;
            const double added_tokens = tokens - placement.graph.limits.max_tokens;
            const double added_bytes = bytes_of(longer) - bytes_of(placement);
            if (added_tokens <= 0 || added_bytes / added_tokens * tokens > max_scratch_bytes ||
                longer.streaming_parts.size() != placement.streaming_parts.size()) {
                continue;
            }
            if (added_bytes <=
                batch_share * static_cast<double>(budget_.usable_bytes(tried, gpu))) {
                tried = gpus_fit_(tried) ? tried : fill_gpus(tried);
            }
            if (!shortage(tried, 0, cpu_ + 1) && arranger_.keeps_devices(tried)) {
                layout = tried;
                return;
            }
        }
    }

    // A step has at least a token for each sequence, whatever the batch is.
    void check_step_limits(const Layout &layout) const {
        for (const Part &part : arranger_.arrange(layout).parts) {
            const Device &device = devices_[part.device];
            const uint32_t limit = device.info.max_step_tokens;
            if (limit != 0 && options_.sequences > limit) {
                throw std::runtime_error(
                    fmt::format("{} takes at most {} tokens in a step, which is too few for {} "
                                "sequences; use a smaller -np",
                                device.id, limit, options_.sequences));
            }
        }
    }

    Layout within_cache_limits(Layout layout) const {
        shrink_context(layout, least_context,
                       [&](const Layout &tried) { return arranger_.keeps_devices(tried); });
        return layout;
    }

    // Returns whether the devices accept the layout, and it takes at most that share of the memory
    // that is left beside the `least` bytes.
    bool can_spare(const Layout &layout, std::span<const uint64_t> least, double share) const {
        if (!arranger_.keeps_devices(layout)) {
            return false;
        }
        const std::vector<uint64_t> needed = needed_bytes(layout);
        for (uint32_t index = 0; index <= cpu_; ++index) {
            const uint64_t left =
                std::max(budget_.usable_bytes(layout, index), least[index]) - least[index];
            if (needed[index] > least[index] && static_cast<double>(needed[index] - least[index]) >
                                                    share * static_cast<double>(left)) {
                return false;
            }
        }
        return true;
    }

    // Half of each step stays for prompts.
    void add_seats(Layout &layout, uint32_t max_tokens, std::span<const uint64_t> least) const {
        const uint32_t pages = pages_for(layout.context);
        const bool is_open = options_.cache_tokens == 0;
        const auto with_seats = [&](uint32_t seats) {
            Layout tried = layout;
            tried.seats = seats;
            const uint32_t seated_pages = seats * std::min(pages, pages_per_seat);
            tried.spare_pages = is_open ? std::max(seated_pages, pages) - pages : 0;
            return tried;
        };
        const uint32_t limit =
            std::min({options_.wanted_sequences, arranger_.batch(layout) / 2,
                      max_logits / model_.vocabulary_size(),
                      is_open ? pages_for(std::min(max_tokens, max_cached_tokens)) / pages_per_seat
                              : pages_for(options_.cache_tokens)});
        layout = with_seats(greatest_passing(0, limit, [&](uint32_t seats) {
            return can_spare(with_seats(seats), least, seat_share);
        }));
    }

    // Adds no more than gives every sequence a whole context.
    void add_spare_pages(Layout &layout, uint32_t max_tokens,
                         std::span<const uint64_t> least) const {
        if (options_.cache_tokens != 0) {
            return;
        }
        const uint64_t pages = pages_for(layout.context);
        const uint64_t limit = pages_for(std::min(max_tokens, max_cached_tokens));
        const uint64_t wanted =
            std::max(pages, std::min(pages * cached_sequences(options_, layout), limit)) - pages;
        layout.spare_pages = greatest_passing(layout.spare_pages, static_cast<uint32_t>(wanted),
                                              [&](uint32_t spare) {
                                                  Layout tried = layout;
                                                  tried.spare_pages = spare;
                                                  return can_spare(tried, least, cache_share);
                                              });
    }

    std::vector<uint64_t> needed_bytes(const Layout &layout) const {
        return budget_.needed_bytes(arranger_.arrange(layout), cpu_ + 1);
    }

    std::optional<std::string> shortage(const Layout &layout, uint32_t first, uint32_t end) const {
        return budget_.shortage(layout, arranger_.arrange(layout), first, end);
    }

    const ModelGraph &model_;
    std::span<const Device> devices_;
    const EngineOptions &options_;
    uint32_t cpu_;
    MemoryBudget budget_;
    Arranger arranger_;

    const Test gpus_fit_ = [this](const Layout &layout) {
        return cpu_ == 0 || !shortage(within_cache_limits(layout), 0, cpu_);
    };
    const Test cpu_fits_ = [this](const Layout &layout) {
        return !shortage(layout, cpu_, cpu_ + 1);
    };
};

} // namespace

Placement place(const ModelGraph &model, std::span<const Device> devices,
                const EngineOptions &options, uint32_t max_tokens) {
    return Planner({model, devices, options}).plan(max_tokens);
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
