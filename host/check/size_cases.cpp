// Checks the sizes and the parameters that real models bring. A count of 8 or 16 bits, a fixed
// array or a constant in the place of a parameter passes every small case.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "cases.hpp"
#include "specimens.hpp"

namespace backplane::check {
namespace {

constexpr uint32_t many_sequences = 520;

void check_large_steps(Trial &trial, uint32_t op, const SpecimenShape &shape) {
    const uint32_t tokens =
        trial.fitting(has_cache(op) || op == BP_OP_ENCODER_ATTENTION ? 2100 : 8200);
    trial.use_pages(2 * many_sequences + 64);
    add_specimen(trial, op, shape);
    trial.compile({.max_tokens = tokens,
                   .max_selected = many_sequences,
                   .max_sequences = many_sequences,
                   .max_pages = tokens / BP_PAGE_TOKENS + 2,
                   .page_table_count = 2});

    std::vector<Sequence> sequences(many_sequences);
    trial.run(trial.step({{&sequences[300], tokens}}));
    for (const uint32_t most_tokens : {3, 1}) {
        std::vector<Chunk> chunks;
        for (const uint32_t i : trial.random().permutation(many_sequences)) {
            chunks.push_back({&sequences[i], 1 + trial.random().below(most_tokens)});
        }
        trial.run(trial.step(chunks));
    }
}

void check_few_steps(Trial &trial, uint32_t op, const SpecimenShape &shape) {
    add_specimen(trial, op, shape);
    trial.compile({.max_tokens = 9, .max_selected = 9, .page_table_count = 2});
    Sequence sequence;
    for (const uint32_t token_count : {9, 1}) {
        Step step = trial.step({{&sequence, token_count}});
        step.tokens.back() = op == BP_OP_EMBED ? static_cast<int32_t>(shape.vocabulary - 1) : 0;
        trial.run(std::move(step));
    }
}

// ---- Caches ------------------------------------------------------------------------------------

// The pages lie at powers of two from each other, so that some coincide if a page's number or its
// offset loses its high bits.
void check_far_pages(Trial &trial, const SpecimenShape &shape, uint32_t page_count) {
    std::vector<uint32_t> pages = {0, page_count - 1};
    for (uint32_t distance = 1; distance < page_count - 1; distance *= 2) {
        pages.push_back(distance);
    }
    trial.use_pages(page_count, pages);
    add_specimen(trial, BP_OP_ATTENTION, shape);
    trial.compile();

    std::vector<Sequence> sequences(pages.size() - 1);
    std::vector<Chunk> chunks;
    for (Sequence &sequence : sequences) {
        chunks.push_back({&sequence, 2});
    }
    trial.run(trial.step(chunks));
    Sequence copy = trial.fork(sequences[0]);
    chunks.push_back({&copy, 1});
    trial.run(trial.step(chunks));
}

// The cache has over 4 GiB where the device takes one so large. Few of its pages are touched.
void check_huge_cache(Trial &trial) {
    const SpecimenShape shape = {.head_size = 128, .heads = 8, .cache_heads = 8};
    const uint64_t page_bytes = uint64_t{4} * BP_PAGE_TOKENS * shape.cache_heads * shape.head_size;
    const auto fits = [&](uint32_t page_count) {
        GraphBuilder g;
        const ValueId x = g.input(shape.heads * shape.head_size);
        g.attention(x, x, x,
                    g.cache({BP_CACHE_ATTENTION, BP_TYPE_F16, shape.cache_heads, shape.head_size,
                             page_count}),
                    {});
        return page_count * page_bytes <= trial.device().info.memory_free / 4 &&
               trial.device().supports(g.graph().view(), g.graph().nodes[0]);
    };
    uint32_t page_count = 17408;
    while (page_count > 1024 && !fits(page_count)) {
        page_count /= 2;
    }
    check_far_pages(trial, shape, page_count);
}

// Filling so many pages would take the reference hours. So a few are filled, and each stands for
// one stretch of the context, in which it is repeated.
void check_longest_context(Trial &trial, bp_type type, uint32_t window) {
    constexpr uint32_t page_count = 131072 / BP_PAGE_TOKENS + 1;
    constexpr uint32_t filled_count = 24;
    GraphBuilder &g = trial.builder();
    const ValueId queries = g.input(2 * 32);
    const ValueId keys = g.input(32);
    g.output(g.attention(queries, keys, g.input(32), trial.cache(1, 32, 0, type),
                         {.scale = 0.2F, .window = window}));
    GraphLimits limits = Trial::default_limits;
    limits.max_pages = page_count;
    trial.compile(limits);

    // Each page's values have a mean of their own, so that leaving a stretch out shows.
    std::vector<Sequence> fillers(filled_count);
    for (Sequence &filler : fillers) {
        Step step = trial.step({{&filler, BP_PAGE_TOKENS}});
        const std::vector<float> means = trial.random().normal(32);
        for (size_t i = 0; i < step.inputs[2].size(); ++i) {
            step.inputs[2][i] += means[i % 32];
        }
        trial.run(std::move(step));
    }
    Sequence deep = {.length = (page_count - 1) * BP_PAGE_TOKENS};
    for (uint32_t page = 0; page + 1 < page_count; ++page) {
        deep.pages.push_back(fillers[page * filled_count / page_count].pages[0]);
    }
    trial.run(trial.step({{&deep, 1}}));
    trial.run(trial.step({{fillers.data(), 1}, {&deep, 3}}));
}

// ---- Parameters --------------------------------------------------------------------------------

void run_with_inputs_of_size(Trial &trial, ValueId y, float size) {
    trial.builder().output(y);
    trial.compile();
    trial.run_every_size(
        [&](Step &step) { std::ranges::for_each(step.inputs[0], [&](float &x) { x *= size; }); });
}

// The inputs are so small that epsilon matters, or so large that their squares pass f16's range.
void add_norm_parameter_cases(Cases &cases) {
    constexpr std::pair<float, float> settings[] = {{1e-6F, 1e-3F}, {1e-12F, 1e-6F}, {1e-5F, 3e4F}};
    for (const auto &setting : settings) {
        for (const uint32_t op : {BP_OP_RMS_NORM, BP_OP_LAYER_NORM}) {
            cases.add(fmt::format("{} epsilon {:g}, inputs near {:g}", operation_name(op),
                                  setting.first, setting.second),
                      [=](Trial &trial) {
                          GraphBuilder &g = trial.builder();
                          const ValueId x = g.input(96);
                          const WeightId gain = trial.vector(trial.random().normal(96, 0, 30));
                          run_with_inputs_of_size(trial,
                                                  op == BP_OP_RMS_NORM
                                                      ? g.rms_norm(x, gain, setting.first)
                                                      : g.layer_norm(x, gain, {}, setting.first),
                                                  setting.second);
                      });
        }
    }
}

// Long-context models scale their frequencies unevenly, and some leave pairs unturned.
void check_uneven_frequencies(Trial &trial, uint32_t pairing) {
    std::vector<float> table(64);
    for (size_t i = 0; i < 48; ++i) {
        table[i] = std::pow(5e5F, -static_cast<float>(i) / 64) / (i < 20 ? 1 : 8);
    }
    GraphBuilder &g = trial.builder();
    g.output(g.rope(g.input(2 * 128), trial.vector(table), {128, pairing, 1.3466F}));
    GraphLimits limits = Trial::default_limits;
    limits.max_pages = (1 << 20) / BP_PAGE_TOKENS;
    trial.compile(limits);
    for (const uint32_t position : {0, 40000, (1 << 20) - 9}) {
        Sequence sequence = {.length = position};
        trial.run(trial.step({{&sequence, 9}}));
    }
}

// The queries are as much larger as the scale is smaller than usual.
void check_attention_scale(Trial &trial, float scale, float soft_cap) {
    GraphBuilder &g = trial.builder();
    const ValueId queries = g.input(2 * 64);
    const ValueId keys = g.input(64);
    const ValueId y =
        g.attention(queries, keys, g.input(64), trial.cache(1, 64), {scale, soft_cap});
    run_with_inputs_of_size(trial, y, 0.125F / scale);
}

void add_matrix_cases(Cases &cases, bp_type type) {
    const auto add = [&](const char *op, const char *what, std::function<void(Trial &)> run) {
        cases.add(fmt::format("{} {} {}", op, type_name(type), what), std::move(run));
    };
    add("matmul", "steps of thousands of tokens",
        [=](Trial &trial) { check_large_steps(trial, BP_OP_MATMUL, {.type = type}); });
    add("matmul", "66001 rows", [=](Trial &trial) {
        check_few_steps(trial, BP_OP_MATMUL, {.type = type, .width = 32, .matrix_rows = 66001});
    });
    add("matmul", "rows of 28672", [=](Trial &trial) {
        check_few_steps(trial, BP_OP_MATMUL, {.type = type, .width = 28672});
    });

    // The scales of published files are often subnormal as f16, and some are zero.
    const auto add_weights = [&](const char *what, MatrixOptions options) {
        add("matmul", what, [=](Trial &trial) {
            GraphBuilder &g = trial.builder();
            run_with_inputs_of_size(
                trial, g.matmul(g.input(768), trial.matrix(type, 768, 40, options)), 1);
        });
        add("embed", what, [=](Trial &trial) {
            trial.builder().output(trial.builder().embed(trial.matrix(type, 768, 40, options)));
            trial.compile();
            Sequence sequence;
            trial.run(trial.step({{&sequence, 40}}));
        });
    };
    const formats::Format format = formats::format_of(type);
    const bool ends_early =
        format.has_factors() || type == BP_TYPE_NVFP4 || type == BP_TYPE_F8_E4M3;
    add_weights("small weights", {.gain = ends_early ? 0x1p-3F : 0x1p-10F});
    add_weights("blocks of zeros", {.quants = Quants::some_zero});
}

} // namespace

void add_size_cases(Cases &cases) {
    for (const uint32_t op : all_operations()) {
        const auto add = [&](const char *what, const SpecimenShape &shape, auto check) {
            cases.add(fmt::format("{} {}", operation_name(op), what),
                      [=](Trial &trial) { check(trial, op, shape); });
        };
        if (op == BP_OP_GATED_DELTA_RULE) {
            // A sequence's first row is a multiple of dot(query, key) for each pair of heads. With
            // one pair, that nearly cancels in some of so many sequences, and 16 bits cannot
            // resolve it.
            add("steps of thousands of tokens", {.heads = 4, .cache_heads = 4}, check_large_steps);
        } else if (op != BP_OP_MATMUL) {
            add("steps of thousands of tokens", {}, check_large_steps);
        }
        if (op == BP_OP_EMBED) {
            add("262144 rows", {.width = 32, .vocabulary = 262144}, check_few_steps);
        }
        const bool has_heads = op == BP_OP_ROPE || op == BP_OP_ATTENTION ||
                               op == BP_OP_GATED_DELTA_RULE || op == BP_OP_ENCODER_ATTENTION ||
                               op == BP_OP_LATENT_ATTENTION || op == BP_OP_HEAD_MATMUL ||
                               op == BP_OP_SELECTIVE_SCAN;
        add("as wide as in the largest models",
            {.width = op == BP_OP_EXPERT_MATMUL || op == BP_OP_EXPERT_SUM ? 2880U : 66048U,
             .vocabulary = op == BP_OP_EMBED ? 40U : 262144U,
             .head_size = 128,
             .heads = op == BP_OP_GATED_DELTA_RULE ? 32U : 128U,
             .cache_heads = 8,
             .experts = op == BP_OP_ROUTE_EXPERTS ? 1024U : 300U,
             .expert_rows = 4},
            check_few_steps);
        if (has_heads) {
            add("71 heads of 96", {.head_size = 96, .heads = 71}, check_few_steps);
        }
    }
    for (const bp_type type : weight_types) {
        add_matrix_cases(cases, type);
    }

    cases.add("attention 70000 pages",
              [](Trial &trial) { check_far_pages(trial, {.head_size = 8}, 70000); });
    cases.add("attention cache of gigabytes", check_huge_cache);
    cases.add("attention context of 131072",
              [](Trial &trial) { check_longest_context(trial, BP_TYPE_F16, 0); });
    cases.add("attention context of 131072, window 32768",
              [](Trial &trial) { check_longest_context(trial, BP_TYPE_F16, 32768); });
    cases.add("attention q8_0 context of 131072",
              [](Trial &trial) { check_longest_context(trial, BP_TYPE_Q8_0, 0); });

    add_norm_parameter_cases(cases);
    for (const uint32_t pairing : {BP_ROPE_ADJACENT, BP_ROPE_HALVES}) {
        cases.add(fmt::format("rope {} with uneven frequencies, up to position 1048575",
                              pairing == BP_ROPE_ADJACENT ? "adjacent" : "halves"),
                  [=](Trial &trial) { check_uneven_frequencies(trial, pairing); });
    }
    cases.add("attention scale 1", [](Trial &trial) { check_attention_scale(trial, 1, 0); });
    cases.add("attention scale 1/128",
              [](Trial &trial) { check_attention_scale(trial, 0x1p-7F, 0); });
    cases.add("attention scale 1/12, soft cap 50",
              [](Trial &trial) { check_attention_scale(trial, 1 / 12.0F, 50); });
}

} // namespace backplane::check
