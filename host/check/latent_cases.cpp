// Checks latent attention with the matmuls of its heads, and sparse attention with its indexer.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "cases.hpp"

namespace backplane::check {
namespace {

// Forks share full pages and copy the last. A rejected draft leaves rows past a sequence's end.
void run_forks_and_drafts(Trial &trial) {
    Sequence parent;
    trial.extend(parent, {102});
    Sequence first = trial.fork(parent);
    Sequence second = trial.fork(parent);
    trial.run(trial.step({{&first, 1}, {&parent, 5}, {&second, 35}}));
    trial.run(trial.step({{&parent, 1}, {&first, 1}, {&second, 1}}));
    for (const uint32_t kept : {7, 8, 3, 2, 8, 1}) {
        trial.run(trial.step({{&parent, 8}, {&first, 2}}));
        parent.length -= 8 - kept;
    }
}

void run_every_way(Trial &trial) {
    trial.compile();
    trial.run_every_size();
    trial.run_mixed_batches();
    run_forks_and_drafts(trial);
}

// Fills a few pages, each of which then stands for one stretch of a long context.
void run_long_context(Trial &trial, uint32_t length, uint32_t filled_count) {
    const uint32_t page_count = length / BP_PAGE_TOKENS;
    GraphLimits limits = Trial::default_limits;
    limits.max_pages = page_count + 1;
    trial.compile(limits);
    std::vector<Sequence> fillers(filled_count);
    for (Sequence &filler : fillers) {
        trial.extend(filler, {BP_PAGE_TOKENS});
    }
    Sequence deep = {.length = length};
    for (uint32_t page = 0; page < page_count; ++page) {
        deep.pages.push_back(fillers[page * filled_count / page_count].pages[0]);
    }
    trial.extend(deep, {1});
    trial.run(trial.step({{fillers.data(), 1}, {&deep, 3}}));
    trial.extend(deep, {length > 10000 ? 1U : 35U});
    if (length <= 10000) {
        trial.run(trial.step({{&deep, 9}, {fillers.data(), 14}}));
    }
}

// ---- Latent attention --------------------------------------------------------------------------

struct LatentShape {
    uint32_t heads;
    uint32_t latent = 512;
    uint32_t rotated = 64;
    uint32_t page_table = 0;

    std::string name() const { return fmt::format("{} heads of {} + {}", heads, latent, rotated); }
    float scale() const { return 1 / std::sqrt(static_cast<float>(latent + rotated)); }
};

void add_latent_layer(Trial &trial, const LatentShape &s, float sharpness = 1) {
    GraphBuilder &g = trial.builder();
    g.output(g.latent_attention({g.input(s.heads * s.latent), g.input(s.latent),
                                 g.input(s.heads * s.rotated), g.input(s.rotated)},
                                trial.latent_cache(s.latent + s.rotated, s.page_table),
                                s.scale() * sharpness));
}

// The reference is slow at the sizes of published models, so they take fewer tokens.
void check_published_latent(Trial &trial, const LatentShape &shape) {
    add_latent_layer(trial, shape);
    trial.compile();
    Sequence a;
    Sequence b;
    trial.extend(a, {1, shape.heads > 32 ? 37U : 101U, 2, 17, 9, 1});
    trial.run(trial.step({{&b, 3}, {&a, 1}}));
    trial.run(trial.step({{&a, 1}, {&b, 1}}));
}

// As in DeepSeek's models, where each head's matrices come before and after the attention.
void check_latent_chain(Trial &trial, bp_type type) {
    constexpr LatentShape s{4, 128, 32};
    constexpr uint32_t width = 256;
    constexpr uint32_t head_size = 32;
    GraphBuilder &g = trial.builder();
    const ValueId x = g.input(width);
    const ValueId h = g.rms_norm(x, trial.gain(width), 1e-6F);
    const auto project = [&](uint32_t rows) {
        return g.matmul(h, trial.matrix(type, width, rows));
    };
    const auto by_head = [&](ValueId y, uint32_t rows) {
        return g.head_matmul(
            y, trial.matrix(BP_TYPE_F16, g.width(y) / s.heads, rows, {.depth = s.heads}));
    };
    const WeightId frequencies = trial.frequencies(s.rotated / 2);
    const ValueId compressed = project(s.latent + s.rotated);
    const ValueId y = g.latent_attention(
        {by_head(project(s.heads * head_size), s.latent),
         g.rms_norm(g.slice(compressed, 0, s.latent), trial.gain(s.latent), 1e-6F),
         g.rope(project(s.heads * s.rotated), frequencies, {s.rotated}),
         g.rope(g.slice(compressed, s.latent, s.rotated), frequencies, {s.rotated})},
        trial.latent_cache(s.latent + s.rotated), s.scale());
    g.output(g.matmul(by_head(y, head_size), trial.matrix(type, s.heads * head_size, width)));
    run_every_way(trial);
}

void add_latent_attention_cases(Cases &cases) {
    constexpr LatentShape small[] = {{1, 16, 16}, {3, 48, 32, 1}, {20, 64, 16}, {5, 256, 32}};
    for (const LatentShape &shape : small) {
        cases.add("latent_attention " + shape.name(), [=](Trial &trial) {
            add_latent_layer(trial, shape);
            run_every_way(trial);
        });
    }
    for (const uint32_t heads : {16, 20, 128}) {
        cases.add("latent_attention " + LatentShape{heads}.name(),
                  [=](Trial &trial) { check_published_latent(trial, {heads}); });
    }
    cases.add("latent_attention context of 1536, 16 heads", [](Trial &trial) {
        add_latent_layer(trial, {16});
        run_long_context(trial, 1536, 3);
    });
    cases.add("latent_attention context of 131072", [](Trial &trial) {
        add_latent_layer(trial, {2, 32, 16});
        run_long_context(trial, 131072, 24);
    });

    // Scores are whole multiples of 50, so exp overflows unless the largest is taken off first.
    cases.add("latent_attention large scores", [](Trial &trial) {
        add_latent_layer(trial, {4, 48, 16});
        trial.adjust_steps([](Step &step) {
            for (std::vector<float> &input : step.inputs) {
                std::ranges::for_each(
                    input, [](float &x) { x = 20 * std::clamp(std::trunc(x), -1.0F, 1.0F); });
            }
        });
        run_every_way(trial);
    });
    cases.add("range latent_attention, large queries", [](Trial &trial) {
        add_latent_layer(trial, {4, 48, 16}, 0x1p-20F);
        trial.adjust_steps([](Step &step) {
            for (const size_t port : {0, 2}) {
                std::ranges::for_each(step.inputs[port], [](float &x) { x *= 0x1p20F; });
            }
        });
        run_every_way(trial);
    });
    for (const bp_type type : {BP_TYPE_F16, BP_TYPE_Q4_0}) {
        cases.add("chain latent_attention " + type_name(type),
                  [=](Trial &trial) { check_latent_chain(trial, type); });
    }
}

void add_head_matmul_cases(Cases &cases) {
    const auto add = [&](const std::string &name, uint32_t columns, uint32_t rows,
                         MatrixOptions options, float size = 1) {
        cases.add(name, [=](Trial &trial) {
            GraphBuilder &g = trial.builder();
            g.output(g.head_matmul(g.input(options.depth * columns),
                                   trial.matrix(BP_TYPE_F16, columns, rows, options)));
            trial.compile();
            trial.run_every_size([=](Step &step) {
                std::ranges::for_each(step.inputs[0], [=](float &x) { x *= size; });
            });
        });
    };
    constexpr uint32_t shapes[][3] = {{1, 8, 1},      {3, 24, 43},    {5, 136, 70},
                                      {16, 128, 512}, {16, 512, 128}, {20, 192, 256}};
    for (const auto &[heads, columns, rows] : shapes) {
        add(fmt::format("head_matmul {} heads, {} x {}", heads, columns, rows), columns, rows,
            {.depth = heads});
    }
    add("head_matmul unmapped", 64, 40, {.mapping = MatrixOptions::Mapping::none, .depth = 3});
    add("head_matmul misaligned", 64, 40,
        {.mapping = MatrixOptions::Mapping::misaligned, .depth = 3});
    add("range head_matmul, large inputs", 64, 40, {.depth = 3}, 0x1p20F);
    add("range head_matmul, small inputs", 64, 40, {.depth = 3}, 0x1p-20F);
}

// ---- Sparse attention --------------------------------------------------------------------------

struct IndexerShape {
    uint32_t block_size;
    uint32_t count;
    uint32_t heads = 4;
    uint32_t head_size = 16;

    std::string name() const { return fmt::format("{} blocks of {}", count, block_size); }
};

// Its inputs must be the first two. Where they are small whole numbers, the scores are the same at
// any precision: they tie exactly or not at all, and so only one choice is right.
ValueId add_indexer(Trial &trial, const IndexerShape &s, bool is_exact) {
    GraphBuilder &g = trial.builder();
    if (is_exact) {
        trial.adjust_steps([](Step &step) {
            for (const size_t port : {0, 1}) {
                std::ranges::for_each(step.inputs[port], [](float &x) { x = std::round(2 * x); });
            }
        });
    }
    const ValueId queries = g.input(s.heads * s.head_size);
    return g.choose_blocks(queries, g.input(s.head_size), trial.latent_cache(s.head_size, 1),
                           s.block_size, s.count);
}

struct SparseShape {
    IndexerShape indexer;
    uint32_t head_size = 64;
    uint32_t cache_heads = 2;
    uint32_t group_size = 2;
    bp_type type = BP_TYPE_F16;
    bool is_turned = false; // by norms and RoPE, which plugins fuse with attention
};

void add_sparse_layer(Trial &trial, const SparseShape &s) {
    GraphBuilder &g = trial.builder();
    const ValueId blocks = add_indexer(trial, s.indexer, true);
    const WeightId frequencies = trial.frequencies(s.head_size / 8);
    const auto heads = [&](uint32_t count) {
        const ValueId x = g.input(count * s.head_size);
        return s.is_turned ? g.rope(g.rms_norm(x, trial.gain(s.head_size), 1e-6F), frequencies,
                                    {s.head_size, BP_ROPE_HALVES})
                           : x;
    };
    const ValueId q = heads(s.cache_heads * s.group_size);
    const ValueId k = heads(s.cache_heads);
    const ValueId y =
        g.attention(q, k, g.input(g.width(k)), trial.cache(s.cache_heads, s.head_size, 0, s.type),
                    {.scale = 1 / std::sqrt(static_cast<float>(s.head_size)), .blocks = blocks});
    g.output(s.is_turned ? g.matmul(y, trial.matrix(BP_TYPE_Q8_0, g.width(y), 40)) : y);
}

void add_sparse_cases(Cases &cases) {
    constexpr IndexerShape indexers[] = {{1, 1, 1},      {1, 100, 3, 48}, {4, 16, 4, 128}, {4, 512},
                                         {2, 7, 64, 32}, {16, 3, 1, 256}, {64, 2, 20, 64}};
    for (const IndexerShape &shape : indexers) {
        for (const bool is_exact : {false, true}) {
            cases.add(fmt::format("choose_blocks {}, {} heads of {}{}", shape.name(), shape.heads,
                                  shape.head_size, is_exact ? ", with ties" : ""),
                      [=](Trial &trial) {
                          trial.builder().output(add_indexer(trial, shape, is_exact));
                          run_every_way(trial);
                      });
        }
    }
    for (const uint32_t length : {4096, 262144}) {
        cases.add(fmt::format("choose_blocks context of {}", length), [=](Trial &trial) {
            trial.builder().output(add_indexer(trial, {4, 512, 4, 128}, true));
            run_long_context(trial, length, 32);
        });
    }

    constexpr SparseShape layers[] = {{{1, 1}, 8, 3, 1},
                                      {{1, 70}},
                                      {{4, 8}, 256, 1, 12},
                                      {{4, 65}, 80, 1, 3},
                                      {{16, 5}, 128, 1, 4},
                                      {{64, 2}},
                                      {{4, 20}, 80, 2, 2, BP_TYPE_Q8_0},
                                      {{32, 3}, 256, 1, 2, BP_TYPE_Q8_0}};
    for (const SparseShape &shape : layers) {
        cases.add(fmt::format("attention by blocks, {}, {} head {}", shape.indexer.name(),
                              type_name(shape.type), shape.head_size),
                  [=](Trial &trial) {
                      add_sparse_layer(trial, shape);
                      run_every_way(trial);
                  });
    }
    for (const uint32_t length : {2048, 32768}) {
        cases.add(fmt::format("attention by blocks, context of {}", length), [=](Trial &trial) {
            add_sparse_layer(trial, {{4, 512}, 256, 1, 4});
            run_long_context(trial, length, 16);
        });
    }
    cases.add("chain attention by blocks", [](Trial &trial) {
        add_sparse_layer(trial, {.indexer = {4, 10}, .is_turned = true});
        run_every_way(trial);
    });
}

} // namespace

void add_latent_cases(Cases &cases) {
    add_latent_attention_cases(cases);
    add_head_matmul_cases(cases);
    add_sparse_cases(cases);
}

} // namespace backplane::check
