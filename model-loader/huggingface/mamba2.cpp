#include "mamba2.hpp"

#include <limits>

#include "decoder.hpp"

namespace backplane::huggingface {
namespace {

void set_least_step(const Keys &keys, const JsonNode &step_limits) {
    constexpr double unreached = 1e4; // No step is this large.
    const std::vector<JsonNode> limits = step_limits.members();
    if (limits.size() != 2) {
        throw step_limits.must_be("a pair of numbers");
    }
    if (limits[1] && limits[1].number(0, std::numeric_limits<double>::infinity()) < unreached) {
        throw limits[1].unsupported("the steps of Mamba-2 can have no upper limit");
    }
    if (const double least = limits[0].number(0, unreached); least > 0) {
        keys.set("ssm.time_step_min", static_cast<float>(least));
    }
}

// GGUF gives the vectors of this block a row for each head or group.
Tensor in_rows(Tensor vector, uint64_t rows) {
    const uint64_t count = vector.element_count();
    require_heads(vector, count, rows, count / rows);
    vector.shape = {count / rows, rows};
    return vector;
}

} // namespace

std::vector<TensorRule> translate_mamba2(const Keys &keys, const Mamba2Shape &shape,
                                         const JsonNode &step_limits, const std::string &prefix) {
    keys.set("ssm.conv_kernel", shape.taps);
    keys.set("ssm.state_size", shape.state_size);
    keys.set("ssm.group_count", shape.groups);
    keys.set("ssm.time_step_rank", shape.heads);
    keys.set("ssm.inner_size", shape.heads * shape.head_size);
    if (step_limits) {
        set_least_step(keys, step_limits);
    }
    const auto taps = [](const Tensor &stored) {
        return stored.shape.size() == 1 ? stored : taps_as_matrix(stored); // or their biases
    };
    return {
        {prefix + ".in_proj", "blk.*.ssm_in"},
        {prefix + ".conv1d", "blk.*.ssm_conv1d", taps},
        {prefix + ".dt_bias", "blk.*.ssm_dt.bias"},
        {prefix + ".A_log", "blk.*.ssm_a",
         [=](const Tensor &logs) { return in_rows(decay_rates(logs), shape.heads); }},
        {prefix + ".D", "blk.*.ssm_d",
         [=](const Tensor &skips) { return in_rows(skips, shape.heads); }},
        {prefix + ".norm", "blk.*.ssm_norm",
         [=](const Tensor &gains) { return in_rows(gains, shape.groups); }},
        {prefix + ".out_proj", "blk.*.ssm_out"},
    };
}

} // namespace backplane::huggingface
