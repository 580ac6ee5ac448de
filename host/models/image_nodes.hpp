// Lets a language model take a tower's rows in the place of some of its tokens.
#pragma once

#include "towers/tower.hpp"
#include "variant_writer.hpp"

namespace backplane {

class ImageNodes {
public:
    // Adds the weights that this takes to `result`.
    ImageNodes(const Model &model, const ModelGraph &plain, ModelGraph &result);

    // Returns the node as it must be among images: RoPE by coordinates, or attention ahead.
    bp_node adjusted(VariantWriter &writer, bp_node node, size_t plain_index) const;

    // Returns the node's result `y`, with the tower's rows if they join it.
    uint32_t joined(VariantWriter &writer, uint32_t y, size_t plain_index) const;

private:
    const ModelGraph &plain_;
    Tower tower_;
    std::map<uint32_t, uint32_t> axes_; // by the weight of the frequencies
    std::vector<bool> looks_ahead_;     // by layer
    size_t embedding_ = 0;              // the place in its subgraph of the node that completes it
};

} // namespace backplane
