// How the results of a product are dealt to workgroups. shaders/product.glsl describes the kinds.
#pragma once

#include "backplane/graph.h"
#include "settings.hpp"
#include "shader_arguments.hpp"

namespace backplane::vulkan {

// Of a product. One without experts has none to choose.
struct Experts {
    Experts(const bp_graph &graph, const bp_node &product);

    uint32_t count;
    uint32_t chosen = 0; // by each token
    bool are_summed;
};

struct Blocks {
    Blocks(uint32_t tokens, const Experts &experts, Path path);

    // For any step of up to so many tokens: the blocks, and the words that list them if sorted.
    static uint64_t most(uint32_t tokens, const Experts &experts);
    static uint64_t most_words(uint32_t tokens, const Experts &experts);

    bool are_tiles() const { return size == kTileSide; }

    BlockKind kind = BlockKind::kTokens;
    uint32_t size = 1;
    uint32_t count = 0;
};

} // namespace backplane::vulkan
