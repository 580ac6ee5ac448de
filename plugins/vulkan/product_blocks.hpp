// How the results of a product are dealt to workgroups. shaders/matmul.glsl describes the kinds.
#pragma once

#include "backplane/graph.h"
#include "hardware.hpp"
#include "shader_arguments.hpp"

namespace backplane::vulkan {

// Of a product. One without experts has none to choose, and one by heads chooses all.
struct Experts {
    Experts(const bp_graph &graph, const bp_node &product);

    uint32_t count;
    uint32_t chosen = 0; // by each token
    bool are_summed;
    bool are_heads;
};

struct ProductSize {
    bp_type type;
    bool is_gated;
    uint32_t rows;   // with those of the products that run beside it
    uint32_t groups; // of columns
    bp_type gate_type = BP_TYPE_F32;
};

// Of a workgroup of columns.comp or narrow_tiles.comp.
struct ColumnShape {
    uint32_t rows;
    uint32_t threads;
};

// From so many tokens on, matrix units are faster for a product without experts.
constexpr uint32_t kLeastNarrowTokens = 9;

// Tiles are split until there is about one for each multiprocessor of a large GPU.
constexpr uint32_t kMostSplitTiles = 128;
constexpr uint32_t kMostTileSplits = 8;

struct Blocks {
    Blocks(uint32_t tokens, const Experts &experts, Path path);

    // For any step of up to so many tokens: the blocks, and the words that list them if sorted.
    static uint64_t most(uint32_t tokens, const Experts &experts);
    static uint64_t most_words(uint32_t tokens, const Experts &experts);

    bool are_tiles() const { return size > kMostColumnTokens; }
    bool are_narrow() const { return are_tiles() && size <= kMostNarrowTokens; }

    // The workgroups that share the columns of the same results.
    uint32_t splits(const ProductSize &product) const;

    ColumnShape shape_columns(const ProductSize &product, bool hands_over,
                              const Hardware &hardware) const;

    ColumnShape shape_narrow(const ProductSize &product, const Hardware &hardware) const;

    BlockKind kind = BlockKind::kTokens;
    uint32_t size = 1;
    uint32_t count = 0;
};

} // namespace backplane::vulkan
