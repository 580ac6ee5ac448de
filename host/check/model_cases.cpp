// Checks the chains of nodes that plugins fuse, and small whole models made of them.
#include <cmath>

#include "cases.hpp"

namespace backplane::check {
namespace {

constexpr float norm_epsilon = 1e-5F;
constexpr uint32_t vocabulary = 301;
constexpr uint32_t layer_count = 2;

struct Design {
    bp_type type = BP_TYPE_F32;
    bp_type fine_type = type; // of the matrices that mixed quantizations give more bits
    bp_type up_type = type;   // beside a gate of `type`
    uint32_t hints = 0;
    uint32_t width = 256;
    uint32_t hidden = is_quantized(type) ? 256 : 172;
    uint32_t head_size = 64;
    uint32_t cache_heads = 2;
    uint32_t pairing = BP_ROPE_ADJACENT;
    bool has_biases = false;
    bool has_head_norms = false;
    bool has_value_norm = false;
    uint32_t function = BP_ACTIVATION_SILU; // of the feed-forward network
    bool ends_with_norm = false;            // before the last matmul of post_norms
    bool shows_intermediates = false; // as outputs, which a fused kernel must then still deliver
};

// Builds random layers of one design.
class Layers {
public:
    Layers(Trial &trial, const Design &design) : trial_(trial), g_(trial.builder()), d_(design) {}

    ValueId llama_attention(ValueId x) {
        const ValueId h = shown(rms_norm(x, d_.width));
        const uint32_t cache_width = d_.cache_heads * d_.head_size;
        ValueId q = linear(h, d_.width, d_.type);
        ValueId k = shown(linear(h, cache_width, d_.type));
        ValueId v = linear(h, cache_width, d_.fine_type);
        if (d_.has_value_norm) {
            v = rms_norm(v, d_.head_size);
        }
        if (d_.has_head_norms) {
            q = rms_norm(q, d_.head_size);
            k = rms_norm(k, d_.head_size);
        }
        const WeightId frequencies = trial_.frequencies(d_.head_size / 2);
        q = shown(g_.rope(q, frequencies, {d_.head_size, d_.pairing}));
        k = g_.rope(k, frequencies, {d_.head_size, d_.pairing});
        return attention(q, k, v);
    }

    ValueId llama_feed_forward(ValueId x) {
        const ValueId h = rms_norm(x, d_.width);
        const ValueId gate = shown(linear(h, d_.hidden, d_.type));
        const ValueId up = linear(h, d_.hidden, d_.up_type);
        const ValueId gated = shown(g_.gated_activation(gate, up, d_.function));
        return g_.add(x, shown(linear(gated, d_.width, d_.fine_type)));
    }

    ValueId llama_layer(ValueId x) {
        return llama_feed_forward(g_.add(x, linear(llama_attention(x), d_.width, d_.type)));
    }

    ValueId gpt2_layer(ValueId x) {
        const ValueId qkv = linear(layer_norm(x), 3 * d_.width, d_.type);
        const ValueId q = g_.slice(qkv, 0, d_.width);
        const ValueId k = g_.slice(qkv, d_.width, d_.width);
        const ValueId v = g_.slice(qkv, 2 * d_.width, d_.width);
        x = g_.add(x, linear(attention(q, k, v), d_.width, d_.type));
        const ValueId up = linear(layer_norm(x), d_.hidden, d_.type);
        return g_.add(x, linear(g_.activation(up, BP_ACTIVATION_GELU_TANH), d_.width, d_.type));
    }

    ValueId ungated_network(ValueId x) {
        const ValueId up = linear(x, d_.hidden, d_.type);
        return layer_norm(g_.add(x, linear(g_.activation(up, d_.function), d_.width, d_.type)));
    }

    // Each norm follows a sum, and its result is both multiplied and added.
    ValueId bert_layer(ValueId x) {
        const ValueId q = linear(x, d_.width, d_.type);
        const ValueId k = linear(x, d_.width, d_.type);
        const ValueId y =
            g_.encoder_attention(q, k, linear(x, d_.width, d_.type),
                                 {d_.head_size, 1 / std::sqrt(static_cast<float>(d_.head_size))});
        return ungated_network(layer_norm(g_.add(x, linear(y, d_.width, d_.type))));
    }

    // Each norm has a weight as wide as its row, like those that join a matmul or attention.
    ValueId group_norms(ValueId x) {
        const auto norm = [&](ValueId y) {
            return g_.group_rms_norm(y, trial_.gain(g_.width(y)), d_.head_size / 2, norm_epsilon);
        };
        const ValueId h = norm(x);
        const ValueId q = linear(h, d_.width, d_.type);
        const ValueId k = norm(linear(h, d_.head_size, d_.type));
        const ValueId y = attention(q, k, linear(h, d_.head_size, d_.type));
        return g_.scale(g_.add(x, norm(linear(y, d_.width, d_.type))), 0.5F);
    }

    // As in Gemma 4: results are normalized before they are added, and a slice waits for nothing.
    ValueId post_norms(ValueId x) {
        const ValueId h = g_.input(d_.width);
        x = g_.add(x, shown(rms_norm(linear(h, d_.width, d_.type), d_.width)));
        const ValueId projected = linear(rms_norm(x, d_.width), d_.width, d_.fine_type);
        x = g_.scale(shown(g_.add(rms_norm(projected, d_.head_size), x)), -0.7F);
        const ValueId part = g_.slice(h, 3, d_.head_size);
        const ValueId y = d_.ends_with_norm ? rms_norm(x, d_.width) : x;
        return g_.add(part, linear(y, d_.head_size, d_.type));
    }

    // As in Gemma 4's inputs for each layer: a slice is the other factor of an activated matmul.
    ValueId sliced_factor(ValueId x) {
        const ValueId part = g_.slice(g_.input(3 * d_.hidden), d_.hidden + 1, d_.hidden);
        const ValueId gated = g_.gated_activation(linear(x, d_.hidden, d_.type), part, d_.function);
        return linear(gated, d_.width, d_.type);
    }

    // Each matmul has a bias and a residual, and the next begins with a norm of that sum.
    ValueId normalized_sums(ValueId x) {
        x = g_.add(x, linear(g_.input(d_.hidden), d_.width, d_.type));
        x = g_.add(x, linear(rms_norm(x, d_.width), d_.width, d_.type));
        return g_.add(x, linear(rms_norm(x, d_.width), d_.width, d_.type));
    }

    ValueId clamped_network(ValueId x) {
        const ValueId gate = linear(x, d_.hidden, d_.type);
        const ValueId up = linear(x, d_.hidden, d_.fine_type);
        return linear(g_.clamped_gated_activation(gate, up, 1.5F, 1.702F), d_.width, d_.type);
    }

    ValueId rms_norm(ValueId x, uint32_t run) {
        return g_.rms_norm(x, trial_.gain(run), norm_epsilon);
    }

    ValueId layer_norm(ValueId x) {
        const WeightId gain = trial_.gain(d_.width);
        return g_.layer_norm(x, gain, trial_.bias(d_.width), norm_epsilon);
    }

private:
    ValueId linear(ValueId x, uint32_t rows, bp_type type) {
        const WeightId matrix = trial_.matrix(type, g_.width(x), rows, {.hints = d_.hints});
        return g_.matmul(x, matrix, d_.has_biases ? trial_.bias(rows) : WeightId());
    }

    ValueId attention(ValueId q, ValueId k, ValueId v) {
        const CacheId cache = trial_.cache(g_.width(k) / d_.head_size, d_.head_size);
        return g_.attention(q, k, v, cache, {1 / std::sqrt(static_cast<float>(d_.head_size))});
    }

    ValueId shown(ValueId x) {
        if (d_.shows_intermediates) {
            g_.output(x);
        }
        return x;
    }

    Trial &trial_;
    GraphBuilder &g_;
    Design d_;
};

template <ValueId (Layers::*Chain)(ValueId)>
void check_layers(Trial &trial, const Design &design) {
    GraphBuilder &g = trial.builder();
    g.output((Layers(trial, design).*Chain)(g.input(design.width)));
    trial.compile();
    trial.run_every_size();
}

// Uses a model as an engine does: prefill in chunks, decode a step ahead, then batches.
void run_model(Trial &trial, ValueId logits) {
    GraphBuilder &g = trial.builder();
    const uint32_t logits_port = g.output(logits);
    g.output(g.top_k(logits, 5));
    GraphLimits limits = Trial::default_limits;
    limits.max_selected = 8;
    trial.compile(limits);

    Sequence sequence;
    Step step = trial.step({{&sequence, 70}});
    step.selected = {};
    trial.run(step);
    step = trial.step({{&sequence, 9}});
    step.selected = {8};
    trial.submit(step);
    for (uint32_t i = 0; i < 6; ++i) {
        step = trial.step({{&sequence, 1}});
        step.tokens = {BP_PREVIOUS_CHOICE(0)};
        step.output_rows[logits_port] = i % 2;
        trial.submit(step);
        trial.wait();
    }
    trial.wait();
    trial.run_mixed_batches();
}

void check_llama(Trial &trial, const Design &design) {
    GraphBuilder &g = trial.builder();
    Layers layers(trial, design);
    const WeightId table = trial.matrix(design.fine_type, design.width, vocabulary);
    ValueId x = g.embed(table);
    for (uint32_t i = 0; i < layer_count; ++i) {
        x = layers.llama_layer(x);
    }
    run_model(trial, g.matmul(layers.rms_norm(g.select_rows(x), design.width), table));
}

void check_gpt2(Trial &trial, const Design &design) {
    GraphBuilder &g = trial.builder();
    Layers layers(trial, design);
    const WeightId table = trial.matrix(design.type, design.width, vocabulary);
    const ValueId words = g.embed(table);
    ValueId x = g.add(words, g.embed_positions(trial.matrix(BP_TYPE_F32, design.width, 128)));
    for (uint32_t i = 0; i < layer_count; ++i) {
        x = layers.gpt2_layer(x);
    }
    run_model(trial, g.matmul(layers.layer_norm(g.select_rows(x)), table));
}

void check_bert(Trial &trial, const Design &design) {
    GraphBuilder &g = trial.builder();
    Layers layers(trial, design);
    ValueId x = layers.layer_norm(g.embed(trial.matrix(design.type, design.width, vocabulary)));
    for (uint32_t i = 0; i < layer_count; ++i) {
        x = layers.bert_layer(x);
    }
    g.output(g.pool_rows(x, BP_POOL_MEAN, 0));
    trial.compile();
    trial.run_every_size();
    trial.run_mixed_batches();
}

} // namespace

void add_model_cases(Cases &cases) {
    const auto add = [&](const std::string &name, void (*check)(Trial &, const Design &),
                         const Design &design) {
        cases.add(name, [=](Trial &trial) { check(trial, design); });
    };
    const auto add_chains = [&](const std::string &name, const Design &design) {
        add("chain attention " + name, check_layers<&Layers::llama_attention>, design);
        add("chain feed-forward " + name, check_layers<&Layers::llama_feed_forward>, design);
    };

    for (const bp_type type : weight_types) {
        add_chains(type_name(type), {type});
    }
    add_chains("q4_K and q6_K", {BP_TYPE_Q4_K, BP_TYPE_Q6_K});
    add_chains("iq2_xs and iq3_s", {BP_TYPE_IQ2_XS, BP_TYPE_IQ3_S, BP_TYPE_IQ3_S});
    add_chains("iq1_m, q2_K and iq4_xs", {BP_TYPE_IQ1_M, BP_TYPE_Q2_K, BP_TYPE_IQ4_XS});
    add_chains("fp8_128 and nvfp4_256", {BP_TYPE_FP8_128, BP_TYPE_NVFP4_256, BP_TYPE_NVFP4_256});
    add_chains("fp8_128 for FP8 activations",
               {.type = BP_TYPE_FP8_128, .hints = BP_WEIGHT_FP8_ACTIVATIONS});
    add_chains(
        "fp8_128 for FP8 activations, with row scales",
        {.type = BP_TYPE_FP8_128, .hints = BP_WEIGHT_FP8_ACTIVATIONS | BP_WEIGHT_ROW_SCALES});
    add_chains("q8_0 and f16", {BP_TYPE_Q8_0, BP_TYPE_F16});
    for (const bp_type type : {BP_TYPE_F32, BP_TYPE_Q4_0}) {
        add_chains(type_name(type) + " with intermediates as outputs",
                   {.type = type, .shows_intermediates = true});
        add_chains(type_name(type) + " with biases",
                   {.type = type, .pairing = BP_ROPE_HALVES, .has_biases = true});
        add("chain attention " + type_name(type) + " with head norms",
            check_layers<&Layers::llama_attention>,
            {.type = type, .pairing = BP_ROPE_HALVES, .has_head_norms = true});
        add("chain clamped " + type_name(type), check_layers<&Layers::clamped_network>,
            {.type = type, .has_biases = true});
        add("chain rms_norm by groups " + type_name(type), check_layers<&Layers::group_norms>,
            {type});
    }
    for (const bp_type type : {BP_TYPE_F16, BP_TYPE_Q8_0}) {
        for (const auto &[activation, function] : later_activations) {
            const Design design{.type = type, .has_biases = true, .function = function};
            const std::string name = "chain feed-forward " + type_name(type) + ", ";
            add(name + activation, check_layers<&Layers::ungated_network>, design);
            add(name + "gated " + activation, check_layers<&Layers::llama_feed_forward>, design);
        }
        add("model bert " + type_name(type), check_bert,
            {.type = type,
             .width = 128,
             .head_size = 32,
             .has_biases = true,
             .function = BP_ACTIVATION_GELU});
    }
    for (const uint32_t head_size : {20, 128, 256}) {
        add("chain attention with norms of all heads of " + std::to_string(head_size),
            check_layers<&Layers::llama_attention>,
            {.width = (head_size == 20 ? 9 : 2) * head_size,
             .head_size = head_size,
             .cache_heads = 1,
             .pairing = BP_ROPE_HALVES,
             .has_head_norms = true,
             .has_value_norm = true});
    }
    for (const uint32_t width : {96U, 544U}) {
        const Design design{
            .type = BP_TYPE_Q8_0, .width = width, .hidden = width + 32, .has_biases = true};
        add("chain sliced factor, width " + std::to_string(width),
            check_layers<&Layers::sliced_factor>, design);
        add("chain normalized sums, width " + std::to_string(width),
            check_layers<&Layers::normalized_sums>, design);
    }
    add("chain post-norms f32", check_layers<&Layers::post_norms>, {.width = 170, .head_size = 34});
    add("chain post-norms q8_0", check_layers<&Layers::post_norms>, {BP_TYPE_Q8_0});
    add("chain post-norms q8_0, wide", check_layers<&Layers::post_norms>,
        {.type = BP_TYPE_Q8_0, .width = 1056, .head_size = 96, .ends_with_norm = true});
    add("chain post-norms q8_0 with intermediates as outputs", check_layers<&Layers::post_norms>,
        {.type = BP_TYPE_Q8_0, .shows_intermediates = true});

    add("model llama f32", check_llama, {.width = 64, .head_size = 8, .cache_heads = 4});
    add("model llama f16", check_llama, {.type = BP_TYPE_F16, .pairing = BP_ROPE_HALVES});
    add("model llama q8_0", check_llama,
        {.type = BP_TYPE_Q8_0, .width = 192, .hidden = 416, .cache_heads = 1});
    add("model llama q4_0 and q6_K", check_llama, {BP_TYPE_Q4_0, BP_TYPE_Q6_K});
    add("model llama q4_K and q6_K", check_llama,
        {.type = BP_TYPE_Q4_K, .fine_type = BP_TYPE_Q6_K, .hidden = 768});
    add("model gpt2 f32", check_gpt2, {.width = 96, .head_size = 32, .has_biases = true});
    add("model gpt2 q8_0", check_gpt2, {.type = BP_TYPE_Q8_0, .width = 128, .has_biases = true});
}

} // namespace backplane::check
