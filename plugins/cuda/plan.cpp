#include "plan.hpp"

#include "backplane/scratch.hpp"
#include "cache.hpp"
#include "expert_plan.hpp"
#include "latent_arguments.hpp"
#include "sample_arguments.hpp"

namespace backplane::cuda {
namespace {

size_t max_operand_bytes(const bp_graph &graph, const bp_value &value) {
    return operand_bytes(bp_max_row_count(&value, &graph), value.width);
}

// Only normalize fills the padding of a last slab. The other operations never know the scale of a
// whole row.
bool can_write_operand(const plugin::Phase &phase, const bp_value &value) {
    // clang-format off
    constexpr uint32_t kWriteOperands[] = {
        BP_OP_MATMUL, BP_OP_ATTENTION, BP_OP_ENCODER_ATTENTION, BP_OP_SELECT_ROWS, BP_OP_SLICE,
        BP_OP_ADD, BP_OP_MULTIPLY, BP_OP_SCALE, BP_OP_SOFT_CAP, BP_OP_ACTIVATION,
        BP_OP_GATED_ACTIVATION, BP_OP_SCALE_ROWS, BP_OP_CLAMPED_GATED_ACTIVATION, BP_OP_ROPE,
        BP_OP_CLAMP};
    // clang-format on
    return value.width % kSlabColumns == 0 &&
           std::ranges::count(kWriteOperands, operation_of(phase)) != 0;
}

// A matmul bounds its results by the norm of its input (see kernels/operand.cuh). It cannot where
// the input's own scale is only a bound, or where anything but a bias is added.
void keep_unbounded_as_floats(const plugin::FusedLinear &linear,
                              std::vector<PlannedValue> &values) {
    for (const plugin::Projection &projection : linear.projections) {
        if (values[linear.input].is_operand || projection.residual != BP_NONE || projection.clamp ||
            projection.activation == BP_ACTIVATION_SIGMOID ||
            projection.activation == BP_ACTIVATION_SIGMOID_ROOT ||
            (projection.gate && projection.activation == BP_ACTIVATION_SQUARED_RELU) ||
            scores_experts(values, projection)) {
            values[projection.output].is_operand = false;
        }
    }
}

// Null for any other phase.
const plugin::FusedLinear *with_router(const std::vector<PlannedValue> &values,
                                       const plugin::Phase &phase) {
    const auto *linear = std::get_if<plugin::FusedLinear>(&phase.work);
    const auto scores = [&](const auto &projection) { return scores_experts(values, projection); };
    return linear && std::ranges::any_of(linear->projections, scores) ? linear : nullptr;
}

void find_sums_for_norms(const std::vector<plugin::Phase> &phases,
                         std::vector<PlannedValue> &values) {
    for (size_t i = 0; i + 1 < phases.size(); ++i) {
        const auto *linear = std::get_if<plugin::FusedLinear>(&phases[i].work);
        const auto *next = std::get_if<plugin::FusedLinear>(&phases[i + 1].work);
        if (linear && is_plain_sum(*linear) && next && next->norm &&
            next->norm->op == BP_OP_RMS_NORM && next->input == phases[i].writes.front() &&
            !with_router(values, phases[i + 1])) {
            PlannedValue &sum = values[next->input];
            sum.is_summed_by_norm = fits_plain_norm(sum.shape.width);
        }
    }
}

std::vector<PlannedValue> choose_forms(const bp_graph &graph,
                                       const std::vector<plugin::Phase> &phases) {
    std::vector<PlannedValue> values(graph.values.count);
    for (uint32_t i = 0; i < graph.values.count; ++i) {
        values[i].shape = *bp_graph_value(&graph, i);
    }
    for (const plugin::Phase &phase : phases) {
        if (operation_of(phase) == BP_OP_ROUTE_EXPERTS) {
            values[phase.reads[0]].chooses_experts = true;
        }
    }
    for (const plugin::Phase &phase : phases) {
        // A linear phase's input is the first that it reads.
        const auto *linear = std::get_if<plugin::FusedLinear>(&phase.work);
        const bool reads_operand = operation_of(phase) == BP_OP_MATMUL && linear && !linear->norm &&
                                   !with_router(values, phase);
        for (size_t i = reads_operand ? 1 : 0; i < phase.reads.size(); ++i) {
            values[phase.reads[i]].is_operand = false;
        }
        for (const uint32_t value : phase.writes) {
            values[value].is_operand = can_write_operand(phase, values[value].shape) &&
                                       bp_find_port(&graph.outputs, value) == BP_NONE;
            values[value].is_stored = true;
            values[value].is_scaled = operation_of(phase) != BP_OP_ATTENTION &&
                                      operation_of(phase) != BP_OP_ENCODER_ATTENTION;
        }
    }
    for (const plugin::Phase &phase : phases) {
        if (const auto *linear = std::get_if<plugin::FusedLinear>(&phase.work)) {
            keep_unbounded_as_floats(*linear, values);
        }
    }
    find_sums_for_norms(phases, values);
    return values;
}

size_t max_normalized_bytes(const bp_graph &graph, const Plan &plan) {
    size_t most = 0;
    for (const plugin::Phase &phase : plan.phases) {
        if (const auto *linear = with_router(plan.values, phase); linear && linear->norm) {
            most = std::max(most, plugin::float_bytes(graph, linear->input));
        } else if (const auto *attention = std::get_if<plugin::FusedAttention>(&phase.work)) {
            size_t bytes = 0;
            for (const std::optional<bp_node> &norm : attention->head_norms) {
                bytes += norm ? plugin::float_bytes(graph, norm->output) : 0;
            }
            most = std::max(most, bytes);
        }
    }
    return round_up<size_t>(most, plugin::ScratchLayout::kAlignment);
}

// Of the large matmuls whose blocks are split.
size_t max_split_blocks(const bp_graph &graph, uint32_t multiprocessors) {
    for (uint32_t i = 0; i < graph.nodes.count; ++i) {
        const bp_node &node = *bp_graph_node(&graph, i);
        if (node.op == BP_OP_MATMUL) {
            const bp_value &in = *bp_graph_value(&graph, node.inputs[0]);
            if (bp_max_row_count(&in, &graph) > kMaxSmallTokens &&
                matmul_splits(1, divide_up(in.width, kSlabColumns), multiprocessors) > 1) {
                return multiprocessors;
            }
        }
    }
    return 0;
}

// Of a Partial in kernels/partials.cuh.
size_t partial_bytes(uint32_t size) {
    return sizeof(float) * (size + 2);
}

// Returns for how many blocks of split prefill attention there is room, in a context of that
// length.
uint32_t max_prefill_blocks(uint32_t pages, uint32_t multiprocessors) {
    constexpr uint32_t kLeastSplitPages = 16;
    return pages < kLeastSplitPages ? 0 : 3 * multiprocessors;
}

} // namespace

size_t operand_element_bytes(size_t rows, uint32_t width) {
    return sizeof(uint16_t) * round_up<size_t>(rows, kBlockTokens) * round_up(width, kSlabColumns);
}

size_t operand_bytes(size_t rows, uint32_t width) {
    return operand_element_bytes(rows, width) +
           sizeof(float) * round_up<size_t>(rows, kBlockTokens);
}

// Writing a split's sums and reading them again takes about as long as two slabs do.
uint32_t matmul_splits(uint32_t blocks, uint32_t slab_count, uint32_t multiprocessors) {
    return std::clamp(multiprocessors / blocks, 1U, std::max(slab_count / 2, 1U));
}

// The blocks fill the card if they can, but each part costs the matmul some time.
uint32_t reduction_parts(uint32_t blocks, uint32_t slab_count, uint32_t multiprocessors) {
    const uint32_t rounds = divide_up(slab_count, kReductionWarps);
    return divide_up(rounds, divide_up(rounds, std::max(multiprocessors / blocks, 1U)));
}

uint32_t decode_head_groups(const bp_cache_info &cache, uint32_t query_width) {
    const uint32_t group_size = query_width / cache.head_size / cache.head_count;
    return cache.head_count * divide_up(group_size, kDecodeHeads);
}

// Two blocks for each multiprocessor, but none that could never get four pages to itself.
uint32_t decode_splits(uint32_t head_groups, uint32_t max_pages, uint32_t multiprocessors) {
    return std::clamp(2 * multiprocessors / head_groups, 1U,
                      std::min(kMaxSplits, divide_up(max_pages, 4U)));
}

// Time is counted in pages. Starting a block takes a few, and so does starting the merge.
uint32_t prefill_splits(uint32_t blocks, uint32_t busy, uint32_t pages, uint32_t multiprocessors) {
    constexpr uint32_t kStart = 4;
    constexpr uint32_t kMergedBlocks = 32; // in the time of a page; writing one counts as four
    const auto time = [&](uint32_t splits) {
        return divide_up(busy * splits, multiprocessors) * (divide_up(pages, splits) + kStart) +
               (splits > 1 ? kStart + busy * (splits + 4) / kMergedBlocks : 0);
    };
    const uint32_t most = std::min(kMaxSplits, max_prefill_blocks(pages, multiprocessors) / blocks);
    uint32_t best = 1;
    for (uint32_t splits = 2; splits <= most; ++splits) {
        best = time(splits) < time(best) ? splits : best;
    }
    return best;
}

bp_cache_info encoder_cache(const bp_graph &graph, const bp_node &node) {
    const uint32_t head_size = node.parameters.encoder.head_size;
    return {.kind = BP_CACHE_ATTENTION,
            .type = BP_TYPE_F16,
            .head_count = bp_graph_value(&graph, node.inputs[1])->width / head_size,
            .head_size = head_size,
            .page_count = divide_up<uint32_t>(graph.max_tokens, BP_PAGE_TOKENS)};
}

uint32_t max_blocks(const bp_graph &graph, const bp_node &indexer) {
    return graph.max_pages * (BP_PAGE_TOKENS / indexer.parameters.blocks.size);
}

uint32_t visible_words(const bp_graph &graph) {
    return graph.max_pages * (BP_PAGE_TOKENS / 32);
}

Plan::Plan(const bp_graph &graph, uint32_t multiprocessors)
    : updated(graph), phases(make_phases(graph, updated, factor_columns)),
      values(choose_forms(graph, phases)) {
    const plugin::ScratchLayout layout =
        plugin::lay_out_scratch(graph, phases, [&](uint32_t index) {
            return values[index].is_operand ? max_operand_bytes(graph, values[index].shape)
                                            : plugin::float_bytes(graph, index);
        });
    for (size_t i = 0; i < values.size(); ++i) {
        values[i].offset = layout.offsets[i];
    }
    scratch_bytes = layout.bytes;

    const uint32_t prefill_blocks = max_prefill_blocks(graph.max_pages, multiprocessors);
    size_t partial_sums =
        max_split_blocks(graph, multiprocessors) * sizeof(float) * kLargeRows * kBlockTokens;
    size_t workspace = 0;
    size_t visible_bytes = 0;
    size_t batch_bytes = 0;
    for (uint32_t i = 0; i < graph.nodes.count; ++i) {
        const bp_node &node = *bp_graph_node(&graph, i);
        const bp_value &out = values[node.output].shape;
        if (node.op == BP_OP_MATMUL && takes_fp8(*bp_graph_weight(&graph, node.weights[0]))) {
            workspace =
                std::max(workspace, 2 * max_operand_bytes(graph, values[node.inputs[0]].shape));
        } else if (node.op == BP_OP_MATMUL && !values[node.inputs[0]].is_operand) {
            workspace = std::max(workspace, max_operand_bytes(graph, values[node.inputs[0]].shape));
        } else if (node.op == BP_OP_ATTENTION) {
            const bp_cache_info &cache = *bp_graph_cache(&graph, node.cache);
            const uint32_t size = Cache::padded_size(cache);
            workspace =
                std::max(workspace, partial_bytes(size) * kDecodeHeads * 2 * multiprocessors);
            partial_sums = std::max(partial_sums, partial_bytes(part_size(size)) * kPrefillQueries *
                                                      prefill_blocks);
            counter_count = std::max<size_t>(counter_count, multiprocessors);
            if (cache.type == BP_TYPE_Q8_0) {
                bp_cache_info widened = cache;
                widened.type = BP_TYPE_F16;
                workspace = std::max<size_t>(workspace, Cache::bytes(widened));
            }
            if (node.flags & BP_ATTENTION_AHEAD) {
                most_decoded = 1;
            } else if (node.flags & BP_ATTENTION_BY_BLOCKS) {
                visible_bytes = sizeof(uint32_t) * visible_words(graph) * graph.max_tokens;
            }
        } else if (node.op == BP_OP_ENCODER_ATTENTION) {
            workspace = std::max<size_t>(workspace, Cache::bytes(encoder_cache(graph, node)));
        } else if (node.op == BP_OP_LATENT_ATTENTION) {
            workspace = std::max(workspace, sizeof(LatentPartial) * kLatentQueries *
                                                std::max(multiprocessors, prefill_blocks));
        } else if (node.op == BP_OP_CHOOSE_BLOCKS) {
            workspace =
                std::max(workspace, sizeof(float) * std::min(graph.max_tokens, kIndexedTokens) *
                                        max_blocks(graph, node));
        } else if (plugin::uses_experts(node)) {
            const auto tokens = bp_max_row_count(&out, &graph);
            const ExpertPlan experts(ExpertShape(graph, node), tokens);
            workspace = std::max(workspace, experts.bytes);
            batch_bytes = std::max(batch_bytes, sizeof(Batch) * experts.choice_count);
        } else if (node.op == BP_OP_GATED_DELTA_RULE) {
            const size_t chunks = graph.max_tokens / kChunkTokens + graph.max_sequences;
            const uint32_t heads = bp_graph_cache(&graph, node.cache)->head_count;
            workspace = std::max(workspace, chunks * heads * sizeof(DeltaChunk));
        } else if (node.op == BP_OP_TOP_K) {
            const size_t rows = bp_max_row_count(&out, &graph);
            workspace = std::max(workspace, rows * kMaxTopKSlices * sizeof(TopKSlice));
            counter_count = std::max(counter_count, rows);
        } else if (node.op == BP_OP_SAMPLE) {
            const size_t groups = divide_up(values[node.inputs[0]].shape.width, kSampleGroup);
            workspace =
                std::max(workspace, graph.max_selected * (kMaxSampleSlices * sizeof(SampleSlice) +
                                                          groups * sizeof(uint64_t)));
            counter_count = std::max<size_t>(counter_count, graph.max_selected);
        } else if (node.op == BP_OP_ROPE &&
                   angle_offsets.emplace(angle_key(node), scratch_bytes).second) {
            const size_t pair_count = bp_graph_weight(&graph, node.weights[0])->columns;
            scratch_bytes += round_up<size_t>(2 * sizeof(float) * pair_count * graph.max_tokens,
                                              plugin::ScratchLayout::kAlignment);
        }
    }
    if (const uint32_t rank = updated.largest_rank()) {
        const size_t rows = std::max(graph.max_tokens, graph.max_selected);
        const size_t octets = divide_up<size_t>(rows, 8) * divide_up(rank, kTileRows);

        // A matmul reads the octets of a whole block of tokens, even past the last.
        const size_t room = std::max<size_t>(octets, multiprocessors) + kBlockTokens / 8;
        reduced_offset = scratch_bytes;
        scratch_bytes += round_up(sizeof(ReducedOctet) * room, plugin::ScratchLayout::kAlignment);
    }
    batches_offset = scratch_bytes;
    visible_offset =
        batches_offset + round_up<size_t>(batch_bytes, plugin::ScratchLayout::kAlignment);
    normalized_offset =
        visible_offset + round_up<size_t>(visible_bytes, plugin::ScratchLayout::kAlignment);
    partial_sums_offset = normalized_offset + max_normalized_bytes(graph, *this);
    workspace_offset =
        partial_sums_offset + round_up<size_t>(partial_sums, plugin::ScratchLayout::kAlignment);
    scratch_bytes =
        round_up<size_t>(workspace_offset + workspace, plugin::ScratchLayout::kAlignment);
}

} // namespace backplane::cuda
