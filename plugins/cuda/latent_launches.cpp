// Latent attention with its matmuls for each head, and the indexer of sparse attention.
#include "latent_arguments.hpp"
#include "launches.hpp"

namespace backplane::cuda {
namespace {

LatentCache latent_cache(const Assembly &assembly, const bp_node &node) {
    const Cache &cache = *assembly.caches[node.cache];
    return {cache.pages(), cache.info().page_table, cache.info().head_size};
}

// Both operations store x1 and then x3, which the indexer lacks.
Launch store_rows(Assembly &assembly, const bp_node &node) {
    return [=, kernel = assembly.kernel("latent_attention", "store_latent"),
            cache = latent_cache(assembly, node)](const Frame &frame) {
        const ValueForms latent = frame.value(node.inputs[1]);
        frame.session.launch(kernel, {{frame.token_count, 1, 1}, kRowThreads},
                             StoreLatentArguments{frame.step, cache, latent.floats,
                                                  frame.floats(node.inputs[3]), latent.width});
    };
}

} // namespace

Launch latent_attention(Assembly &assembly, const bp_node &node) {
    assembly.launches.push_back(store_rows(assembly, node));
    const uint32_t latent_width = assembly.plan.values[node.inputs[1]].shape.width;
    const LatentAttentionArguments fixed{
        .cache = latent_cache(assembly, node),
        .head_count = assembly.plan.values[node.output].shape.width / latent_width,
        .latent_width = latent_width,
        .scale = node.parameters.attention.scale};
    return [=, attend = assembly.kernel("latent_attention", "attend_latent"),
            merge = assembly.kernel("latent_attention", "merge_latent"),
            max_pages = assembly.graph.max_pages](const Frame &frame) {
        constexpr uint32_t kThreads = kLatentWarps * kWarpSize;
        LatentAttentionArguments arguments = fixed;
        arguments.step = frame.step;
        arguments.queries = frame.floats(node.inputs[0]);
        arguments.rotated_queries = frame.floats(node.inputs[2]);
        arguments.out = frame.value(node.output).floats;

        const bool all_decode = frame.longest_sequence == 1;
        if (const uint32_t tokens = all_decode ? frame.token_count : frame.decoded_count) {
            const uint32_t blocks = divide_up(fixed.head_count, kLatentQueries);
            arguments.decoded_tokens = all_decode ? nullptr : frame.step.decoded_tokens;
            arguments.partials = frame.workspace<LatentPartial>();
            arguments.split_count =
                std::clamp(frame.session.card().multiprocessors() / (tokens * blocks), 1U,
                           std::min(kMaxLatentSplits, max_pages));
            frame.session.launch(attend, {{blocks, arguments.split_count, tokens}, kThreads},
                                 arguments);
            if (arguments.split_count > 1) {
                frame.session.launch(
                    merge,
                    {{fixed.head_count, divide_up(latent_width, 4 * kWarpSize), tokens}, kThreads},
                    arguments);
            }
        }
        arguments.takes_runs = true;
        arguments.split_count = 1;
        const uint32_t queries = std::min(frame.longest_sequence, kRunTokens) * fixed.head_count;
        frame.session.launch(attend,
                             {{divide_up(queries, kLatentQueries), 1, frame.run_count}, kThreads},
                             arguments);
    };
}

Launch head_matmul(Assembly &assembly, const bp_node &node) {
    Weight &weight = *assembly.weights[node.weights[0]];
    return [=, info = weight.info(), matrices = weight.matrix(),
            narrow = assembly.kernel("head_matmul", "head_matmul_16"),
            wide = assembly.kernel("head_matmul", "head_matmul_64")](const Frame &frame) {
        const ValueForms out = frame.value(node.output);
        const bool is_wide = out.rows > kMaxSmallTokens;
        const uint32_t warps = divide_up(out.rows, 8U) * divide_up(info.rows, is_wide ? 64U : 16U);
        frame.session.launch(
            is_wide ? wide : narrow,
            {{divide_up(warps, kHeadMatmulWarps), info.depth, 1}, kHeadMatmulWarps * kWarpSize},
            HeadMatmulArguments{matrices, frame.floats(node.inputs[0]), out.floats, out.rows,
                                info.columns, info.rows});
    };
}

Launch indexer(Assembly &assembly, const bp_node &node) {
    assembly.launches.push_back(store_rows(assembly, node));
    const LatentCache cache = latent_cache(assembly, node);
    const uint32_t query_width = assembly.plan.values[node.inputs[0]].shape.width;
    const IndexerArguments fixed{.cache = cache,
                                 .head_count = query_width / cache.width,
                                 .block_size = node.parameters.blocks.size,
                                 .count = node.parameters.blocks.count,
                                 .score_stride = max_blocks(assembly.graph, node)};
    return [=, score = assembly.kernel("indexer", "score_blocks"),
            choose = assembly.kernel("indexer", "choose_blocks")](const Frame &frame) {
        IndexerArguments arguments = fixed;
        arguments.step = frame.step;
        arguments.queries = frame.floats(node.inputs[0]);
        arguments.scores = frame.workspace<float>();
        arguments.out = frame.value(node.output).floats;
        arguments.block_tokens =
            std::min({frame.longest_sequence, 8U, 2 * kMaxIndexerWidth / query_width});
        for (; arguments.first_token < frame.token_count; arguments.first_token += kIndexedTokens) {
            const uint32_t tokens =
                std::min(kIndexedTokens, frame.token_count - arguments.first_token);
            arguments.token_count = tokens;
            const uint32_t groups = divide_up(tokens, arguments.block_tokens);
            const uint32_t shares =
                std::min(divide_up(4 * frame.session.card().multiprocessors(), groups),
                         divide_up(fixed.score_stride, kRowThreads / kWarpSize * kScoredBlocks));
            const uint32_t halves = arguments.block_tokens * indexer_pitch(query_width);
            frame.session.launch(score,
                                 {{groups, shares, 1},
                                  kRowThreads,
                                  static_cast<uint32_t>(sizeof(uint16_t) * halves)},
                                 arguments);
            frame.session.launch(choose, {{tokens, 1, 1}, kIndexerThreads}, arguments);
        }
    };
}

Launch mark_blocks(Assembly &assembly, const bp_node &attention) {
    return [=, kernel = assembly.kernel("indexer", "mark_blocks"),
            stride = visible_words(assembly.graph)](const Frame &frame) {
        const ValueForms lists = frame.value(attention.inputs[3]);
        frame.session.launch(
            kernel, {{frame.token_count, 1, 1}, kRowThreads},
            MarkArguments{.step = frame.step,
                          .lists = lists.floats,
                          .count = lists.width,
                          .block_size = attention.parameters.attention.block_size,
                          .visible = frame.scratch<uint32_t>(frame.plan.visible_offset),
                          .stride = stride});
    };
}

} // namespace backplane::cuda
