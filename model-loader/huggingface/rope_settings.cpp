#include "decoder.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "tensor_views.hpp"
#include "yarn.hpp"

namespace backplane::huggingface {
namespace {

JsonNode rope_type_of(const JsonNode &rope) {
    return rope[rope["rope_type"] ? "rope_type" : "type"];
}

// A file may have rope_scaling added by hand beside the rope_parameters that it was saved with.
// Transformers merges the two where each kind of layer has its own RoPE. Elsewhere it drops
// rope_parameters with the model's base, which nobody can have meant.
double base_of(const JsonNode &config, const JsonNode &rope, double usual) {
    constexpr std::string_view key = "rope_theta";
    const JsonNode saved = config["rope_parameters"];
    const double base = rope[key].positive_number_or(
        saved["full_attention"][key].positive_number_or(config[key].positive_number_or(usual)));
    if (!rope[key] && saved[key].positive_number_or(base) != base) {
        throw config["rope_scaling"].unsupported(
            "move its settings into rope_parameters, whose rope_theta it would hide");
    }
    return base;
}

// Holds the context before the stretch, and how many times as long it is afterwards.
struct Stretch {
    Stretch(const JsonNode &config, const JsonNode &rope, const DecoderDefaults &defaults) {
        constexpr std::string_view key = "original_max_position_embeddings";
        const uint32_t context = config["max_position_embeddings"].size_or(defaults.context);
        original = config[key].size_or(defaults.original_context != 0 ? defaults.original_context
                                                                      : rope[key].size_or(context));
        factor = rope["factor"].positive_number_or(static_cast<double>(context) / original);
    }

    uint32_t original;
    double factor;
};

// Llama 3 slows the rotations of long wavelength by `factor`, leaves the short ones, and blends
// those between.
Tensor llama3_divisors(const JsonNode &rope, const Stretch &stretch, double base,
                       uint32_t rotated) {
    const double low = rope["low_freq_factor"].positive_number();
    const double high = rope["high_freq_factor"].positive_number();
    if (high <= low) {
        throw rope["high_freq_factor"].must_be("greater than low_freq_factor");
    }
    std::vector<float> divisors;
    for (uint32_t i = 0; i < rotated; i += 2) {
        const double wavelength =
            2 * std::numbers::pi * std::pow(base, static_cast<double>(i) / rotated);
        const double kept =
            std::clamp((stretch.original / wavelength - low) / (high - low), 0.0, 1.0);
        divisors.push_back(static_cast<float>(1 / ((1 - kept) / stretch.factor + kept)));
    }
    return make_vector("rope_freqs.weight", std::move(divisors));
}

// Only the fastest pairs turn, with the frequencies that they would have if all did.
Tensor proportional_divisors(const JsonNode &rope, uint32_t head_size) {
    constexpr float standstill = 1e30f;
    const double share = std::min(rope["partial_rotary_factor"].positive_number_or(1), 1.0);
    std::vector divisors(static_cast<size_t>(share * head_size / 2),
                         static_cast<float>(rope["factor"].positive_number_or(1)));
    divisors.resize(head_size / 2, standstill);
    return make_vector("rope_freqs.weight", std::move(divisors));
}

void set_yarn(const JsonNode &rope, const Stretch &stretch, const Keys &keys) {
    keys.set("rope.scaling.type", "yarn");
    keys.set("rope.scaling.factor", static_cast<float>(stretch.factor));
    keys.set("rope.scaling.original_context_length", stretch.original);
    keys.set("rope.scaling.yarn_beta_fast",
             static_cast<float>(rope["beta_fast"].positive_number_or(32)));
    keys.set("rope.scaling.yarn_beta_slow",
             static_cast<float>(rope["beta_slow"].positive_number_or(1)));
    keys.set("rope.scaling.yarn_truncate", rope["truncate"].flag_or(true));

    // These replace YaRN's own scale, which GGUF's factor multiplies.
    const auto set_scale = [&](double scale) {
        keys.set("rope.scaling.attn_factor",
                 static_cast<float>(scale / yarn_scale(stretch.factor)));
    };
    const auto weight = [&](std::string_view key) {
        return rope[key] ? rope[key].number(0, 1000) : 0;
    };
    if (const JsonNode scale = rope["attention_factor"]) {
        set_scale(scale.positive_number());
    } else if (weight("mscale") != 0 && weight("mscale_all_dim") != 0) {
        set_scale(yarn_scale(stretch.factor, weight("mscale")) /
                  yarn_scale(stretch.factor, weight("mscale_all_dim")));
    }
}

std::vector<Tensor> long_rope_divisors(const JsonNode &rope, const Stretch &stretch,
                                       uint32_t rotated, const Keys &keys) {
    const double scale = std::sqrt(1 + std::log(std::max(stretch.factor, 1.0)) /
                                           std::log(std::max(stretch.original, 2U)));
    keys.set("rope.scaling.original_context_length", stretch.original);
    keys.set("rope.scaling.attn_factor",
             static_cast<float>(rope["attention_factor"].positive_number_or(scale)));

    std::vector<Tensor> tensors;
    for (const std::string_view length : {"long", "short"}) {
        const JsonNode list = rope[fmt::format("{}_factor", length)];
        std::vector<float> divisors;
        for (const JsonNode &divisor : list.members()) {
            divisors.push_back(static_cast<float>(divisor.positive_number()));
        }
        if (divisors.size() != rotated / 2) {
            throw list.must_be(fmt::format("a list of {} numbers", rotated / 2));
        }
        tensors.push_back(
            make_vector(fmt::format("rope_factors_{}.weight", length), std::move(divisors)));
    }
    return tensors;
}

uint32_t rotated_count(const JsonNode &share, uint32_t head_size, double usual) {
    if (usual == 0 && share.positive_number_or(1) != 1) {
        throw share.unsupported();
    }
    const double count = std::floor(head_size * share.positive_number_or(usual != 0 ? usual : 1));
    if (count < 2 || count > head_size || std::fmod(count, 2) != 0) {
        throw share.must_be(fmt::format("a share of whole pairs of a head of {}", head_size));
    }
    return static_cast<uint32_t>(count);
}

} // namespace

// Transformers 5 gathers in rope_parameters what was rope_theta and rope_scaling before.
JsonNode rope_of(const JsonNode &config) {
    const bool has_scaling = !config["rope_scaling"].members().empty();
    const JsonNode rope = config[has_scaling ? "rope_scaling" : "rope_parameters"];
    return rope["full_attention"] ? rope["full_attention"] : rope;
}

std::vector<Tensor> translate_rope(const JsonNode &config, const Keys &keys, uint32_t head_size,
                                   const DecoderDefaults &defaults) {
    const JsonNode rope = rope_of(config);
    const auto setting = [&](std::string_view key) { return rope[key] ? rope[key] : config[key]; };
    const double base = base_of(config, rope, defaults.rope_base);
    keys.set("rope.freq_base", static_cast<float>(base));

    const std::string type = rope_type_of(rope).text_or("default");
    if (type == "proportional") {
        keys.set("rope.dimension_count", head_size);
        return {proportional_divisors(rope, head_size)};
    }
    const uint32_t rotated =
        rotated_count(setting("partial_rotary_factor"), head_size, defaults.rotated_share);
    keys.set("rope.dimension_count", rotated);

    const Stretch stretch(config, rope, defaults);
    if (type == "llama3") {
        return {llama3_divisors(rope, stretch, base, rotated)};
    }
    // Long RoPE went by the other two names in the first files of Phi-3.
    if (type == "longrope" || type == "su" || (type == "yarn" && rope["long_factor"])) {
        return long_rope_divisors(rope, stretch, rotated, keys);
    }
    if (type == "yarn") {
        set_yarn(rope, stretch, keys);
    } else if (type == "linear") {
        keys.set("rope.scaling.type", "linear");
        keys.set("rope.scaling.factor", static_cast<float>(rope["factor"].positive_number()));
    } else if (type != "default") {
        throw rope_type_of(rope).unsupported(
            "the RoPE types known are default, linear, llama3, longrope, proportional and yarn");
    }
    return {};
}

void translate_local_rope(const JsonNode &config, const Keys &keys, double usual_base) {
    const JsonNode rope = config["rope_parameters"]["sliding_attention"];
    if (rope_type_of(rope).text_or("default") != "default") {
        throw rope_type_of(rope).unsupported();
    }
    const double base = config["rope_local_base_freq"].positive_number_or(usual_base);
    keys.set("rope.freq_base_swa", static_cast<float>(rope["rope_theta"].positive_number_or(base)));
}

} // namespace backplane::huggingface
