// Checks attention, and the paged cache behind it.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "cases.hpp"

namespace backplane::check {
namespace {

struct Layer {
    uint32_t head_size = 64;
    uint32_t cache_heads = 2;
    uint32_t group_size = 2;
    uint32_t window = 0;
    float soft_cap = 0;
    bool has_sinks = false;
    uint32_t page_table = 0;
    bp_type type = BP_TYPE_F16;

    uint32_t query_heads() const { return cache_heads * group_size; }
    float scale() const { return 1 / std::sqrt(static_cast<float>(head_size)); }
};

// Its inputs are the queries, the keys and the values, in that order.
CacheId add_layer(Trial &trial, const Layer &layer) {
    GraphBuilder &g = trial.builder();
    const CacheId cache =
        trial.cache(layer.cache_heads, layer.head_size, layer.page_table, layer.type);
    const ValueId q = g.input(layer.query_heads() * layer.head_size);
    const ValueId k = g.input(layer.cache_heads * layer.head_size);
    const ValueId v = g.input(layer.cache_heads * layer.head_size);
    const WeightId sinks = layer.has_sinks
                               ? trial.vector(trial.random().normal(layer.query_heads(), 2, 2))
                               : WeightId();
    g.output(g.attention(q, k, v, cache, {layer.scale(), layer.soft_cap, layer.window, sinks}));
    return cache;
}

void check_layer(Trial &trial, const Layer &layer) {
    add_layer(trial, layer);
    trial.compile();
    trial.run_every_size();
    trial.run_mixed_batches();
}

void check_long_context(Trial &trial, const Layer &layer) {
    add_layer(trial, layer);
    trial.compile();
    Sequence deep;
    Sequence shallow;
    while (deep.length < 1500) {
        trial.run(trial.step({{&deep, 128}}));
    }
    trial.run(trial.step({{&deep, 1}}));
    trial.run(trial.step({{&shallow, 3}, {&deep, 1}}));
    trial.run(trial.step({{&deep, 4}, {&shallow, 1}}));
    trial.run(trial.step({{&shallow, 20}, {&deep, 50}}));
    trial.run(trial.step({{&deep, 9}, {&shallow, 2}}));
}

// Sequences of different lengths take one token or a draft, which may reach into the next page.
void check_batch(Trial &trial, const Layer &layer) {
    add_layer(trial, layer);
    trial.compile();
    std::vector<Sequence> sequences(8);
    for (Sequence &sequence : sequences) {
        for (const uint32_t length = 20 + trial.random().below(280); sequence.length < length;) {
            trial.run(trial.step({{&sequence, std::min(length - sequence.length, 128U)}}));
        }
    }
    for (const uint32_t max_tokens : {1, 8, 8, 12, 1}) {
        std::vector<Chunk> chunks;
        for (Sequence &sequence : sequences) {
            chunks.push_back({&sequence, 1 + trial.random().below(max_tokens)});
        }
        trial.run(trial.step(chunks));
    }
}

void check_many_sequences(Trial &trial) {
    add_layer(trial, {});
    trial.compile();
    std::vector<Sequence> sequences(Trial::default_limits.max_sequences);
    for (const uint32_t max_tokens : {4, 4, 1, 1}) {
        std::vector<Chunk> chunks;
        for (const uint32_t i : trial.random().permutation(sequences.size())) {
            chunks.push_back({&sequences[i], 1 + trial.random().below(max_tokens)});
        }
        trial.run(trial.step(chunks));
    }
}

// Scores are multiples of 200, so exp overflows unless the largest is taken off first. Equal keys
// give equal scores at any precision.
void check_large_scores(Trial &trial) {
    const Layer layer;
    add_layer(trial, layer);
    trial.compile();
    trial.run_every_size([&](Step &step) {
        std::vector<float> &queries = step.inputs[0];
        std::vector<float> &keys = step.inputs[1];
        for (size_t i = 0; i < queries.size(); ++i) {
            queries[i] = i % layer.head_size == 0 ? trial.random().sign() * 40 : 0;
        }
        std::ranges::transform(keys, keys.begin(), [](float x) { return 40 * std::trunc(x / 3); });
    });
}

// The pages' last owner left values in them that would swamp the new ones.
void check_page_reuse(Trial &trial, bp_type type) {
    add_layer(trial, {.type = type});
    trial.compile();
    trial.run_every_size([](Step &step) {
        std::vector<float> &values = step.inputs[2];
        std::ranges::transform(values, values.begin(), [](float x) { return 1000 * x; });
    });
    trial.run_mixed_batches();
}

void check_shared_pages(Trial &trial, uint32_t prefix_length, bp_type type) {
    add_layer(trial, {.type = type});
    add_layer(trial, {.head_size = 80, .page_table = 1, .type = type});
    trial.compile();
    Sequence parent;
    trial.run(trial.step({{&parent, prefix_length}}));
    Sequence first = trial.fork(parent);
    Sequence second = trial.fork(parent);
    trial.run(trial.step({{&first, 1}, {&parent, 5}, {&second, 70}}));
    trial.run(trial.step({{&parent, 1}, {&first, 1}, {&second, 1}}));
}

void check_copy_behind_a_step(Trial &trial) {
    add_layer(trial, {});
    trial.compile();
    Sequence parent;
    trial.submit(trial.step({{&parent, 100}}));
    Sequence child = trial.fork(parent);
    trial.submit(trial.step({{&child, 2}, {&parent, 1}}));
    trial.wait();
    trial.wait();
}

void check_read_only(Trial &trial, bp_type type) {
    GraphBuilder &g = trial.builder();
    const Layer layer{.type = type};
    const CacheId cache = add_layer(trial, layer);
    const ValueId queries = g.input(3 * layer.cache_heads * layer.head_size);
    g.output(g.attention(queries, {}, {}, cache, {.scale = layer.scale(), .window = 50}));
    trial.compile();
    trial.run_every_size();
    trial.run_mixed_batches();
}

// A rejected draft leaves keys and values past the end of its sequence, which later steps replace.
void check_rollback(Trial &trial, bp_type type) {
    add_layer(trial, {.type = type});
    trial.compile();
    Sequence sequence;
    trial.run(trial.step({{&sequence, 58}}));
    for (const uint32_t kept : {1, 3, 2, 8, 1}) {
        trial.run(trial.step({{&sequence, 8}}));
        sequence.length -= 8 - kept;
    }
    trial.run(trial.step({{&sequence, 1}}));
}

void check_two_page_tables(Trial &trial) {
    add_layer(trial, {.window = 40, .page_table = 1});
    add_layer(trial, {.head_size = 128, .cache_heads = 1});
    trial.compile();
    trial.run_every_size();
    trial.run_mixed_batches();
}

} // namespace

void add_attention_cases(Cases &cases) {
    const auto add = [&](const std::string &name, const Layer &layer) {
        cases.add("attention " + name, [=](Trial &trial) { check_layer(trial, layer); });
    };
    for (const uint32_t head_size : {8, 64, 80, 128, 256, 512}) {
        for (const uint32_t group_size : {1, 3, 4, 8}) {
            const uint32_t cache_heads = head_size * group_size > 256 ? 1 : 3;
            add(fmt::format("head {}, {} groups of {}", head_size, cache_heads, group_size),
                {head_size, cache_heads, group_size});
        }
    }
    for (const uint32_t window : {1, 7, 64, 100}) {
        add(fmt::format("window {}", window), {.window = window});
    }
    add("soft cap", {.soft_cap = 1.5F});
    add("sinks", {.has_sinks = true});
    add("window, soft cap and sinks",
        {.head_size = 80, .group_size = 3, .window = 70, .soft_cap = 2, .has_sinks = true});

    for (const uint32_t head_size : {8, 64, 80, 128, 256, 512}) {
        add(fmt::format("q8_0 head {}", head_size), {.head_size = head_size, .type = BP_TYPE_Q8_0});
    }
    add("q8_0 window, soft cap and sinks",
        {.group_size = 3, .window = 70, .soft_cap = 2, .has_sinks = true, .type = BP_TYPE_Q8_0});

    for (const bp_type type : {BP_TYPE_F16, BP_TYPE_Q8_0}) {
        const std::string name = type == BP_TYPE_F16 ? "attention " : "attention q8_0 ";
        cases.add(name + "long context", [=](Trial &trial) {
            check_long_context(trial, {.cache_heads = 1, .type = type});
        });
        cases.add(name + "page reuse", [=](Trial &trial) { check_page_reuse(trial, type); });
        cases.add(name + "shared pages",
                  [=](Trial &trial) { check_shared_pages(trial, 128, type); });
        cases.add(name + "copy_page", [=](Trial &trial) { check_shared_pages(trial, 100, type); });
        cases.add(name + "rollback", [=](Trial &trial) { check_rollback(trial, type); });
        cases.add(name + "read only", [=](Trial &trial) { check_read_only(trial, type); });
    }
    cases.add("attention long context, many heads", [](Trial &trial) {
        check_long_context(trial, {.head_size = 8, .cache_heads = 6, .group_size = 4});
    });
    cases.add("attention long context, long window",
              [](Trial &trial) { check_long_context(trial, {.cache_heads = 1, .window = 600}); });
    cases.add("attention long context, longer window and sinks", [](Trial &trial) {
        check_long_context(trial, {.head_size = 80,
                                   .cache_heads = 1,
                                   .group_size = 3,
                                   .window = 1100,
                                   .has_sinks = true});
    });
    cases.add("attention long context, head 512", [](Trial &trial) {
        check_long_context(trial, {.head_size = 512, .cache_heads = 1, .group_size = 1});
    });
    cases.add("attention batch with drafts, many heads", [](Trial &trial) {
        check_batch(trial, {.head_size = 8, .cache_heads = 36, .group_size = 1});
    });
    cases.add("attention q8_0 batch with drafts", [](Trial &trial) {
        check_batch(trial,
                    {.head_size = 80, .cache_heads = 8, .group_size = 1, .type = BP_TYPE_Q8_0});
    });
    cases.add("attention many sequences", check_many_sequences);
    cases.add("attention large scores", check_large_scores);
    cases.add("attention copy_page behind a step in flight", check_copy_behind_a_step);
    cases.add("attention two page tables", check_two_page_tables);
}

} // namespace backplane::check
