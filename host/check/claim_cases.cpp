// Checks what a plugin says of itself: what it declines, how much memory it takes and gives back,
// and what its properties and extensions promise.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include <fmt/core.h>

#include "backplane/helpers.h"
#include "backplane/memory.h"
#include "backplane/streaming.h"
#include "backplane/survey.hpp"
#include "conformance.hpp"
#include "offload_claims.hpp"
#include "process_watch.hpp"
#include "specimens.hpp"

namespace backplane::check {
namespace {

constexpr uint32_t unknown_number = 30000;
constexpr int64_t mebibyte = 1 << 20;

// ---- Declining ---------------------------------------------------------------------------------

// A plugin that is newer than this host may know the next flags, and ABI 1.0 had only two.
uint32_t first_unknown_flag(const Device &device) {
    uint32_t flags = 0;
    for (const uint32_t op : all_operations()) {
        flags |= plugin::flags_of(op);
    }
    const uint16_t minor = device.plugin->abi_minor;
    return minor > BP_ABI_MINOR ? 31 : minor == 0 ? 2 : std::bit_width(flags);
}

void declines_novelties_of(const Device &device, const Graph &known) {
    const bp_node &node = known.nodes.back();
    const auto require_refusal = [&](const char *novelty, const auto &change) {
        Graph graph = known;
        change(graph, graph.nodes.back());
        require(!device.supports(graph.view(), graph.nodes.back()),
                "it supports a node of {} with {} that no version of the ABI has",
                operation_name(node.op), novelty);
    };
    require_refusal("an operation", [](Graph &, bp_node &n) { n.op = unknown_number; });

    for (uint32_t bit = first_unknown_flag(device); bit < 32; ++bit) {
        require_refusal("a flag", [&](Graph &, bp_node &n) { n.flags = 1U << bit; });
    }
    if (has_matrix(node.op) || node.op == BP_OP_HEAD_MATMUL) {
        require_refusal("a weight type", [](Graph &g, bp_node &n) {
            g.weights[n.weights[0]].type = unknown_number;
        });
    }
    if (has_cache(node.op)) {
        require_refusal("a kind of cache",
                        [](Graph &g, bp_node &n) { g.caches[n.cache].kind = unknown_number; });
        require_refusal("a type of cache",
                        [](Graph &g, bp_node &n) { g.caches[n.cache].type = unknown_number; });
    }
    if (node.op == BP_OP_ACTIVATION || node.op == BP_OP_GATED_ACTIVATION ||
        node.op == BP_OP_CAUSAL_CONVOLUTION) {
        require_refusal("an activation", [](Graph &, bp_node &n) {
            n.parameters.activation.function = unknown_number;
        });
    } else if (node.op == BP_OP_ROPE) {
        require_refusal("a pairing",
                        [](Graph &, bp_node &n) { n.parameters.rope.pairing = unknown_number; });
    } else if (node.op == BP_OP_GATED_DELTA_RULE) {
        require_refusal("an order of heads",
                        [](Graph &, bp_node &n) { n.parameters.delta.order = unknown_number; });
    } else if (node.op == BP_OP_POOL_ROWS) {
        require_refusal("a kind of pooling",
                        [](Graph &, bp_node &n) { n.parameters.pool.kind = unknown_number; });
    }
}

void declines_novelties(const Device &device, uint32_t threads) {
    Trial trial(device, threads, "novelties");
    for (const uint32_t op : all_operations()) {
        add_specimen(trial, op);
        declines_novelties_of(device, trial.builder().graph());
    }
}

// ---- Estimates ---------------------------------------------------------------------------------

int64_t estimated_bytes(const Device &device, const Graph &graph, size_t copies = 1) {
    const bp_memory_estimate estimate =
        estimate_memory(device, std::vector(copies, graph.view())).value();
    return static_cast<int64_t>(estimate.device + estimate.host);
}

// Returns the bytes that the ABI's layouts would take for what a node names.
int64_t declared_bytes(const Graph &graph, const bp_node &node) {
    if (has_matrix(node.op)) {
        return static_cast<int64_t>(bp_weight_bytes(&graph.weights[node.weights[0]]));
    }
    const bp_cache_info &cache = graph.caches[node.cache];
    const uint64_t rows = cache.kind == BP_CACHE_ATTENTION ? 2 * BP_PAGE_TOKENS
                          : cache.kind == BP_CACHE_LATENT  ? BP_PAGE_TOKENS
                                                           : 1;
    return static_cast<int64_t>(bp_row_bytes(cache.type, cache.head_size) * cache.head_count *
                                rows * cache.page_count);
}

// A plugin may keep floats in half their size, but hardly in less.
void estimate_counts_once(const Device &device, Graph graph) {
    const bp_node node = graph.nodes.back();
    const std::string_view name = operation_name(node.op);
    const char *what = has_matrix(node.op) ? "matrix" : "cache";
    const int64_t small_bytes = declared_bytes(graph, node);
    const int64_t small = estimated_bytes(device, graph);

    const auto factor = static_cast<uint32_t>(256 * mebibyte / small_bytes);
    if (has_cache(node.op)) {
        graph.caches[node.cache].page_count *= factor;
    } else {
        bp_weight_info &matrix = graph.weights[node.weights[0]];
        (node.op == BP_OP_EMBED || node.op == BP_OP_MATMUL ? matrix.rows : matrix.depth) *= factor;
        if (node.op == BP_OP_MATMUL) {
            graph.values[node.output].width = matrix.rows;
        }
    }
    if (!device.supports(graph.view(), node)) {
        return;
    }
    const int64_t added = declared_bytes(graph, node) - small_bytes;
    const int64_t large = estimated_bytes(device, graph);
    require(large - small >= added * 2 / 5,
            "its estimate grows by {} MiB when the {} of {} grows by {}",
            (large - small) / mebibyte, what, name, added / mebibyte);
    require(estimated_bytes(device, graph, 2) - large < added / 4,
            "its estimate counts the {} of {} twice where two graphs share it", what, name);

    graph.weights.push_back({BP_TYPE_F32, 16384, 16384, 1});
    graph.caches.push_back({BP_CACHE_ATTENTION, BP_TYPE_F16, 8, 128, 4096});
    require(estimated_bytes(device, graph) - large < added / 4,
            "its estimate counts a weight or a cache that no node names");
}

void estimate_follows_sizes(const Device &device, uint32_t threads) {
    for (const uint32_t op :
         {BP_OP_EMBED, BP_OP_MATMUL, BP_OP_ATTENTION, BP_OP_CAUSAL_CONVOLUTION,
          BP_OP_GATED_DELTA_RULE, BP_OP_LATENT_ATTENTION, BP_OP_SELECTIVE_SCAN}) {
        Trial trial(device, threads, "estimate");
        add_specimen(trial, op, {.width = 1024, .matrix_rows = 256, .head_size = 64});
        Graph graph = trial.builder().graph();
        graph.limits = {.page_table_count = graph.limits.page_table_count};
        if (device.supports(graph.view(), graph.nodes.back())) {
            estimate_counts_once(device, graph);
        }
    }
}

// ---- Memory in use -----------------------------------------------------------------------------

struct MemoryUse : ProcessMemory {
    int64_t on_device = 0; // up to a constant; only for a device with memory of its own
};

MemoryUse memory_use(const Device &device) {
    MemoryUse use{process_memory()};
    const auto *query = device.extension<bp_memory_query>(BP_EXTENSION_MEMORY);
    bp_memory_status status{.struct_size = sizeof status};
    bp_error error{};
    if (query && !device.is_cpu() && !device.shares_host_memory() &&
        query->query(device.handle, &status, &error) == BP_OK) {
        use.on_device = -static_cast<int64_t>(status.available);
    }
    return use;
}

// Drivers fill caches of their own at first, and other programs share a device. So memory counts as
// lost only if it is lost each time.
void require_no_loss(const Device &device, int64_t allowance, const char *occasion,
                     const std::function<void()> &work) {
    work();
    int64_t least = INT64_MAX;
    for (int round = 0; round < 4 && least > allowance; ++round) {
        const MemoryUse before = memory_use(device);
        work();
        const MemoryUse after = memory_use(device);
        least = std::min(least, std::max({after.allocated - before.allocated,
                                          (after.resident - before.resident) / 4,
                                          (after.on_device - before.on_device) / 4}));
    }
    require(least <= allowance, "it keeps {} KiB or more {}", least / 1024, occasion);
}

// Every weight, cache and value has half a MiB or more, and all of it is touched.
void use_everything_once(const Device &device, uint32_t threads) {
    Trial trial(device, threads, "freeing");
    trial.use_pages(16);
    compile_supported_specimens(
        trial, {.width = 4096, .matrix_rows = 256, .vocabulary = 256, .head_size = 128},
        {.max_tokens = 32, .max_selected = 32, .max_sequences = 16, .page_table_count = 2});
    std::vector<Sequence> sequences(8);
    std::vector<Chunk> chunks;
    for (Sequence &sequence : sequences) {
        chunks.push_back({&sequence, 4});
    }
    trial.time(trial.step(chunks));
}

void frees_objects(const Device &device, uint32_t threads) {
    require_no_loss(device, 256 << 10,
                    "each time that a session with weights, caches and a program is closed",
                    [&] { use_everything_once(device, threads); });
}

void steps_keep_nothing(const Device &device, uint32_t threads) {
    Trial trial(device, threads, "steps");
    compile_supported_specimens(trial);
    Sequence sequence;
    const Step step = trial.step({{&sequence, 1}});
    require_no_loss(device, 4 << 10, "after each 100 steps", [&] {
        for (int i = 0; i < 100; ++i) {
            trial.time(step);
        }
    });
}

void add_large_weights_and_cache(Trial &trial) {
    trial.use_pages(256);
    for (const uint32_t op : {BP_OP_MATMUL, BP_OP_ATTENTION, BP_OP_ADD}) {
        add_specimen(
            trial, op,
            {.width = 8192, .matrix_rows = 8192, .head_size = 128, .heads = 8, .cache_heads = 8});
    }
}

// Nearly all of its memory is scratch memory, for the value between two matmuls.
void add_wide_value(Trial &trial) {
    GraphBuilder &g = trial.builder();
    const bp_type type = any_type(trial.device(), BP_OP_MATMUL);
    const ValueId wide = g.matmul(g.input(256), trial.matrix(type, 256, 16384));
    g.output(g.matmul(wide, trial.matrix(type, 16384, 32)));
}

// A program is measured again if it takes too much, since a driver sets itself up for the first.
template <void (*build)(Trial &)>
void takes_what_it_estimates(const Device &device, uint32_t threads) {
    constexpr int64_t slack = 24 * mebibyte;
    int64_t least = INT64_MAX;
    for (int round = 0; round < 3 && least > slack; ++round) {
        Trial trial(device, threads, "estimate");
        build(trial);
        const MemoryUse before = memory_use(device);
        trial.compile({.max_tokens = 1024, .max_pages = 16, .page_table_count = 2},
                      Trial::Declined::dropped);
        Sequence sequence;
        trial.time(trial.step({{&sequence, 1}}));
        const MemoryUse after = memory_use(device);
        const int64_t taken =
            std::max(after.allocated - before.allocated, after.resident - before.resident) +
            after.on_device - before.on_device;
        least = std::min(least, taken - estimated_bytes(device, trial.graph()) * 11 / 10);
    }
    require(least <= slack, "a program takes over {} MiB more than its estimate", least / mebibyte);
}

// It may also succeed, if it reserves only addresses.
void impossible_cache(const Device &device, uint32_t threads) {
    Trial trial(device, threads, "impossible");
    trial.use_pages(1 << 30, {0});
    add_specimen(trial, BP_OP_ATTENTION, {.head_size = 128, .heads = 8, .cache_heads = 8});
    try {
        trial.compile();
    } catch (const Unsupported &) {
        return;
    } catch (const DeviceError &error) {
        require(error.status() != BP_FAILED, "a cache of 256 TiB is not out of memory: {}",
                error.what());
        require(!std::strstr(error.what(), "gave no reason"), "{}", error.what());
    }
}

// ---- Properties and extensions -----------------------------------------------------------------

Step one_token_of(const Step &whole, Step single, uint32_t index) {
    single.tokens = {whole.tokens[index]};
    for (size_t port = 0; port < single.inputs.size(); ++port) {
        std::vector<float> &row = single.inputs[port];
        std::copy_n(&whole.inputs[port][index * row.size()], row.size(), row.begin());
    }
    return single;
}

// Two sequences get the same tokens: one in steps of several, and the other one at a time.
// The claim does not cover recurrent states, since the host never drafts with those, nor the
// operations whose rows depend on later ones.
void is_invariant(const Device &device, uint32_t threads) {
    Trial trial(device, threads, "invariance");
    const uint32_t claim = device.info.invariant_tokens;
    const uint32_t most = trial.fitting(std::min(claim, Trial::default_limits.max_tokens));
    for (const uint32_t op : all_operations()) {
        if (!keeps_state(op) && op != BP_OP_ENCODER_ATTENTION && op != BP_OP_POOL_ROWS) {
            add_specimen(trial, op,
                         {.width = 1024, .head_size = op == BP_OP_CHOOSE_BLOCKS ? 16U : 64U});
        }
    }
    trial.compile(Trial::default_limits, Trial::Declined::dropped);
    const Graph &graph = trial.graph();

    Sequence together;
    Sequence apart;
    while (together.length < 140) {
        const uint32_t count = together.length == 0 ? most : 1 + trial.random().below(most);
        Step whole = trial.step({{&together, count}});
        std::ranges::sort(whole.selected);
        const Trial::Outputs expected = trial.run(whole);
        for (uint32_t i = 0; i < count; ++i) {
            const Trial::Outputs actual =
                trial.run(one_token_of(whole, trial.step({{&apart, 1}}), i));
            for (size_t port = 0; port < actual.size(); ++port) {
                const size_t width = graph.values[graph.outputs[port]].width;
                require(
                    std::memcmp(actual[port].data(), &expected[port][i * width],
                                width * sizeof(float)) == 0,
                    "it claims invariant_tokens {}, but {} gives other bits in a step of {}", claim,
                    operation_name(
                        std::ranges::find(graph.nodes, graph.outputs[port], &bp_node::output)->op),
                    count);
            }
        }
    }
}

void tells_free_memory(const Device &device, uint32_t) {
    bp_memory_status status{.struct_size = sizeof status};
    bp_error error{};
    const bp_status result = device.extension<bp_memory_query>(BP_EXTENSION_MEMORY)
                                 ->query(device.handle, &status, &error);
    require(result == BP_OK || result == BP_UNSUPPORTED, "its query fails: {:.511}", error.message);
    require(device.info.memory_total == 0 || status.available <= device.info.memory_total,
            "it has {} bytes available of {}", status.available, device.info.memory_total);
    require(status.dedicated <= status.available, "{} of its {} available bytes are dedicated",
            status.dedicated, status.available);
}

void profiles(const Device &device, uint32_t threads) {
    Trial trial(device, threads, "profile");
    compile_supported_specimens(trial);
    trial.program().start_profile();
    Sequence sequence;
    trial.submit(trial.step({{&sequence, trial.fitting(33)}}));
    trial.submit(trial.step({{&sequence, 1}}));
    for (int step = 0; step < 2; ++step) {
        trial.wait();
        const std::vector<bp_span> spans = trial.program().spans();
        require(!spans.empty(), "a timed step has no span");
        for (const bp_span &span : spans) {
            require(span.name && span.kind <= BP_SPAN_TRANSFER && span.start >= 0 &&
                        span.duration >= 0 && std::isfinite(span.start + span.duration),
                    "a span has no name, no kind or no time");
        }
    }
    trial.finish();
}

void streams_weights(const Device &device, uint32_t threads) {
    Trial trial(device, threads, "streaming");
    for (const bp_type type : {BP_TYPE_F16, BP_TYPE_Q4_K}) {
        GraphBuilder &g = trial.builder();
        g.output(g.matmul(g.input(512), trial.matrix(type, 512, 70, {.hints = BP_WEIGHT_STREAM})));
    }
    trial.compile(Trial::default_limits, Trial::Declined::dropped);
    trial.run_every_size();
    trial.finish();
}

void offloads_experts(const Device &device, uint32_t threads) {
    for (const bp_type type : {BP_TYPE_F16, BP_TYPE_Q4_K}) {
        check_offloading(device, threads, type);
    }
}

} // namespace

std::vector<DeviceCase> claim_cases() {
    using Condition = bool (*)(const Device &);
    const Condition estimates = [](const Device &d) { return d.plugin->estimate != nullptr; };
    const Condition measures = [](const Device &) { return process_memory().allocated != 0; };
    const auto can_compare = [=](const Device &d) { return estimates(d) && measures(d); };
    return {
        rule_case("abi unknown operations, flags and types", declines_novelties),
        rule_case("estimate counts each weight and cache once", estimate_follows_sizes, estimates),
        rule_case("estimate covers the weights and caches of a program",
                  takes_what_it_estimates<add_large_weights_and_cache>, can_compare),
        rule_case("estimate covers the scratch memory of a program",
                  takes_what_it_estimates<add_wide_value>, can_compare),
        rule_case("lifetime memory is given back", frees_objects, measures),
        rule_case("lifetime steps keep no memory", steps_keep_nothing, measures),
        rule_case("error a cache cannot fit", impossible_cache,
                  [](const Device &d) { return d.plugin->create_cache != nullptr; }),
        rule_case("claim invariant_tokens", is_invariant,
                  [](const Device &d) { return d.info.invariant_tokens != 0; }),
        rule_case("claim free memory", tells_free_memory,
                  [](const Device &d) {
                      return d.extension<bp_memory_query>(BP_EXTENSION_MEMORY) != nullptr;
                  }),
        rule_case("claim profile", profiles,
                  [](const Device &d) {
                      return d.extension<bp_profiling>(BP_EXTENSION_PROFILE) != nullptr;
                  }),
        rule_case("claim streaming", streams_weights, can_stream),
        rule_case("claim offload", offloads_experts, can_stream_experts),
    };
}

} // namespace backplane::check
