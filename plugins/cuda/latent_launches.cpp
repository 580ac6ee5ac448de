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

        arguments.partials = frame.workspace<LatentPartial>();
        const uint32_t multiprocessors = frame.session.card().multiprocessors();
        const auto blocks = [&] { return divide_up(arguments.most_queries, kLatentQueries); };
        const auto launch = [&](uint32_t items) {
            frame.session.launch(attend, {{blocks(), arguments.split_count, items}, kThreads},
                                 arguments);
            if (arguments.split_count > 1) {
                const uint32_t pieces = divide_up(latent_width, 4 * kWarpSize);
                frame.session.launch(merge, {{arguments.most_queries, pieces, items}, kThreads},
                                     arguments);
            }
        };

        const bool all_decode = frame.longest_sequence == 1;
        if (const uint32_t tokens = all_decode ? frame.token_count : frame.decoded_count) {
            arguments.decoded_tokens = all_decode ? nullptr : frame.step.decoded_tokens;
            arguments.most_queries = fixed.head_count;
            arguments.split_count = std::clamp(multiprocessors / (tokens * blocks()), 1U,
                                               std::min(kMaxLatentSplits, max_pages));
            launch(tokens);
        }
        if (frame.run_count > 0) {
            const uint32_t queries = (frame.token_count - frame.decoded_count) * fixed.head_count;
            arguments.takes_runs = true;
            arguments.most_queries =
                std::min(frame.longest_sequence, kRunTokens) * fixed.head_count;
            arguments.split_count =
                prefill_splits(blocks() * frame.run_count,
                               std::max(frame.run_count, divide_up(queries, kLatentQueries)),
                               frame.longest_context / BP_PAGE_TOKENS, multiprocessors);
            launch(frame.run_count);
        }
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
