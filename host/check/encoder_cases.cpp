// Checks what encoders and images need: attention both ways, pooling, RoPE by coordinates, and
// tokens that see later ones.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "cases.hpp"

namespace backplane::check {
namespace {

struct EncoderShape {
    uint32_t head_size = 64;
    uint32_t key_heads = 2;
    uint32_t group_size = 1;
    uint32_t window = 0;

    std::string name() const {
        return fmt::format("head {}, {} groups of {}{}", head_size, key_heads, group_size,
                           window == 0 ? "" : fmt::format(", window {}", window));
    }
};

// Returns how many tokens of its sequence the step has from this one on.
uint32_t tokens_left(const Step &step, size_t token) {
    return std::ranges::upper_bound(step.sequences, step.sequences[token]) -
           step.sequences.begin() - token;
}

// Its inputs are the queries, the keys and the values, in that order.
void add_encoder_layer(Trial &trial, const EncoderShape &shape, float sharpness = 1) {
    GraphBuilder &g = trial.builder();
    const uint32_t width = shape.key_heads * shape.head_size;
    const ValueId q = g.input(shape.group_size * width);
    const ValueId k = g.input(width);
    const float scale = sharpness / std::sqrt(static_cast<float>(shape.head_size));
    g.output(g.encoder_attention(q, k, g.input(width), {shape.head_size, scale, shape.window}));
}

// Runs one step of whole texts.
void run_texts(Trial &trial, const std::vector<uint32_t> &lengths) {
    std::vector<Sequence> texts(lengths.size());
    std::vector<Chunk> chunks;
    for (size_t i = 0; i < texts.size(); ++i) {
        chunks.push_back({&texts[i], lengths[i]});
    }
    trial.run(trial.step(chunks));
}

void check_short_texts(Trial &trial, const EncoderShape &shape, float sharpness = 1) {
    add_encoder_layer(trial, shape, sharpness);
    trial.compile();
    trial.run_every_size();
    trial.run_mixed_batches();
    run_texts(trial, {64, 65, 1});
    run_texts(trial, {7, 16, 1, 31, 9, 2, 33, 15, 17});
}

void check_long_texts(Trial &trial, const EncoderShape &shape, uint32_t length) {
    add_encoder_layer(trial, shape);
    trial.compile({.max_tokens = length + 140, .max_sequences = 3, .max_pages = 64});
    run_texts(trial, {3, length, 137});
}

void add_encoder_attention_cases(Cases &cases) {
    constexpr EncoderShape shapes[] = {{4, 3},         {20, 2, 3},     {32, 12},      {64, 3},
                                       {72, 2},        {80, 1, 2},     {96, 1},       {128, 2, 2},
                                       {256, 1, 3},    {512, 1},       {64, 2, 1, 1}, {32, 2, 1, 7},
                                       {64, 1, 2, 64}, {256, 1, 3, 33}};
    for (const EncoderShape &shape : shapes) {
        cases.add("encoder_attention " + shape.name(),
                  [=](Trial &trial) { check_short_texts(trial, shape); });
    }
    constexpr std::pair<EncoderShape, uint32_t> long_texts[] = {{{32, 2}, 512},
                                                                {{72, 2}, 1089},
                                                                {{64, 1}, 1024},
                                                                {{256, 1, 3, 257}, 700},
                                                                {{64, 2, 1, 65}, 2048}};
    for (const auto &text : long_texts) {
        cases.add(fmt::format("encoder_attention {}, {} tokens", text.first.name(), text.second),
                  [=](Trial &trial) { check_long_texts(trial, text.first, text.second); });
    }

    // Scores are whole multiples of 200, so exp overflows unless the largest is taken off first.
    cases.add("encoder_attention large scores", [](Trial &trial) {
        trial.adjust_steps([](Step &step) {
            std::ranges::for_each(step.inputs[0], [](float &x) { x = 40 * std::trunc(x / 2); });
            std::ranges::for_each(step.inputs[1], [](float &x) { x = 40 * std::trunc(x / 2); });
        });
        check_short_texts(trial, {});
    });
    // Only keys and values have the range of f16.
    cases.add("range encoder_attention, large queries", [](Trial &trial) {
        trial.adjust_steps([](Step &step) {
            std::ranges::for_each(step.inputs[0], [](float &x) { x *= 0x1p20F; });
        });
        check_short_texts(trial, {}, 0x1p-20F);
    });
}

void check_pooling(Trial &trial, uint32_t kind, uint32_t count, uint32_t width) {
    GraphBuilder &g = trial.builder();
    const ValueId pooled = g.pool_rows(g.input(width), kind, count);
    g.output(pooled);
    g.output(g.matmul(pooled, trial.matrix(BP_TYPE_F16, g.width(pooled), 40)));
    trial.compile();
    trial.adjust_steps([=](Step &step) {
        std::erase_if(step.selected, [&](uint32_t row) { return tokens_left(step, row) < count; });
    });
    trial.run_every_size();
    trial.run_mixed_batches();
}

void add_pooling_cases(Cases &cases) {
    for (const uint32_t width : {7, 384, 1027}) {
        for (const uint32_t count : {0, 1, 4, 9}) {
            cases.add(fmt::format("pool_rows mean of {}, width {}",
                                  count == 0 ? "all" : std::to_string(count), width),
                      [=](Trial &trial) { check_pooling(trial, BP_POOL_MEAN, count, width); });
        }
        for (const uint32_t count : {1, 4, 16}) {
            cases.add(fmt::format("pool_rows join of {}, width {}", count, width),
                      [=](Trial &trial) { check_pooling(trial, BP_POOL_JOIN, count, width); });
        }
    }
}

// Makes the first input of every step a token's coordinates, and returns them.
ValueId coordinates_input(Trial &trial, uint32_t count) {
    trial.adjust_steps([&trial](Step &step) {
        for (float &coordinate : step.inputs[0]) {
            coordinate = static_cast<float>(trial.random().below(1 << trial.random().below(18)));
        }
    });
    return trial.builder().input(count);
}

WeightId random_axes(Trial &trial, uint32_t pair_count, uint32_t axis_count) {
    std::vector<float> axes(pair_count);
    std::ranges::generate(axes,
                          [&] { return static_cast<float>(trial.random().below(axis_count)); });
    return trial.vector(axes);
}

// The same frequencies also serve other axes, and positions, which must not share their angles.
void check_coordinates(Trial &trial, RopeParameters parameters, uint32_t pair_count,
                       uint32_t axis_count) {
    GraphBuilder &g = trial.builder();
    const ValueId coordinates = coordinates_input(trial, axis_count);
    const ValueId x = g.input(3 * parameters.head_size);
    const WeightId frequencies = trial.frequencies(pair_count);
    g.output(g.rope(x, frequencies, parameters));
    parameters.coordinates = coordinates;
    for (int i = 0; i < 2; ++i) {
        parameters.axes = random_axes(trial, pair_count, axis_count);
        g.output(g.rope(x, frequencies, parameters));
    }
    trial.compile();
    trial.run_every_size();
}

// Heads are normalized and turned as in the layers whose RoPE joins attention's kernel.
void check_turned_attention(Trial &trial, bool has_cache) {
    constexpr uint32_t size = 64;
    GraphBuilder &g = trial.builder();
    const RopeParameters parameters{size, BP_ROPE_HALVES, 1, coordinates_input(trial, 3),
                                    random_axes(trial, size / 2, 3)};
    const WeightId frequencies = trial.frequencies(size / 2);
    const auto turned = [&](uint32_t heads) {
        return g.rope(g.rms_norm(g.input(heads * size), trial.gain(size), 1e-6F), frequencies,
                      parameters);
    };
    const ValueId q = turned(4);
    const ValueId k = turned(2);
    const ValueId v = g.input(2 * size);
    const ValueId y = has_cache ? g.attention(q, k, v, trial.cache(2, size), {0.125F})
                                : g.encoder_attention(q, k, v, {size, 0.125F});
    g.output(g.matmul(y, trial.matrix(BP_TYPE_Q8_0, 4 * size, 40)));
    trial.compile();
    trial.run_every_size();
    trial.run_mixed_batches();
}

void add_coordinate_cases(Cases &cases) {
    struct Turning {
        RopeParameters parameters;
        uint32_t pair_count;
        uint32_t axis_count;
    };
    constexpr Turning shapes[] = {{{72, BP_ROPE_HALVES}, 36, 2},
                                  {{128, BP_ROPE_HALVES}, 64, 3},
                                  {{256, BP_ROPE_HALVES}, 32, 3},
                                  {{64, BP_ROPE_ADJACENT}, 32, 4},
                                  {{20, BP_ROPE_ADJACENT, 1.2F}, 7, 1}};
    for (const Turning &s : shapes) {
        cases.add(
            fmt::format("rope by {} coordinates, head {}", s.axis_count, s.parameters.head_size),
            [=](Trial &trial) {
                check_coordinates(trial, s.parameters, s.pair_count, s.axis_count);
            });
    }
    cases.add("chain rope by coordinates, with attention",
              [](Trial &trial) { check_turned_attention(trial, true); });
    cases.add("chain rope by coordinates, with encoder_attention",
              [](Trial &trial) { check_turned_attention(trial, false); });
}

// Cuts each sequence's tokens into text, and images whose tokens see each other.
void mark_images(Random &random, Step &step) {
    std::vector<float> &ahead = step.inputs[0];
    for (size_t first = 0; first < ahead.size();) {
        const uint32_t left = tokens_left(step, first);
        const uint32_t length = std::min(left, 1 + random.below(1 + left + left / 2));
        const bool is_image = random.below(4) != 0;
        for (uint32_t i = 0; i < length; ++i) {
            ahead[first++] = is_image ? static_cast<float>(length - 1 - i) : 0;
        }
    }
}

// RoPE and the norms of the heads join the kernel, and a second node only reads the cache.
void check_ahead(Trial &trial, const EncoderShape &shape, bp_type type) {
    GraphBuilder &g = trial.builder();
    const uint32_t size = shape.head_size;
    const uint32_t width = shape.key_heads * size;
    const AttentionParameters parameters{.scale = 1 / std::sqrt(static_cast<float>(size)),
                                         .window = shape.window,
                                         .ahead = g.scale(g.input(1), 1)};
    const WeightId frequencies = trial.frequencies(size / 2);
    const auto turned = [&](uint32_t columns) {
        return g.rope(g.rms_norm(g.input(columns), trial.gain(size), 1e-6F), frequencies, {size});
    };
    const CacheId cache = trial.cache(shape.key_heads, size, 0, type);
    const ValueId q = turned(shape.group_size * width);
    const ValueId k = turned(width);
    g.output(g.attention(q, k, g.input(width), cache, parameters));
    g.output(g.attention(g.input(width), {}, {}, cache, parameters));
    GraphLimits limits = Trial::default_limits;
    limits.max_tokens = 300;
    trial.compile(limits);
    trial.adjust_steps([&](Step &step) { mark_images(trial.random(), step); });
    trial.run_every_size();
    trial.run_mixed_batches();

    // Short steps cross the positions at which a context is split.
    Sequence sequence;
    trial.extend(sequence, {252, 8, 249, 6});
}

} // namespace

void add_encoder_cases(Cases &cases) {
    add_encoder_attention_cases(cases);
    add_pooling_cases(cases);
    add_coordinate_cases(cases);

    constexpr EncoderShape shapes[] = {{64, 2, 2}, {128, 1, 4, 40}, {256, 1, 2, 100}, {8, 3, 1}};
    for (const EncoderShape &shape : shapes) {
        cases.add("attention ahead, " + shape.name(),
                  [=](Trial &trial) { check_ahead(trial, shape, BP_TYPE_F16); });
    }
    cases.add("attention ahead, q8_0", [](Trial &trial) { check_ahead(trial, {}, BP_TYPE_Q8_0); });
}

} // namespace backplane::check
