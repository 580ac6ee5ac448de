#include "architectures.hpp"

#include <fmt/core.h>

#include "expert_gating.hpp"
#include "tensor_views.hpp"

namespace backplane {
namespace {

// Returns one stack of matrices, from any of the three ways in which files have stored it.
Tensor expert_matrices(const ModelBuilder &g, std::string_view part) {
    if (part != "down" && g.has(".ffn_gate_up_exps.weight")) {
        const Tensor &joined = g.stored(".ffn_gate_up_exps.weight");
        return alternate_rows(joined, row_count(joined) / 2, part == "up");
    }
    std::vector<Tensor> singles; // as in the first files of Mixtral
    for (std::string name; g.has(name = fmt::format(".ffn_{}.{}.weight", part, singles.size()));) {
        singles.push_back(g.stored(name));
    }
    return singles.empty() ? g.stored(fmt::format(".ffn_{}_exps.weight", part))
                           : stacked(std::move(singles));
}

WeightId expert_biases(ModelBuilder &g, std::string_view part) {
    const std::string name = fmt::format(".ffn_{}_exps.bias", part);
    return g.has(name) ? g.float_tensor(name) : WeightId{};
}

} // namespace

ValueId gated_network(ModelBuilder &g, ValueId x, uint32_t activation, std::string_view suffix) {
    const ValueId gate = g.linear(x, fmt::format(".ffn_gate{}", suffix)); // [T, F]
    const ValueId up = g.linear(x, fmt::format(".ffn_up{}", suffix));     // [T, F]
    return g.linear(g.gated_activation(gate, up, activation), fmt::format(".ffn_down{}", suffix));
}

ValueId joined_gated_network(ModelBuilder &g, ValueId x, uint32_t activation) {
    const auto hidden = g.parameter<uint32_t>("feed_forward_length");
    const ValueId gate = g.linear_part(x, ".ffn_up", 0, hidden);    // [T, F]
    const ValueId up = g.linear_part(x, ".ffn_up", hidden, hidden); // [T, F]
    return g.linear(g.gated_activation(gate, up, activation), ".ffn_down");
}

bool has_experts(const ModelBuilder &g) {
    return g.has(".ffn_gate_inp.weight");
}

ValueId choose_experts(ModelBuilder &g, ValueId scores, WeightId factors) {
    const uint32_t gating = g.parameter("expert_gating_func", 0U);
    if (gating > sigmoid_gating) {
        throw std::invalid_argument(fmt::format(
            "its expert_gating_func is {}, and the known ones are 1 (softmax) and 2 (sigmoid)",
            gating));
    }
    if (const float scale = g.parameter("expert_weights_scale", 0.0f);
        factors.index == BP_NONE && scale != 0 && scale != 1) {
        factors = g.add_vector("expert factors", std::vector(g.width(scores), scale));
    }
    const uint32_t groups = g.parameter("expert_group_count", 1U);
    constexpr std::string_view biases = ".exp_probs_b.bias";
    return g.route_experts(
        scores,
        {.count = g.parameter<uint32_t>("expert_used_count"),
         .shares_among_all = !g.parameter<bool>("expert_weights_norm"),
         .factors = factors,
         .by_sigmoid = gating == sigmoid_gating,
         .choice_biases = g.has(biases) ? g.tensor(biases) : WeightId{},
         .group_count = groups,
         .chosen_groups = groups > 1 ? g.parameter<uint32_t>("expert_group_used_count") : 1});
}

ValueId expert_linear(ModelBuilder &g, ValueId x, ValueId routing, std::string_view part) {
    const WeightId matrices = g.add_weight(expert_matrices(g, part));
    return g.expert_matmul(x, routing, matrices, expert_biases(g, part)); // [T, K*F]
}

ValueId mix_experts(ModelBuilder &g, ValueId x, ValueId routing) {
    const WeightId matrices = g.add_weight(expert_matrices(g, "down"));
    return g.expert_sum(x, routing, matrices, expert_biases(g, "down")); // [T, D]
}

ValueId gated_experts(ModelBuilder &g, ValueId x, ValueId routing, uint32_t activation) {
    const ValueId gate = expert_linear(g, x, routing, "gate");                // [T, K*F]
    const ValueId up = expert_linear(g, x, routing, "up");                    // [T, K*F]
    return mix_experts(g, g.gated_activation(gate, up, activation), routing); // [T, D]
}

ValueId swiglu(ModelBuilder &g, ValueId x) {
    if (!has_experts(g)) {
        return gated_network(g, x, BP_ACTIVATION_SILU);
    }
    return gated_experts(g, x, choose_experts(g, g.linear(x, ".ffn_gate_inp")), BP_ACTIVATION_SILU);
}

// The shared expert comes first, so that each sum joins the phase of the matmul before it.
ValueId add_swiglu(ModelBuilder &g, ValueId residual, ValueId x) {
    if (g.has(".ffn_up_shexp.weight")) {
        residual = g.add(residual, gated_network(g, x, BP_ACTIVATION_SILU, "_shexp"));
    }
    return g.add(residual, swiglu(g, x));
}

} // namespace backplane
