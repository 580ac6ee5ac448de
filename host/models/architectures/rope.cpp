#include "architectures.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include <fmt/core.h>

#include "yarn.hpp"

namespace backplane {
namespace {

// Returns the radians per position for each pair of the first `rotated` elements of a head.
std::vector<double> plain_frequencies(double base, uint32_t rotated, uint32_t head_size) {
    if (rotated < 2 || rotated > head_size || !(base > 0)) {
        throw std::invalid_argument(fmt::format("RoPE cannot turn {} of {} elements with base {}",
                                                rotated, head_size, base));
    }
    std::vector<double> frequencies(rotated / 2);
    for (uint32_t pair = 0; pair < frequencies.size(); ++pair) {
        frequencies[pair] = std::pow(base, -2.0 * pair / rotated);
    }
    return frequencies;
}

uint32_t original_context(const ModelBuilder &g) {
    return g.parameter("rope.scaling.original_context_length",
                       g.parameter<uint32_t>("context_length"));
}

// YaRN (Peng et al., 2023) leaves the pairs that turn many times in the original context, slows
// those that turn less than once by `factor`, and blends those between.
void stretch_by_yarn(const ModelBuilder &g, std::vector<double> &frequencies, double base,
                     double factor) {
    const auto pairs = static_cast<double>(frequencies.size());
    const auto pair_that_turns = [&](double times) {
        return pairs * std::log(original_context(g) / (2 * std::numbers::pi * times)) /
               std::log(base);
    };
    double first = pair_that_turns(g.parameter("rope.scaling.yarn_beta_fast", 32.0f));
    double last = pair_that_turns(g.parameter("rope.scaling.yarn_beta_slow", 1.0f));
    if (g.parameter("rope.scaling.yarn_truncate", true)) {
        first = std::floor(first);
        last = std::ceil(last);
    }
    first = std::max(first, 0.0);
    const double length = std::max(std::min(last, 2 * pairs - 1) - first, 1e-3);
    for (uint32_t pair = 0; pair < frequencies.size(); ++pair) {
        const double slowed = std::clamp((pair - first) / length, 0.0, 1.0);
        frequencies[pair] *= 1 - slowed + slowed / factor;
    }
}

// The model's tensor `divisors`, if one is named, slows each pair down.
WeightId add_table(ModelBuilder &g, std::vector<double> frequencies,
                   std::string_view divisors = {}) {
    if (!divisors.empty()) {
        std::ranges::transform(frequencies, g.floats(divisors, frequencies.size()),
                               frequencies.begin(), std::divides<>());
    }
    return g.add_vector("RoPE frequencies", {frequencies.begin(), frequencies.end()});
}

// Long RoPE (Ding et al., 2024) has two sets of divisors. A text takes the short ones at all its
// positions while it fits the original context, and the long ones at all of them once it does not.
WeightId add_long_rope_tables(ModelBuilder &g, const std::vector<double> &frequencies) {
    const WeightId short_table = add_table(g, frequencies, "rope_factors_short.weight");
    if (g.context() <= original_context(g)) {
        return short_table;
    }
    const WeightId long_table = add_table(g, frequencies, "rope_factors_long.weight");
    g.replace_in_short_texts(original_context(g), long_table, short_table);
    return long_table;
}

} // namespace

Rope model_rope(ModelBuilder &g, uint32_t pairing) {
    const uint32_t head_size = g.head_size();
    const double base = g.parameter<float>("rope.freq_base");
    std::vector<double> frequencies =
        plain_frequencies(base, g.parameter("rope.dimension_count", head_size), head_size);

    const auto scaling = g.parameter<std::string>("rope.scaling.type", "linear");
    const float declared = g.parameter("rope.scaling.factor", 0.0f);
    const double factor = declared != 0 ? declared : 1;
    double scale = g.parameter("rope.scaling.attn_factor", 1.0f);
    if (scaling == "linear") {
        std::ranges::for_each(frequencies, [&](double &frequency) { frequency /= factor; });
    } else if (scaling == "yarn") {
        stretch_by_yarn(g, frequencies, base, factor);
        scale *= yarn_scale(factor) /
                 yarn_scale(factor, g.parameter("rope.scaling.yarn_log_multiplier", 0.0f));
    } else if (scaling != "none" && scaling != "longrope") {
        throw std::invalid_argument(fmt::format(
            "its RoPE scaling is '{}', and the known ones are linear, yarn and longrope", scaling));
    }

    // Llama 3 and Gemma 4 store one set of divisors.
    const WeightId table =
        scaling == "longrope" || g.has("rope_factors_long.weight")
            ? add_long_rope_tables(g, frequencies)
            : add_table(g, frequencies, g.has("rope_freqs.weight") ? "rope_freqs.weight" : "");
    return {table, {head_size, pairing, static_cast<float>(scale)}};
}

Rope local_rope(ModelBuilder &g, uint32_t pairing) {
    const uint32_t head_size = g.local_head_size();
    const std::vector<double> frequencies =
        plain_frequencies(g.parameter<float>("rope.freq_base_swa"),
                          g.parameter("rope.dimension_count_swa", head_size), head_size);
    return {add_table(g, frequencies), {head_size, pairing}};
}

} // namespace backplane
