// SigLIP (Zhai et al., 2023), a vision transformer for squares of one size. Gemma 3 squeezes an
// image into one and averages its patches. SmolVLM (Marafioti et al., 2025) cuts it into several,
// and sets neighbouring patches side by side.
#include <algorithm>

#include <fmt/core.h>

#include "tower.hpp"

namespace backplane {
namespace {

ValueId siglip(ModelBuilder &g, const Tower &tower) {
    ValueId x = embed_patches(g, tower); // [P, C]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        x = vit_layer(g, x);
    }
    g.begin_output();
    return g.layer_norm(x, "post_ln");
}

// Returns the side of the square.
uint32_t describe_siglip(Tower &tower, uint32_t usual_merge_size) {
    const uint32_t side = tower_size(tower, "image_size", 4096);
    tower.merge_size = tower_size(tower, "projector.scale_factor", 16, usual_merge_size);
    if (side % tower.token_side() != 0) {
        throw std::invalid_argument(
            fmt::format("its squares of {} pixels are not tokens of {}", side, tower.token_side()));
    }
    tower.max_tile_tokens = (side / tower.token_side()) * (side / tower.token_side());
    return side;
}

// Gives the longer side that length, and returns the other one, rounded down and then up to `unit`.
ImageSize with_longer_side(ImageSize size, uint32_t length, uint32_t unit) {
    const double ratio = static_cast<double>(size.width) / size.height;
    const bool is_wide = size.width >= size.height;
    const auto other = static_cast<uint32_t>(is_wide ? length / ratio : length * ratio);
    const uint32_t rounded = std::max((other + unit - 1) / unit * unit, unit == 2 ? 1 : unit);
    return is_wide ? ImageSize{length, rounded} : ImageSize{rounded, length};
}

ImageLayout lay_out_tiles(ImageSize size, uint32_t longest, uint32_t side, bool splits) {
    const ImageSize first = with_longer_side(size, longest, 2);
    const uint32_t covered = (std::max(first.width, first.height) + side - 1) / side * side;
    const ImageSize whole = splits ? with_longer_side(first, covered, side) : ImageSize{side, side};
    ImageLayout layout{.scalings = {first, whole}};
    if (whole != ImageSize{side, side}) {
        layout.tile_side = side;
        for (uint32_t row = 1; row <= whole.height / side; ++row) {
            for (uint32_t column = 1; column <= whole.width / side; ++column) {
                layout.text +=
                    fmt::format("<fake_token_around_image><row_{}_col_{}><image>", row, column);
            }
            layout.text += '\n';
        }
        layout.text += '\n';
    }
    layout.text += "<fake_token_around_image><global-img><image><fake_token_around_image>";
    return layout;
}

} // namespace

void describe_gemma3(Tower &tower) {
    const uint32_t side = describe_siglip(tower, 4);
    tower.marker = tower.placeholder = "<start_of_image>";
    tower.filler = "<pad>"; // GGUF files lack <image_soft_token>, and its row is never used.
    tower.marker_opens_tile = true;
    tower.filter = Filter::bilinear;
    tower.ahead = Tower::Ahead::everywhere;
    tower.lay_out = [side](ImageSize) {
        return ImageLayout{.scalings = {{side, side}},
                           .text = "\n\n<start_of_image><end_of_image>\n\n"};
    };
    tower.forward = [](ModelBuilder &g, const Tower &self) {
        const ValueId x = g.pool_rows(siglip(g, self), BP_POOL_MEAN, self.merged_patches());
        return g.linear(g.rms_norm(x, "mm.soft_emb_norm"), "mm.input_projection"); // [T, D]
    };
}

void describe_smolvlm(Tower &tower) {
    const uint32_t side = describe_siglip(tower, 2);
    const uint32_t longest = tower_size(tower, "preproc_image_size", 4096, side);
    const bool splits = tower.model->metadata.find<bool>("clip.vision.splits").value_or(true);
    tower.marker = tower.placeholder = tower.filler = "<image>";
    tower.filter = Filter::lanczos;
    tower.lay_out = [=](ImageSize size) { return lay_out_tiles(size, longest, side, splits); };
    tower.forward = [](ModelBuilder &g, const Tower &self) {
        const ValueId x = g.pool_rows(siglip(g, self), BP_POOL_JOIN, self.merged_patches());
        return g.linear(x, "mm.model.fc"); // [T, D]
    };
}

} // namespace backplane
