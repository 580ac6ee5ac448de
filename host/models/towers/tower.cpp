#include "tower.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

namespace backplane {
namespace {

constexpr std::pair<std::string_view, void (*)(Tower &)> tower_families[] = {
    {"gemma3", describe_gemma3},           {"gemma4uv", describe_gemma4},
    {"gemma4v", describe_gemma4},          {"idefics3", describe_smolvlm},
    {"qwen3vl_merger", describe_qwen3_vl},
};

std::array<float, 3> channel_values(const Model &model, std::string_view key) {
    const std::vector<float> values =
        model.metadata.find_array<float>(key).value_or(std::vector(3, 0.5f));
    if (values.size() != 3) {
        throw std::invalid_argument(fmt::format("its {} is not three numbers", key));
    }
    return {values[0], values[1], values[2]};
}

template <class Work>
auto naming_the_file(const Model &model, Work work) {
    try {
        return work();
    } catch (const std::invalid_argument &error) {
        throw std::runtime_error(fmt::format("cannot run the tower for images in {}: {}",
                                             model.path.string(), error.what()));
    }
}

} // namespace

uint32_t tower_size(const Tower &tower, std::string_view key, uint32_t limit,
                    std::optional<uint32_t> fallback) {
    const Metadata &keys = tower.model->metadata;
    const std::string name = fmt::format("clip.vision.{}", key);
    const uint32_t size = fallback && !keys.contains(name) ? *fallback : keys.get<uint32_t>(name);
    if (size == 0 || size > limit) {
        throw std::invalid_argument(
            fmt::format("its {} is {}, and the limit is 1 to {}", name, size, limit));
    }
    return size;
}

Tower describe_tower(std::shared_ptr<const Model> model) {
    return naming_the_file(*model, [&] {
        const Metadata &keys = model->metadata;
        Tower tower{.model = model,
                    .mean = channel_values(*model, "clip.vision.image_mean"),
                    .deviation = channel_values(*model, "clip.vision.image_std")};
        tower.patch_size = tower_size(tower, "patch_size", 64);
        tower.has_channels_last = keys.find<bool>("clip.vision.channels_last").value_or(false);

        const auto type = keys.get<std::string>("clip.projector_type");
        const auto family = std::ranges::find_if(
            tower_families, [&](const auto &entry) { return entry.first == type; });
        if (family == std::end(tower_families)) {
            throw std::invalid_argument(fmt::format("its projector, '{}', is unknown", type));
        }
        family->second(tower);
        if (keys.contains("clip.vision.resample")) {
            tower.filter = static_cast<Filter>(tower_size(tower, "resample", 3));
        }
        return tower;
    });
}

ModelGraph build_tower_graph(const Tower &tower) {
    return naming_the_file(*tower.model, [&] {
        ModelBuilder g(*tower.model, 0);
        g.stored("position_embd.weight"); // which the host may read itself
        const ValueId rows = tower.forward(g, tower);
        g.output(rows, given_port);
        ModelGraph result = g.finish_graph();
        const auto width = tower.model->metadata.get<uint32_t>("clip.vision.projection_dim");
        for (const uint32_t output : result.graph.outputs) {
            if (const uint32_t own = result.graph.values[output].width; own != width) {
                throw std::invalid_argument(
                    fmt::format("it gives rows of {}, and the model takes {}", own, width));
            }
        }
        return result;
    });
}

ValueId embed_patches(ModelBuilder &g, const Tower &tower) {
    const ValueId patches = g.input(tower.patch_width(), BP_ROWS_TOKENS, patches_port);
    const uint32_t width = g.parameter<uint32_t>("embedding_length");
    const ValueId positions = tower.position_terms ? g.input(width, BP_ROWS_TOKENS, positions_port)
                                                   : g.embed(g.tensor("position_embd.weight"));
    return g.add(positions, g.linear(patches, "patch_embd"));
}

std::vector<float> axial_frequencies(uint32_t head_size, double base) {
    std::vector<float> frequencies;
    for (uint32_t pair = 0; pair < head_size / 4; ++pair) {
        frequencies.push_back(static_cast<float>(std::pow(base, -4.0 * pair / head_size)));
    }
    return frequencies;
}

ValueId vit_layer(ModelBuilder &g, ValueId x, const std::function<ValueId(ValueId)> &turn) {
    const uint32_t head_size = g.head_size();
    const ValueId h = g.layer_norm(x, ".ln1"); // [P, C]
    const ValueId q = g.linear(h, ".attn_q");
    const ValueId k = g.linear(h, ".attn_k");
    const ValueId v = g.linear(h, ".attn_v");
    const ValueId turned_q = turn ? turn(q) : q;
    const ValueId seen = g.encoder_attention(
        turned_q, turn ? turn(k) : k, v, {head_size, 1 / std::sqrt(static_cast<float>(head_size))});
    x = g.add(x, g.linear(seen, ".attn_out")); // [P, C]

    const ValueId up = g.linear(g.layer_norm(x, ".ln2"), ".ffn_up"); // [P, F]
    return g.add(x, g.linear(g.activation(up, BP_ACTIVATION_GELU_TANH), ".ffn_down"));
}

} // namespace backplane
