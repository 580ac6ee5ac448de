// The block of Mamba-2 (Dao and Gu, 2024). Its Hm heads together are I wide, and share N groups of
// vectors B and C, which have n elements each.
#include "architectures.hpp"

namespace backplane {

ValueId mamba2(ModelBuilder &g, ValueId x) {
    const auto inner = g.parameter<uint32_t>("ssm.inner_size");
    const auto heads = g.parameter<uint32_t>("ssm.time_step_rank");
    const auto groups = g.parameter<uint32_t>("ssm.group_count");
    const auto state_size = g.parameter<uint32_t>("ssm.state_size");
    const uint32_t convolved = inner + 2 * groups * state_size;

    const ValueId gate = g.linear_part(x, ".ssm_in", 0, inner);                  // [T, I]
    ValueId h = g.linear_part(x, ".ssm_in", inner, convolved);                   // [T, I + 2*N*n]
    const ValueId steps = g.linear_part(x, ".ssm_in", inner + convolved, heads); // [T, Hm]

    const CacheId recent = g.state_cache(g.parameter<uint32_t>("ssm.conv_kernel") - 1, convolved);
    const WeightId biases = g.has(".ssm_conv1d.bias") ? g.tensor(".ssm_conv1d.bias") : WeightId{};
    h = g.causal_convolution(h, g.float_tensor(".ssm_conv1d.weight"), recent,
                             {BP_ACTIVATION_SILU, biases});

    const CacheId memory = g.state_cache(heads, inner / heads * state_size);
    h = g.selective_scan(h, steps, memory, // [T, I]
                         {.groups = groups,
                          .state_size = state_size,
                          .least_step = g.parameter("ssm.time_step_min", 0.0f),
                          .decay_rates = g.flat_tensor(".ssm_a"),
                          .step_biases = g.tensor(".ssm_dt.bias"),
                          .skips = g.flat_tensor(".ssm_d")});
    h = g.gated_activation(gate, h, BP_ACTIVATION_SILU);
    return g.rms_norm_by_groups(h, ".ssm_norm", groups); // [T, I]
}

} // namespace backplane
