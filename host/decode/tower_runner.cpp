#include "tower_runner.hpp"

#include <algorithm>
#include <bit>

#include "tensor_views.hpp"

namespace backplane {
namespace {

// These results serve an image that comes again after other text, or whose pages were evicted.
constexpr size_t max_result_bytes = size_t{256} << 20;

// A tower whose tiles have any size is loaded for at least so many patches, and again for more.
constexpr uint32_t min_loaded_patches = 4096;

} // namespace

TowerRunner::TowerRunner(const Model &model, std::vector<Device> devices, EngineOptions options)
    : tower_(describe_tower(model.tower)), graph_(build_tower_graph(tower_)),
      devices_(std::move(devices)), options_(std::move(options)) {
    // A number of layers is meant for the language model, unless it keeps all off the GPUs.
    if (options_.gpu_layers != 0U) {
        options_.gpu_layers.reset();
    }
}

std::vector<std::string> TowerRunner::device_ids() const {
    return encoder_ ? encoder_->executor().device_ids() : std::vector<std::string>();
}

void TowerRunner::load_for(uint32_t patch_count) {
    if (encoder_ && patch_count <= encoder_->limits().length) {
        return;
    }
    const uint32_t merged = tower_.merged_patches();
    const uint32_t length = tower_.max_tile_tokens != 0
                                ? tower_.max_tile_tokens * merged
                                : std::max(std::bit_ceil(patch_count), min_loaded_patches);
    encoder_.reset();
    encoder_ = std::make_unique<Encoder>(graph_, devices_, options_,
                                         EncoderLimits{length, length, 1, length / merged});
}

void TowerRunner::add_position(ImageSize grid, uint32_t row, uint32_t column,
                               std::vector<float> &positions) {
    const Tensor &table = *tower_.model->find_tensor("position_embd.weight");
    const size_t width = table.shape[0];
    positions.resize(positions.size() + width);
    float *sums = &positions[positions.size() - width];
    for (const PositionTerm &term : tower_.position_terms(grid, row, column)) {
        if (!position_rows_.contains(term.row)) {
            std::vector<float> read(width);
            widened_to_f32(table).read(term.row * width * sizeof(float),
                                       std::as_writable_bytes(std::span(read)));
            position_rows_[term.row] = std::move(read);
        }
        const float *values = position_rows_[term.row].data();
        for (size_t i = 0; i < width; ++i) {
            sums[i] += term.weight * values[i];
        }
    }
}

// Tokens go row by row, and so do the patches within each.
TowerRunner::Patches TowerRunner::cut(const Pixels &pixels) {
    const size_t side = tower_.patch_size;
    const uint32_t merge = tower_.merge_size;
    const ImageSize grid{pixels.size.width / tower_.patch_size,
                         pixels.size.height / tower_.patch_size};
    float levels[3][256];
    for (size_t color = 0; color < 3; ++color) {
        for (int byte = 0; byte < 256; ++byte) {
            levels[color][byte] =
                (static_cast<float>(byte) / 255 - tower_.mean[color]) / tower_.deviation[color];
        }
    }
    const size_t color_stride = tower_.has_channels_last ? 1 : side * side;
    const size_t pixel_stride = tower_.has_channels_last ? 3 : 1;

    Patches patches{.levels = std::vector<float>(pixels.rgb.size())};
    for (uint32_t index = 0; index < grid.area(); ++index) {
        const uint32_t token = index / tower_.merged_patches();
        const uint32_t within = index % tower_.merged_patches();
        const uint32_t row = token / (grid.width / merge) * merge + within / merge;
        const uint32_t column = token % (grid.width / merge) * merge + within % merge;
        if (within == 0) {
            patches.selected.push_back(index);
        }
        patches.coordinates.push_back(static_cast<float>(row));
        patches.coordinates.push_back(static_cast<float>(column));
        if (tower_.position_terms) {
            add_position(grid, row, column, patches.positions);
        } else {
            patches.tokens.push_back(static_cast<int32_t>(row * grid.width + column));
        }

        float *out = &patches.levels[size_t{index} * tower_.patch_width()];
        for (size_t y = 0; y < side; ++y) {
            const uint8_t *in =
                &pixels.rgb[3 * ((row * side + y) * pixels.size.width + column * side)];
            for (size_t x = 0; x < side; ++x, out += pixel_stride) {
                for (size_t color = 0; color < 3; ++color) {
                    out[color * color_stride] = levels[color][*in++];
                }
            }
        }
    }
    return patches;
}

std::shared_ptr<const TileRows> TowerRunner::encode(const ImageTile &tile) {
    if (const auto known = std::ranges::find(results_, tile.digest, &Result::digest);
        known != results_.end()) {
        results_.splice(results_.end(), results_, known);
        return known->rows;
    }
    const Patches patches = cut(tile.pixels());
    const auto count = static_cast<uint32_t>(tile.tokens.area() * tower_.merged_patches());
    load_for(count);

    const Subgraph &ports = graph_.graph.subgraphs[0];
    std::vector<EncoderInput> inputs = {{patches_port, patches.levels},
                                        {coordinates_port, patches.coordinates},
                                        {positions_port, patches.positions}};
    std::erase_if(inputs, [&](const EncoderInput &input) {
        return std::ranges::count(ports.inputs, input.port, &Port::name) == 0;
    });
    const EncoderSequence sequence{count, patches.tokens, patches.selected, inputs};
    encoder_->submit({&sequence, 1});
    const EncoderOutputs &outputs = encoder_->wait();
    ++encoded_tiles_;

    TileRows rows;
    size_t bytes = 0;
    for (const Port &port : ports.outputs) {
        const std::span<const float> numbers = outputs.rows(port.name);
        rows[port.name].assign(numbers.begin(), numbers.end());
        bytes += numbers.size_bytes();
    }
    results_.push_back({tile.digest, std::make_shared<const TileRows>(std::move(rows)), bytes});
    for (result_bytes_ += bytes; result_bytes_ > max_result_bytes && results_.size() > 1;) {
        result_bytes_ -= results_.front().bytes;
        results_.pop_front();
    }
    return results_.back().rows;
}

} // namespace backplane
