#include "plan.hpp"

#include "api.hpp"
#include "step_data.hpp"

namespace backplane::vulkan {

Plan::Plan(const bp_graph &graph) : phases(plugin::fuse(graph)) {
    plugin::ScratchLayout layout = plugin::lay_out_scratch(graph, phases);
    offsets = std::move(layout.offsets);
    for (uint32_t i = 0; i < graph.values.count; ++i) {
        shapes.push_back(*bp_graph_value(&graph, i));
    }

    size_t operand_elements = 0;
    size_t other_floats = 0;
    for (uint32_t i = 0; i < graph.nodes.count; ++i) {
        const bp_node &node = *bp_graph_node(&graph, i);
        const size_t rows = bp_max_row_count(&shapes[node.output], &graph);
        if (node.op == BP_OP_MATMUL) {
            operand_elements = std::max(
                operand_elements, rows * round_up(shapes[node.inputs[0]].width, kTileColumns));
        } else if (node.op == BP_OP_ATTENTION) {
            const size_t partial = bp_graph_cache(&graph, node.cache)->head_size + 2;
            other_floats = std::max(other_floats, partial * kMostSplitWorkgroups * kMostQueries);
        } else if (node.op == BP_OP_TOP_K) {
            other_floats =
                std::max(other_floats, rows * kMostTopKSlices * shapes[node.output].width);
        }
    }

    step_offset = layout.bytes;
    workspace_offset = step_offset + round_up<size_t>(StepData::most_bytes(graph),
                                                      plugin::ScratchLayout::kAlignment);
    second_operand_offset = workspace_offset + sizeof(float) * operand_elements;
    scratch_bytes = std::max(second_operand_offset + operand_elements * 3 / 2,
                             workspace_offset + sizeof(float) * other_floats);
}

} // namespace backplane::vulkan
