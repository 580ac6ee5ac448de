// The tower of Qwen3-VL (Bai et al., 2025) and Qwen 3.5. It takes an image near its own size, with
// learnt positions that are stretched over it and RoPE by row and column. In Qwen3-VL some of its
// middle layers also feed the first layers of the language model, which is called DeepStack.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "tower.hpp"

namespace backplane {
namespace {

// Sides are whole tokens, and the area lies between the two bounds.
ImageSize size_in_tokens(ImageSize size, uint32_t unit, double min_pixels, double max_pixels) {
    const auto each_side = [&](const auto &count_tokens) {
        const auto side = [&](uint32_t pixels) {
            return static_cast<uint32_t>(std::max(count_tokens(pixels), 1.0)) * unit;
        };
        return ImageSize{side(size.width), side(size.height)};
    };
    const auto rounded = [&](double pixels) { return std::nearbyint(pixels / unit); };
    const double area = rounded(size.width) * rounded(size.height) * unit * unit;
    if (area > max_pixels) {
        const double shrinking = std::sqrt(static_cast<double>(size.area()) / max_pixels);
        return each_side([&](double pixels) { return std::floor(pixels / shrinking / unit); });
    }
    if (area < min_pixels) {
        const double growth = std::sqrt(min_pixels / static_cast<double>(size.area()));
        return each_side([&](double pixels) { return std::ceil(pixels * growth / unit); });
    }
    return each_side(rounded);
}

// The table is a square whose corners lie on the grid's.
std::vector<PositionTerm> bilinear_terms(uint32_t side, ImageSize grid, uint32_t row,
                                         uint32_t column) {
    const auto neighbours = [side](uint32_t index, uint32_t count) {
        const double place = 1.0 * index * (side - 1) / std::max(count - 1, 1U);
        const auto before = static_cast<uint32_t>(place);
        const auto share = static_cast<float>(place - before);
        return std::array{PositionTerm{before, 1 - share},
                          PositionTerm{std::min(before + 1, side - 1), share}};
    };
    std::vector<PositionTerm> terms;
    for (const PositionTerm &y : neighbours(row, grid.height)) {
        for (const PositionTerm &x : neighbours(column, grid.width)) {
            terms.push_back({y.row * side + x.row, y.weight * x.weight});
        }
    }
    return terms;
}

ValueId merger(ModelBuilder &g, ValueId x, std::string_view first, std::string_view second) {
    return g.linear(g.activation(g.linear(x, first), BP_ACTIVATION_GELU), second); // [T, D]
}

ValueId qwen3_vl_tower(ModelBuilder &g, const Tower &tower) {
    // The first half of a head's pairs turns by the row, and the second by the column.
    const std::vector<float> one_axis =
        axial_frequencies(g.head_size(), g.parameter("rope.freq_base", 1e4f));
    std::vector<float> frequencies = one_axis;
    frequencies.insert(frequencies.end(), one_axis.begin(), one_axis.end());
    std::vector<float> axes(one_axis.size(), 0);
    axes.resize(frequencies.size(), 1);
    const WeightId table = g.add_vector("RoPE frequencies", frequencies);
    const RopeParameters rope{.head_size = g.head_size(),
                              .pairing = BP_ROPE_HALVES,
                              .coordinates = g.input(2, BP_ROWS_TOKENS, coordinates_port),
                              .axes = g.add_vector("RoPE axes", axes)};
    const auto joined = [&](ValueId x) {
        return g.pool_rows(x, BP_POOL_JOIN, tower.merged_patches()); // [T, 4*C]
    };

    ValueId x = embed_patches(g, tower); // [P, C]
    for (uint32_t layer = 0, tapped = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        x = vit_layer(g, x, [&](ValueId heads) { return g.rope(heads, table, rope); });
        if (std::ranges::count(tower.deepstack_layers, layer) != 0) {
            const std::string name = fmt::format("deepstack.{}.", layer);
            const ValueId h = g.layer_norm(joined(x), name + "norm");
            g.output(merger(g, h, name + "fc1", name + "fc2"), deepstack_port(tapped++));
        }
    }
    g.begin_output();
    return merger(g, joined(g.layer_norm(x, "post_ln")), "mm.0", "mm.2");
}

} // namespace

void describe_qwen3_vl(Tower &tower) {
    tower.marker = tower.filler = "<|image_pad|>";
    tower.placeholder = "<|vision_start|><|image_pad|><|vision_end|>";
    tower.merge_size = tower_size(tower, "spatial_merge_size", 16, 2);
    tower.has_coordinates = true;
    tower.forward = qwen3_vl_tower;
    for (uint32_t layer = 0; layer < tower_size(tower, "block_count", 1024); ++layer) {
        if (tower.model->find_tensor(fmt::format("deepstack.{}.fc1.weight", layer))) {
            tower.deepstack_layers.push_back(layer);
        }
    }

    const uint32_t unit = tower.token_side();
    const uint32_t own_max = tower_size(tower, "image_max_pixels", 1 << 26, 1 << 24);
    const uint32_t max_pixels =
        tower.model->metadata.contains("clip.vision.max_soft_tokens")
            ? tower_size(tower, "max_soft_tokens", (1 << 26) / unit / unit) * unit * unit
            : own_max;
    const uint32_t min_pixels =
        std::min(tower_size(tower, "image_min_pixels", 1 << 26, 1 << 16), max_pixels);
    tower.lay_out = [=, text = tower.marker](ImageSize size) {
        constexpr uint64_t max_ratio = 200;
        if (std::max(size.width, size.height) > max_ratio * std::min(size.width, size.height)) {
            throw std::invalid_argument(fmt::format(
                "it is {} x {} pixels, and this model takes none whose one side is over {} times "
                "the other; crop it",
                size.width, size.height, max_ratio));
        }
        return ImageLayout{.scalings = {size_in_tokens(size, unit, min_pixels, max_pixels)},
                           .text = text};
    };

    const Tensor *table = tower.model->find_tensor("position_embd.weight");
    const auto side = static_cast<uint32_t>(std::sqrt(table ? table->shape.back() : 1));
    tower.position_terms = std::bind_front(bilinear_terms, side);
}

} // namespace backplane
