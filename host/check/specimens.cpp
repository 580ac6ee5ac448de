#include "specimens.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/core.h>

namespace backplane::check {
namespace {

constexpr uint32_t chosen_experts = 2;

ValueId matrix_specimen(Trial &trial, uint32_t op, const SpecimenShape &s) {
    GraphBuilder &g = trial.builder();
    const bp_type type = s.type == BP_NONE ? any_type(trial.device(), op) : s.type;
    const uint32_t block = bp_traits(type).block_length;
    const uint32_t width = (s.width + block - 1) / block * block;
    if (op == BP_OP_EMBED) {
        return g.embed(trial.matrix(type, width, s.vocabulary));
    }
    if (op == BP_OP_MATMUL) {
        return g.matmul(g.input(width, s.rows_kind), trial.matrix(type, width, s.matrix_rows));
    }
    const ValueId routing = g.route_experts(g.input(s.experts, s.rows_kind), {chosen_experts});
    const WeightId experts = trial.matrix(type, width, s.expert_rows, {.depth = s.experts});
    return op == BP_OP_EXPERT_SUM
               ? g.expert_sum(g.input(chosen_experts * width, s.rows_kind), routing, experts)
               : g.expert_matmul(g.input(width, s.rows_kind), routing, experts);
}

ValueId cache_specimen(Trial &trial, uint32_t op, const SpecimenShape &s) {
    GraphBuilder &g = trial.builder();
    const uint32_t cache_width = s.cache_heads * s.head_size;
    if (op == BP_OP_CAUSAL_CONVOLUTION) {
        const WeightId taps = trial.matrix(BP_TYPE_F32, 4, s.width);
        return g.causal_convolution(g.input(s.width), taps, trial.state(3, s.width),
                                    {BP_ACTIVATION_SILU});
    }
    if (op == BP_OP_ATTENTION) {
        const ValueId queries = g.input(s.heads * s.head_size);
        const ValueId keys = g.input(cache_width);
        return g.attention(queries, keys, g.input(cache_width),
                           trial.cache(s.cache_heads, s.head_size),
                           {1 / std::sqrt(static_cast<float>(s.head_size))});
    }
    if (op == BP_OP_LATENT_ATTENTION) {
        const uint32_t latent = std::min(4 * s.head_size, 512U);
        const uint32_t rotated = std::clamp(s.head_size / 32 * 16, 16U, 64U);
        return g.latent_attention({g.input(s.heads * latent), g.input(latent),
                                   g.input(s.heads * rotated), g.input(rotated)},
                                  trial.latent_cache(latent + rotated),
                                  1 / std::sqrt(static_cast<float>(latent + rotated)));
    }
    if (op == BP_OP_CHOOSE_BLOCKS) {
        const ValueId queries = g.input(std::min(s.heads, 64U) * s.head_size);
        return g.choose_blocks(queries, g.input(s.head_size), trial.latent_cache(s.head_size), 4,
                               s.head_size);
    }
    if (op == BP_OP_SELECTIVE_SCAN) {
        const ValueId x = g.input(s.heads * s.head_size / 2 + 2 * cache_width);
        return g.selective_scan(x, g.input(s.heads),
                                trial.state(s.heads, s.head_size / 2 * s.head_size),
                                {.groups = s.cache_heads,
                                 .state_size = s.head_size,
                                 .decay_rates = trial.vector(std::vector(s.heads, -0.1F)),
                                 .step_biases = trial.bias(s.heads),
                                 .skips = trial.gain(s.heads)});
    }
    const ValueId x = g.input(2 * cache_width + s.heads * s.head_size);
    const ValueId steps = g.input(s.heads);
    return g.gated_delta_rule(x, steps, g.input(s.heads),
                              trial.state(s.heads, s.head_size * s.head_size),
                              {.key_heads = s.cache_heads,
                               .key_size = s.head_size,
                               .epsilon = 1e-6F,
                               .decay_rates = trial.vector(std::vector(s.heads, -0.1F)),
                               .step_biases = trial.bias(s.heads)});
}

ValueId row_specimen(Trial &trial, uint32_t op, const SpecimenShape &s) {
    GraphBuilder &g = trial.builder();
    switch (op) {
    case BP_OP_SELECT_ROWS:
        return g.select_rows(g.input(s.width));
    case BP_OP_ROPE:
        return g.rope(g.input(s.heads * s.head_size), trial.frequencies(s.head_size / 2),
                      {s.head_size});
    case BP_OP_POOL_ROWS:
        return g.pool_rows(g.input(s.width), BP_POOL_MEAN, 0);
    case BP_OP_ENCODER_ATTENTION: {
        const ValueId queries = g.input(s.heads * s.head_size);
        const ValueId keys = g.input(s.cache_heads * s.head_size);
        return g.encoder_attention(queries, keys, g.input(g.width(keys)),
                                   {s.head_size, 1 / std::sqrt(static_cast<float>(s.head_size))});
    }
    case BP_OP_HEAD_MATMUL:
        return g.head_matmul(
            g.input(s.heads * s.head_size, s.rows_kind),
            trial.matrix(BP_TYPE_F16, s.head_size, 4 * s.head_size, {.depth = s.heads}));
    case BP_OP_ROUTE_EXPERTS:
        return g.route_experts(g.input(s.experts, s.rows_kind), {chosen_experts});
    case BP_OP_TOP_K:
        return g.top_k(g.input(s.vocabulary, BP_ROWS_SELECTED), 20);
    case BP_OP_SAMPLE:
        return g.sample(g.input(s.vocabulary, BP_ROWS_SELECTED));
    }
    const ValueId x = g.input(s.width, s.rows_kind);
    const auto other = [&] { return g.input(s.width, s.rows_kind); };
    switch (op) {
    case BP_OP_SLICE:
        return g.slice(x, s.width / 4, s.width / 2);
    case BP_OP_ADD:
        return g.add(x, other());
    case BP_OP_MULTIPLY:
        return g.multiply(x, other());
    case BP_OP_SCALE:
        return g.scale(x, 45.25F);
    case BP_OP_SOFT_CAP:
        return g.soft_cap(x, 2);
    case BP_OP_RMS_NORM:
        return g.rms_norm(x, trial.gain(s.width), 1e-6F);
    case BP_OP_LAYER_NORM: {
        const WeightId gain = trial.gain(s.width);
        return g.layer_norm(x, gain, trial.bias(s.width), 1e-12F);
    }
    case BP_OP_ACTIVATION:
        return g.activation(x, BP_ACTIVATION_GELU_TANH);
    case BP_OP_GATED_ACTIVATION:
        return g.gated_activation(x, other(), BP_ACTIVATION_SILU);
    case BP_OP_SCALE_ROWS:
        return g.scale_rows(x, g.input(1, s.rows_kind));
    case BP_OP_CLAMPED_GATED_ACTIVATION:
        return g.clamped_gated_activation(x, other(), 0.7F, 1);
    case BP_OP_CLAMP:
        return g.clamp(x, -0.5F, 1);
    case BP_OP_HADAMARD:
        return g.hadamard(x, std::gcd(s.width, 1024U), trial.gain(s.width));
    case BP_OP_MIX_STREAMS:
        return g.mix_streams(x, other(), 4);
    case BP_OP_SPREAD_STREAMS:
        return g.spread_streams(x, g.input(2, s.rows_kind));
    }
    throw std::invalid_argument(fmt::format("operation {} has no specimen", op));
}

} // namespace

std::vector<uint32_t> all_operations() {
    std::vector<uint32_t> operations;
    for (uint32_t op = BP_OP_EMBED; operation_name(op) != operation_name(0); ++op) {
        operations.push_back(op);
    }
    std::ranges::stable_partition(operations, [](uint32_t op) { return op != BP_OP_SAMPLE; });
    return operations;
}

bool has_matrix(uint32_t op) {
    return op == BP_OP_EMBED || op == BP_OP_MATMUL || op == BP_OP_EXPERT_MATMUL ||
           op == BP_OP_EXPERT_SUM;
}

bool keeps_state(uint32_t op) {
    return op == BP_OP_CAUSAL_CONVOLUTION || op == BP_OP_GATED_DELTA_RULE ||
           op == BP_OP_SELECTIVE_SCAN;
}

bool has_cache(uint32_t op) {
    return op == BP_OP_ATTENTION || op == BP_OP_LATENT_ATTENTION || op == BP_OP_CHOOSE_BLOCKS ||
           keeps_state(op);
}

bool supports_type(const Device &device, uint32_t op, bp_type type) {
    GraphBuilder g;
    const bool has_experts = op == BP_OP_EXPERT_MATMUL || op == BP_OP_EXPERT_SUM;
    const WeightId matrix = g.weight("matrix", {type, 256, 256, has_experts ? 2U : 1U});
    if (has_experts) {
        const ValueId routing = g.route_experts(g.input(2), {1});
        op == BP_OP_EXPERT_SUM ? g.expert_sum(g.input(256), routing, matrix)
                               : g.expert_matmul(g.input(256), routing, matrix);
    } else {
        op == BP_OP_EMBED ? g.embed(matrix) : g.matmul(g.input(256), matrix);
    }
    return device.supports(g.graph().view(), g.graph().nodes.back());
}

// Q8_0 comes first, since models are mostly quantized.
bp_type any_type(const Device &device, uint32_t op) {
    if (supports_type(device, op, BP_TYPE_Q8_0)) {
        return BP_TYPE_Q8_0;
    }
    const auto found = std::ranges::find_if(
        weight_types, [&](bp_type type) { return supports_type(device, op, type); });
    return found == weight_types.end() ? bp_type{BP_TYPE_F32} : *found;
}

void add_specimen(Trial &trial, uint32_t op, const SpecimenShape &shape) {
    const auto build = has_matrix(op)  ? matrix_specimen
                       : has_cache(op) ? cache_specimen
                                       : row_specimen;
    trial.builder().output(build(trial, op, shape));
}

void compile_supported_specimens(Trial &trial, const SpecimenShape &shape,
                                 const GraphLimits &limits) {
    for (const uint32_t op : all_operations()) {
        add_specimen(trial, op, shape);
    }
    trial.compile(limits, Trial::Declined::dropped);
}

} // namespace backplane::check
