#include "product_blocks.hpp"

#include <algorithm>
#include <bit>

#include "api.hpp"
#include "backplane/helpers.h"

namespace backplane::vulkan {
namespace {

// The count beyond which tiles.comp is faster though mostly empty. For experts it is an average,
// and the shader skips the empty part of a tile.
constexpr uint32_t kLeastTileTokens = 33;
constexpr uint32_t kLeastTileChoices = 16;

} // namespace

Experts::Experts(const bp_graph &graph, const bp_node &product)
    : count(bp_graph_weight(&graph, product.weights[0])->depth),
      are_summed(product.op == BP_OP_EXPERT_SUM) {
    if (product.op != BP_OP_MATMUL) {
        chosen = bp_graph_value(&graph, product.inputs[1])->width / 2;
    }
}

Blocks::Blocks(uint32_t tokens, const Experts &experts, Path path) {
    const auto size_for = [&](uint32_t members, uint32_t least_for_tiles) {
        return path == Path::kMatrix && members >= least_for_tiles
                   ? kTileSide
                   : std::min(kMostColumnTokens, std::bit_ceil(members));
    };
    const uint32_t choices = tokens * experts.chosen;
    if (choices == 0) {
        size = size_for(tokens, kLeastTileTokens);
        count = divide_up(tokens, size);
    } else if (choices <= experts.count) { // too few share an expert to repay sorting them
        kind = experts.are_summed ? BlockKind::kSum : BlockKind::kChoice;
        count = experts.are_summed ? tokens : choices;
    } else {
        kind = BlockKind::kSorted;
        size = size_for(divide_up(choices, experts.count), kLeastTileChoices);
        count = choices / size + experts.count; // each expert's last may be short
    }
}

// Blocks are smaller than kMostColumnTokens only where one would do for the average expert.
uint64_t Blocks::most(uint32_t tokens, const Experts &experts) {
    return uint64_t{tokens} * experts.chosen / kMostColumnTokens + uint64_t{2} * experts.count;
}

uint64_t Blocks::most_words(uint32_t tokens, const Experts &experts) {
    return uint64_t{tokens} * experts.chosen + uint64_t{kTileSide} * experts.count +
           kBlockHeader * most(tokens, experts);
}

} // namespace backplane::vulkan
