#include "plan.hpp"

#include "api.hpp"
#include "attention_shape.hpp"
#include "backplane/strips.hpp"
#include "product_blocks.hpp"
#include "sampler.hpp"
#include "shader_arguments.hpp"
#include "step_data.hpp"

namespace backplane::vulkan {
namespace {

// Other phases may have barriers within, or use the workspace or a cache.
bool touches_only_values(const plugin::Phase &phase) {
    const auto *node = std::get_if<bp_node>(&phase.work);
    return node && (plugin::is_norm(*node) || node->op == BP_OP_HADAMARD || is_elementwise(*node));
}

bool can_join(const plugin::Phase &wave, const plugin::Phase &phase) {
    return touches_only_values(wave) && touches_only_values(phase) &&
           std::ranges::find_first_of(phase.reads, wave.writes) == phase.reads.end();
}

// reduce.comp reads four columns at a time, and knows only the RMS norm.
bool takes_reduction(const bp_weight_info &matrix, const bp_node *writer) {
    return matrix.columns % 4 == 0 && !(writer && writer->op == BP_OP_LAYER_NORM);
}

} // namespace

Waves::Waves(const std::vector<plugin::Phase> &phases) {
    for (const plugin::Phase &phase : phases) {
        if (!joined.empty() && can_join(joined.back(), phase)) {
            std::ranges::copy(phase.reads, std::back_inserter(joined.back().reads));
            std::ranges::copy(phase.writes, std::back_inserter(joined.back().writes));
        } else {
            joined.push_back(phase);
        }
        of_phase.push_back(joined.size() - 1);
    }
}

Plan::Plan(const bp_graph &graph, Path path)
    : updated(graph, takes_reduction),
      phases(updated.fuse(graph, {.experts = true, .clamps = true, .norm_tails = true})),
      waves(phases), handovers(graph, phases, path) {
    plugin::ScratchLayout layout =
        plugin::lay_out_scratch(graph, waves.joined, [&](uint32_t value) {
            const std::optional<Handover> &handover = handovers.of_value(value);
            return plugin::float_bytes(graph, value) + (handover ? handover->bytes : 0);
        });
    offsets = std::move(layout.offsets);
    for (uint32_t i = 0; i < graph.values.count; ++i) {
        shapes.push_back(*bp_graph_value(&graph, i));
    }

    size_t operand_elements = 0;
    size_t block_words = 0;
    size_t product_floats = 0;
    size_t other_floats = 0;
    for (uint32_t i = 0; i < graph.nodes.count; ++i) {
        const bp_node &node = *bp_graph_node(&graph, i);
        const size_t rows = bp_max_row_count(&shapes[node.output], &graph);
        if (node.op == BP_OP_MATMUL || node.op == BP_OP_HEAD_MATMUL || plugin::uses_experts(node)) {
            const bp_weight_info &matrix = *bp_graph_weight(&graph, node.weights[0]);
            const Experts experts(graph, node);
            const size_t runs =
                rows * (experts.are_summed || experts.are_heads ? experts.chosen : 1);
            const size_t padded_runs = round_up<size_t>(runs, kMostNarrowTokens);
            operand_elements = std::max(
                operand_elements, padded_runs * round_up(matrix.columns, strips::kGroupColumns));
            block_words =
                std::max(block_words, Blocks::most_words(static_cast<uint32_t>(rows), experts));
            const size_t split_floats = path == Path::kMatrix && rows > kMostNarrowTokens
                                            ? size_t{kMostSplitTiles} * kTileSide * kTileSide
                                            : 0;
            product_floats =
                std::max(product_floats, experts.are_summed ? runs * matrix.rows : split_floats);
        } else if (node.op == BP_OP_ATTENTION || node.op == BP_OP_LATENT_ATTENTION ||
                   node.op == BP_OP_ENCODER_ATTENTION) {
            other_floats = std::max(
                other_floats, AttentionShape(graph, node).workspace_bytes(graph) / sizeof(float));
        } else if (node.op == BP_OP_CHOOSE_BLOCKS) {
            other_floats = std::max(other_floats, most_block_scores(graph, node));
        } else if (node.op == BP_OP_TOP_K) {
            other_floats =
                std::max(other_floats, rows * kMostTopKSlices * shapes[node.output].width);
        } else if (node.op == BP_OP_SAMPLE) {
            const size_t row_bytes = Sampler::row_work_bytes(shapes[node.inputs[0]].width);
            other_floats = std::max(other_floats, rows * row_bytes / sizeof(float));
        }
    }

    const size_t reduced_floats =
        size_t{std::max(graph.max_tokens, graph.max_selected)} * updated.largest_rank();
    reduced_offset = layout.bytes;
    step_offset = reduced_offset + round_up<size_t>(sizeof(float) * reduced_floats,
                                                    plugin::ScratchLayout::kAlignment);
    workspace_offset = step_offset + round_up<size_t>(StepData::most_bytes(graph),
                                                      plugin::ScratchLayout::kAlignment);
    second_operand_offset = workspace_offset + sizeof(float) * operand_elements;
    products_offset = second_operand_offset + operand_elements * 3 / 2;
    blocks_offset = products_offset + sizeof(float) * product_floats;
    scratch_bytes = std::max(blocks_offset + sizeof(uint32_t) * block_words,
                             workspace_offset + sizeof(float) * other_floats);
}

} // namespace backplane::vulkan
