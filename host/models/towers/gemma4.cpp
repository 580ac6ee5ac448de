// The tower of Gemma 4, which scales an image to a budget of tokens and keeps its proportions. Its
// layers are like the language model's, with RoPE by column and row. Gemma 4 12B has no layers: it
// projects each token's pixels.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "tower.hpp"

namespace backplane {
namespace {

ImageSize size_for_budget(ImageSize size, uint32_t unit, uint32_t tokens) {
    const double factor = std::sqrt(1.0 * tokens * unit * unit / static_cast<double>(size.area()));
    auto columns = static_cast<uint32_t>(factor * size.width / unit);
    auto rows = static_cast<uint32_t>(factor * size.height / unit);
    if (rows == 0 || columns == 0) {
        columns = std::clamp(size.width / size.height, 1U, tokens);
        rows = std::clamp(size.height / size.width, 1U, tokens);
    }
    return {columns * unit, rows * unit};
}

// The small models were trained with bounds on the inputs and results of their matrices.
class BoundedLinear {
public:
    explicit BoundedLinear(ModelBuilder &g) : g_(g) {}

    ValueId operator()(ValueId x, const std::string &name) {
        return bounded(g_.linear(bounded(x, name + ".input"), name), name + ".output");
    }

private:
    ValueId bounded(ValueId x, const std::string &name) {
        if (!g_.has(name + "_min")) {
            return x;
        }
        const float low = g_.floats(name + "_min", 1)[0];
        const float high = g_.floats(name + "_max", 1)[0];
        const auto [entry, is_new] = clamped_.try_emplace({x.index, low, high}, x);
        if (is_new && !(std::isinf(low) && std::isinf(high))) {
            entry->second = g_.clamp(x, low, high);
        }
        return entry->second;
    }

    ModelBuilder &g_;

    // Matrices with the same bounds read one value, and so fuse.
    std::map<std::tuple<uint32_t, float, float>, ValueId> clamped_;
};

WeightId ones(ModelBuilder &g, uint32_t count) {
    return g.add_vector("ones", std::vector(count, 1.0f));
}

ValueId project(ModelBuilder &g, ValueId x) {
    return g.linear(g.rms_norm(x, ones(g, g.width(x))), "mm.input_projection"); // [T, D]
}

ValueId gemma4_tower(ModelBuilder &g, const Tower &tower) {
    // The first half of a head turns by the column, and the second by the row. The loader has made
    // the two elements of each pair adjacent.
    const uint32_t head_size = g.head_size();
    std::vector<float> frequencies =
        axial_frequencies(head_size, g.parameter("rope.freq_base", 100.0f));
    std::vector<float> axes(frequencies.size(), 1);
    axes.resize(2 * axes.size(), 0);
    std::ranges::copy(std::vector(frequencies), std::back_inserter(frequencies));
    const WeightId table = g.add_vector("RoPE frequencies", frequencies);
    const RopeParameters rope{.head_size = head_size,
                              .pairing = BP_ROPE_ADJACENT,
                              .coordinates = g.input(2, BP_ROWS_TOKENS, coordinates_port),
                              .axes = g.add_vector("RoPE axes", axes)};
    const WeightId value_gain = ones(g, head_size);
    BoundedLinear linear(g);

    ValueId x = embed_patches(g, tower); // [P, C]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        ValueId h = g.rms_norm(x, ".ln1"); // [P, C]
        const ValueId q = g.rope(g.rms_norm(linear(h, ".attn_q"), ".attn_q_norm"), table, rope);
        const ValueId k = g.rope(g.rms_norm(linear(h, ".attn_k"), ".attn_k_norm"), table, rope);
        const ValueId v = g.rms_norm(linear(h, ".attn_v"), value_gain);
        h = linear(g.encoder_attention(q, k, v, {head_size}), ".attn_out");
        x = g.add(x, g.rms_norm(h, ".attn_post_norm")); // [P, C]

        h = g.rms_norm(x, ".ln2");
        const ValueId gate = linear(h, ".ffn_gate"); // [P, F]
        h = g.gated_activation(gate, linear(h, ".ffn_up"), BP_ACTIVATION_GELU_TANH);
        x = g.add(x, g.rms_norm(linear(h, ".ffn_down"), ".ffn_post_norm")); // [P, C]
    }

    g.begin_output();
    const uint32_t width = g.width(x);
    x = g.pool_rows(x, BP_POOL_MEAN, tower.merged_patches());
    x = g.scale(x, std::sqrt(static_cast<float>(width))); // [T, C]
    if (g.has("std_scale")) {
        // Every row gets the same vector, as a table of one row that token 0 looks up.
        const auto repeated = [&](std::string_view name, float factor) {
            std::vector<float> vector = g.floats(name, width);
            std::ranges::for_each(vector, [&](float &element) { element *= factor; });
            return g.select_rows(g.embed(g.add_vector(std::string(name), std::move(vector))));
        };
        x = g.add(x, repeated("std_bias", -1));
        x = g.multiply(x, repeated("std_scale", 1));
    }
    return project(g, x);
}

ValueId gemma4_embedder(ModelBuilder &g, const Tower &tower) {
    const auto norm = [&](ValueId x, int number) {
        const std::string name = fmt::format("patch_norm.{}.", number);
        const WeightId gain = g.tensor(name + "weight");
        return g.GraphBuilder::layer_norm(x, gain, g.tensor(name + "bias"), 1e-5f);
    };
    ValueId x = g.input(tower.patch_width(), BP_ROWS_TOKENS, patches_port);
    x = norm(g.linear(norm(x, 1), "patch_embd"), 2); // [T, C]
    x = norm(g.add(x, g.input(g.width(x), BP_ROWS_TOKENS, positions_port)), 3);
    return project(g, g.select_rows(x));
}

} // namespace

void describe_gemma4(Tower &tower) {
    const Metadata &keys = tower.model->metadata;
    tower.marker = tower.placeholder = "<|image|>";
    tower.filler = "<pad>"; // whose embeddings for each layer an image's tokens take
    tower.merge_size = tower_size(tower, "projector.scale_factor", 16, 3);
    tower.max_tile_tokens = tower_size(tower, "max_soft_tokens", 2048, 280);
    if (keys.get<bool>("clip.vision.looks_ahead")) {
        tower.ahead = Tower::Ahead::in_local_layers;
    }
    if (keys.get<std::string>("clip.projector_type") == "gemma4v") {
        tower.forward = gemma4_tower;
        tower.mean = tower.deviation = {0.5f, 0.5f, 0.5f};
    } else {
        tower.forward = gemma4_embedder;
        tower.patch_size *= std::exchange(tower.merge_size, 1);
        tower.mean = {0, 0, 0};
        tower.deviation = {1, 1, 1};
    }
    tower.lay_out = [unit = tower.token_side(), tokens = tower.max_tile_tokens](ImageSize size) {
        return ImageLayout{.scalings = {size_for_budget(size, unit, tokens)},
                           .text = "<|image><|image|><image|>"};
    };

    // The table has a row for each column, and then one for each row.
    const Tensor *table = tower.model->find_tensor("position_embd.weight");
    const auto half = static_cast<uint32_t>(table ? table->shape.back() / 2 : 0);
    tower.position_terms = [half](ImageSize, uint32_t row, uint32_t column) {
        return std::vector<PositionTerm>{{column, 1}, {half + row, 1}};
    };
}

} // namespace backplane
