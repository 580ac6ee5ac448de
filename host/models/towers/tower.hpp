// A tower turns an image into rows that a language model takes in the place of embeddings. Each
// family says here how it cuts an image, writes it into a prompt, and computes those rows.
//
// Comments give shapes as architectures.hpp does, with P for the patches of a tile, T for its
// tokens, C for the tower's width and D for the language model's.
#pragma once

#include <array>

#include "model_builder.hpp"
#include "pixels.hpp"

namespace backplane {

// The input ports of a tower, besides `coordinates_port`: a patch's row and column.
constexpr const char *patches_port = "patches";
constexpr const char *positions_port = "positions";

// Names the rows that are added to the result of that layer of the language model.
inline std::string deepstack_port(size_t layer) {
    return "deepstack " + std::to_string(layer);
}

// Says what becomes of an image of some size.
struct ImageLayout {
    std::vector<ImageSize> scalings; // that it goes through, in turn

    // If this is set, the result is cut into squares of that side, and one more shows all of it.
    uint32_t tile_side = 0;

    std::string text; // that stands in the prompt, with the tower's marker for each tile
};

// A row of the table of positions, and its share in a patch's embedding.
struct PositionTerm {
    uint32_t row;
    float weight;
};

struct Tower {
    std::shared_ptr<const Model> model;

    // A chat template writes `placeholder` for an image, and the layout's text then takes the place
    // of the `marker` in it.
    std::string marker;
    std::string placeholder;
    std::string filler;             // the token that holds each place of a tile
    bool marker_opens_tile = false; // or else the tile's tokens replace it

    std::function<ImageLayout(ImageSize size)> lay_out;
    Filter filter = Filter::bicubic;
    uint32_t patch_size = 0;
    uint32_t merge_size = 0; // a token is a square of so many patches a side
    uint32_t max_tile_tokens = 0;

    // A level from 0 to 1 becomes (level - mean) / deviation.
    std::array<float, 3> mean{};
    std::array<float, 3> deviation{};
    bool has_channels_last = false; // in a patch

    // Gives the rows of `positions_port`. Without it, a patch's token is its number in the grid.
    std::function<std::vector<PositionTerm>(ImageSize grid, uint32_t row, uint32_t column)>
        position_terms;

    // Returns the rows for `given_port`. The patches of a token are adjacent, and the first of them
    // is selected.
    ValueId (*forward)(ModelBuilder &g, const Tower &tower) = nullptr;

    // These say how the language model treats an image's tokens.
    enum class Ahead { nowhere, in_local_layers, everywhere };
    Ahead ahead = Ahead::nowhere; // where they see the later tokens of their image
    bool has_coordinates = false;
    std::vector<uint32_t> deepstack_layers; // of the tower, whose results join its first layers

    uint32_t token_side() const { return patch_size * merge_size; }
    uint32_t merged_patches() const { return merge_size * merge_size; }
    uint32_t patch_width() const { return 3 * patch_size * patch_size; }
};

// `model` is the Model::tower of a language model. Both throw std::runtime_error, which names its
// file.
Tower describe_tower(std::shared_ptr<const Model> model);
ModelGraph build_tower_graph(const Tower &tower);

// ---- For the families --------------------------------------------------------------------------

// Each completes a description that has what all families share.
void describe_gemma3(Tower &tower);
void describe_gemma4(Tower &tower);
void describe_qwen3_vl(Tower &tower);
void describe_smolvlm(Tower &tower);

// Returns a size from the tower's keys, which must be from 1 to `limit`.
uint32_t tower_size(const Tower &tower, std::string_view key, uint32_t limit,
                    std::optional<uint32_t> fallback = {});

ValueId embed_patches(ModelBuilder &g, const Tower &tower); // [P, C]

// Returns RoPE's frequencies for one axis of a head that has two.
std::vector<float> axial_frequencies(uint32_t head_size, double base);

// Applies the current layer of a plain vision transformer (Dosovitskiy et al., 2020). `turn` gives
// the queries and keys their positions, if the layers do.
ValueId vit_layer(ModelBuilder &g, ValueId x, const std::function<ValueId(ValueId)> &turn = {});

} // namespace backplane
