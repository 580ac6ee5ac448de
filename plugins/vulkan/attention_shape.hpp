// What the attention shaders need to know of a node, whichever its kind of attention.
#pragma once

#include <algorithm>

#include "backplane/helpers.h"
#include "cache.hpp"
#include "shader_arguments.hpp"

namespace backplane::vulkan {

// An indexer has the shape of latent attention without a rotated part.
struct AttentionShape {
    AttentionShape(const bp_graph &graph, const bp_node &node) {
        const auto width = [&](uint32_t value) { return bp_graph_value(&graph, value)->width; };
        if (node.op == BP_OP_ENCODER_ATTENTION) {
            kind = AttentionKind::kEncoder;
            head_size = node.parameters.encoder.head_size;
            head_count = width(node.inputs[1]) / head_size;
            window = node.parameters.encoder.window;
            scale = node.parameters.encoder.scale;
        } else if (node.op == BP_OP_ATTENTION) {
            const bp_cache_info &cache = *bp_graph_cache(&graph, node.cache);
            kind = node.flags & BP_ATTENTION_AHEAD       ? AttentionKind::kAhead
                   : node.flags & BP_ATTENTION_BY_BLOCKS ? AttentionKind::kBlocks
                                                         : AttentionKind::kCausal;
            type = cache.type;
            head_size = cache.head_size;
            head_count = cache.head_count;
            window = node.parameters.attention.window;
            scale = node.parameters.attention.scale;
            soft_cap = node.parameters.attention.soft_cap;
            if (kind == AttentionKind::kBlocks) {
                block_size = node.parameters.attention.block_size;
                chosen_blocks = width(node.inputs[3]);
            }
        } else {
            kind = AttentionKind::kLatent;
            head_size = width(node.inputs[1]);
            rotated_size = bp_graph_cache(&graph, node.cache)->head_size - head_size;
            if (node.op == BP_OP_CHOOSE_BLOCKS) {
                block_size = node.parameters.blocks.size;
                chosen_blocks = node.parameters.blocks.count;
            } else {
                scale = node.parameters.attention.scale;
            }
        }
        group_size = width(node.inputs[0]) / head_size / head_count;
    }

    // The workspace begins with the partial results of a split context.
    size_t partial_bytes() const {
        return sizeof(float) * (head_size + 2) * kMostSplitWorkgroups * kMostQueries;
    }

    // An encoder's keys and values follow those.
    size_t workspace_bytes(const bp_graph &graph) const {
        const uint32_t pages = kind == AttentionKind::kEncoder
                                   ? divide_up<uint32_t>(graph.max_tokens, BP_PAGE_TOKENS)
                                   : 0;
        return partial_bytes() +
               Cache::bytes({BP_CACHE_ATTENTION, type, head_count, head_size, pages});
    }

    AttentionKind kind = AttentionKind::kCausal;
    bp_type type = BP_TYPE_F16;
    uint32_t head_size = 0;
    uint32_t rotated_size = 0; // what a latent's key has beyond that
    uint32_t head_count = 1;
    uint32_t group_size = 1; // query heads for each of those
    uint32_t window = 0;
    float scale = 1;
    float soft_cap = 0;
    uint32_t block_size = 1;
    uint32_t chosen_blocks = 1;
};

// An indexer takes as many runs at a time as have this many scores, and at least one.
constexpr size_t kScoresAtOnce = 1 << 23;

inline size_t most_block_scores(const bp_graph &graph, const bp_node &indexer) {
    const size_t of_a_run =
        size_t{kMostQueries} * graph.max_pages * BP_PAGE_TOKENS / indexer.parameters.blocks.size;
    return std::max(of_a_run, std::min(kScoresAtOnce, of_a_run * graph.max_tokens));
}

} // namespace backplane::vulkan
