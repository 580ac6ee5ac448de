// The nodes that were not fused.
#include "backplane/strips.hpp"
#include "dispatches.hpp"

namespace backplane::vulkan {
namespace {

Recorder embedding(const Assembly &assembly, const bp_node &node) {
    Weight &table = *assembly.weights[node.weights[0]];
    return [=, pieces = table.pieces(), codebooks = table.codebooks(),
            shader = ShaderVariant{"embed", {table.info().type}}](const Frame &frame) {
        const uint32_t columns = frame.width(node.output);
        const bool by_position = (node.flags & BP_EMBED_BY_POSITION) != 0;
        const bool by_input = (node.flags & BP_EMBED_BY_INPUT) != 0;
        const Address ids =
            by_input ? frame.value(node.inputs[0])
                     : frame.step_array(by_position ? frame.data.positions : frame.data.tokens);
        for (const Weight::Piece &piece : *pieces) {
            frame.flight.dispatch(
                shader, {divide_up(columns, 32 * kRowThreads), frame.rows(node.output), 1},
                EmbedArguments{.strips = piece.strips,
                               .ids = ids,
                               .choices = frame.choices,
                               .results = frame.value(node.output),
                               .codebooks = codebooks,
                               .first_row = piece.first_row,
                               .rows = piece.rows,
                               .columns = columns,
                               .has_floats = by_input});
        }
    };
}

Recorder top_k(const Assembly &assembly, const bp_node &node) {
    const bool chooses = node.output == plugin::choice_value(assembly.graph);
    return [=, needed = plugin::NeededRows(assembly.graph, node.output)](const Frame &frame) {
        const uint32_t rows = needed.in(frame.step);
        if (rows == 0) {
            return;
        }
        const uint32_t width = frame.width(node.inputs[0]);
        const TopKArguments arguments{
            .values = frame.value(node.inputs[0]),
            .lists = frame.workspace(),
            .results = frame.value(node.output),
            .choices = chooses ? frame.choices : 0,
            .width = width,
            .count = node.parameters.top_k.count,
            .slice_count = std::min(kMostTopKSlices, divide_up(width, 8 * kRowThreads))};
        frame.flight.dispatch({"top_k", {VK_FALSE}}, {arguments.slice_count, rows, 1}, arguments);
        frame.flight.barrier();
        frame.flight.dispatch({"top_k", {VK_TRUE}}, {1, rows, 1}, arguments);
    };
}

Recorder routing(const Assembly &assembly, const bp_node &node) {
    const bool by_groups = (node.flags & BP_ROUTE_BY_GROUPS) != 0;
    const ShaderVariant shader{"route",
                               {bp_graph_value(&assembly.graph, node.inputs[0])->width,
                                (node.flags & BP_ROUTE_BY_SIGMOID) != 0,
                                by_groups ? node.parameters.routing.group_count : 1,
                                by_groups ? node.parameters.routing.chosen_groups : 1}};
    return [=, factors = assembly.vector(node.weights[0]),
            biases = assembly.vector(node.weights[1])](const Frame &frame) {
        frame.flight.dispatch(shader, {frame.rows(node.output), 1, 1},
                              RouteArguments{.scores = frame.value(node.inputs[0]),
                                             .factors = factors,
                                             .biases = biases,
                                             .results = frame.value(node.output),
                                             .count = node.parameters.top_k.count,
                                             .shares_among_all = node.flags & BP_SHARES_AMONG_ALL});
    };
}

Recorder hadamard(const Assembly &assembly, const bp_node &node) {
    const uint32_t threads = assembly.hardware.wide_workgroup();
    const uint32_t size = node.parameters.hadamard.size;
    const uint32_t span = std::max(size, 2 * threads);
    const bool is_inverse = (node.flags & BP_HADAMARD_INVERSE) != 0;
    return [=, signs = assembly.vector(node.weights[0])](const Frame &frame) {
        const uint32_t width = frame.width(node.output);
        frame.flight.dispatch({"hadamard", {size, span, threads}},
                              {divide_up(width, span), frame.rows(node.output), 1},
                              HadamardArguments{.values = frame.value(node.inputs[0]),
                                                .signs_before = is_inverse ? 0 : signs,
                                                .signs_after = is_inverse ? signs : 0,
                                                .results = frame.value(node.output),
                                                .width = width});
    };
}

// Coordinates are a value on the device, so the shader finds their angles itself.
Recorder elementwise(const Assembly &assembly, const bp_node &node) {
    const bool by_coordinates = (node.flags & BP_ROPE_BY_COORDINATES) != 0;
    const Address frequencies = by_coordinates ? assembly.vector(node.weights[0]) : 0;
    const Address axes = by_coordinates ? assembly.vector(node.weights[1]) : 0;
    return [=, rope = node.op == BP_OP_ROPE ? assembly.rope(node) : Rope{}, given = assembly.given,
            next_gain = assembly.next_gain()](const Frame &frame) {
        const uint32_t width = frame.width(node.output);
        frame.flight.dispatch(
            {"elementwise"}, {divide_up(width, kRowThreads), frame.rows(node.output), 1},
            ElementwiseArguments{.x0 = frame.value(node.inputs[0]),
                                 .x1 = frame.value(node.inputs[1]),
                                 .x2 = by_coordinates ? axes : frame.value(node.inputs[2]),
                                 .results = frame.value(node.output),
                                 .selected = frame.step_array(frame.data.selected),
                                 .angles = by_coordinates ? frequencies : rope.angles(frame),
                                 .next_operand = frame.operand(given),
                                 .next_gain = next_gain,
                                 .op = node.op,
                                 .parameter = node.parameters.words[0],
                                 .second_parameter = node.parameters.words[1],
                                 .x0_width = frame.width(node.inputs[0]),
                                 .x1_width =
                                     node.inputs[1] == BP_NONE ? 0 : frame.width(node.inputs[1]),
                                 .width = width,
                                 .rotation = rope.rotation});
    };
}

} // namespace

Rope Assembly::rope(const bp_node &node) const {
    const uint32_t weight = node.weights[0];
    const Rotation rotation{2 * weights[weight]->info().columns + node.parameters.rope.pairing,
                            node.parameters.rope.scale};
    if (node.flags & BP_ROPE_BY_COORDINATES) {
        return {rotation};
    }
    if (!frequencies.contains(weight)) {
        frequencies[weight] = weights[weight]->read_vector();
    }
    return {rotation, weight};
}

Preparer::Preparer(const Assembly &assembly, const std::optional<bp_node> &norm, uint32_t run_size)
    : fixed_{.size = run_size}, threads_(assembly.hardware.wide_workgroup()) {
    if (norm) {
        fixed_ = {.gain = assembly.vector(norm->weights[0]),
                  .bias = assembly.vector(norm->weights[1]),
                  .size = plugin::norm_size(assembly.graph, *norm),
                  .epsilon = norm->parameters.norm.epsilon,
                  .centred = norm->op == BP_OP_LAYER_NORM};
        fixed_.gain_stride = norm->flags & BP_NORM_BY_GROUPS ? fixed_.size : 0;
    }
}

void Preparer::record_operand(const Frame &frame, uint32_t value, Form form, Address results,
                              uint32_t tiled_rows) const {
    PrepareArguments arguments = fixed_;
    arguments.results = results;
    arguments.scales = frame.scratch + frame.plan.second_operand_offset;
    arguments.padded_size = round_up(arguments.size, strips::kGroupColumns);
    record(frame, value, form, arguments, tiled_rows);
}

Recorder Preparer::make_norm(const Assembly &assembly, const bp_node &node) {
    return [=, preparer = Preparer(assembly, node), tail = assembly.tail, given = assembly.given,
            next_gain = assembly.next_gain()](const Frame &frame) {
        PrepareArguments arguments = preparer.fixed_;
        arguments.residual = frame.value(tail.residual);
        arguments.results = frame.value(node.output);
        arguments.next_operand = frame.operand(given);
        arguments.next_gain = next_gain;
        arguments.padded_size = arguments.size;
        arguments.factor = tail.factor;
        preparer.record(frame, node.inputs[0], Form::kFloats, arguments);
    };
}

void Preparer::record(const Frame &frame, uint32_t value, Form form, PrepareArguments arguments,
                      uint32_t tiled_rows) const {
    arguments.values = frame.value(value);
    frame.flight.dispatch(
        {"prepare", {static_cast<uint32_t>(form), threads_, tiled_rows}},
        {form == Form::kHalves ? 1 : divide_up(arguments.padded_size, 4 * threads_),
         frame.width(value) / arguments.size, frame.rows(value)},
        arguments);
}

Recorder make_recorder(const Assembly &assembly, const bp_node &node) {
    switch (node.op) {
    case BP_OP_EMBED:
        return embedding(assembly, node);
    case BP_OP_TOP_K:
        return top_k(assembly, node);
    case BP_OP_ROUTE_EXPERTS:
        return routing(assembly, node);
    case BP_OP_CAUSAL_CONVOLUTION:
        return make_convolution(assembly, node);
    case BP_OP_GATED_DELTA_RULE:
        return make_delta_rule(assembly, node);
    case BP_OP_SELECTIVE_SCAN:
        return make_scan(assembly, node);
    case BP_OP_ENCODER_ATTENTION:
    case BP_OP_LATENT_ATTENTION:
        return make_attention(assembly, node);
    case BP_OP_CHOOSE_BLOCKS:
        return make_indexer(assembly, node);
    case BP_OP_HEAD_MATMUL:
        return make_recorder(
            assembly,
            plugin::FusedLinear{.input = node.inputs[0],
                                .projections = {{.matmul = node, .output = node.output}}});
    case BP_OP_HADAMARD:
        return hadamard(assembly, node);
    case BP_OP_RMS_NORM:
    case BP_OP_LAYER_NORM:
        return Preparer::make_norm(assembly, node);
    }
    if (!is_elementwise(node)) {
        plugin::refuse_operation(node);
    }
    return elementwise(assembly, node);
}

} // namespace backplane::vulkan
