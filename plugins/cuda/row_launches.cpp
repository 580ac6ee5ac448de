// The nodes that were not fused.
#include "backplane/survey.hpp"
#include "launches.hpp"

namespace backplane::cuda {
namespace {

Launch embedding(Assembly &assembly, const bp_node &node) {
    return [=, kernel = assembly.kernel("weights", "embed"),
            table = assembly.weights[node.weights[0]]->matrix()](const Frame &frame) {
        const ValueForms out = frame.value(node.output);
        const uint32_t block_columns = kRowThreads / kWarpSize * kSlabColumns;
        frame.session.launch(kernel,
                             {{out.rows, divide_up(out.width, block_columns), 1}, kRowThreads},
                             EmbedArguments{frame.step, table, frame.floats(node.inputs[0]),
                                            (node.flags & BP_EMBED_BY_POSITION) != 0, out});
    };
}

Launch top_k(Assembly &assembly, const bp_node &node) {
    const bool is_last = node.output == assembly.last_top_k;
    const bool chooses = node.output == plugin::choice_value(assembly.graph);
    return [=, kernel = assembly.kernel("top_k", "top_k")](const Frame &frame) {
        const ValueForms in = frame.value(node.inputs[0]);
        const uint32_t slices = std::min(kMaxTopKSlices, divide_up(in.width, 8 * kRowThreads));
        frame.session.launch(kernel,
                             {{is_last ? frame.ranked_count : in.rows, slices, 1}, kRowThreads},
                             TopKArguments{.in = in.floats,
                                           .width = in.width,
                                           .count = node.parameters.top_k.count,
                                           .out = frame.value(node.output).floats,
                                           .choices = chooses ? frame.step.choices : nullptr,
                                           .slices = frame.workspace<TopKSlice>(),
                                           .arrivals = frame.counters});
    };
}

Launch elementwise(Assembly &assembly, const bp_node &node, const char *kernel) {
    const Rope rope = node.op == BP_OP_ROPE ? make_rope(assembly, node) : Rope{};
    return [=, to_floats = assembly.kernel("rows", kernel),
            to_operand = assembly.kernel("rows", node.op == BP_OP_GATED_ACTIVATION
                                                     ? "gated_operand"
                                                     : "elementwise_operand")](const Frame &frame) {
        const ValueForms out = frame.value(node.output);
        frame.session.launch(
            out.operand ? to_operand : to_floats,
            out.operand
                ? LaunchShape{{out.rows, 1, 1}, row_threads(out.width)}
                : LaunchShape{{out.rows, divide_up(out.width, kRowThreads), 1}, kRowThreads},
            RowArguments{.step = frame.step,
                         .op = node.op,
                         .parameters = node.parameters,
                         .x0 = frame.floats(node.inputs[0]),
                         .x1 = frame.floats(node.inputs[1]),
                         .x2 = frame.floats(node.inputs[2]),
                         .x0_width = frame.value(node.inputs[0]).width,
                         .rotation = rope.in(frame),
                         .out = out});
    };
}

Launch hadamard(Assembly &assembly, const bp_node &node) {
    return [=, kernel = assembly.kernel("rows", "hadamard"),
            signs = assembly.vector(node.weights[0])](const Frame &frame) {
        const ValueForms out = frame.value(node.output);
        const uint32_t size = node.parameters.hadamard.size;
        const uint32_t piece = std::max(size, 4 * kRowThreads);
        frame.session.launch(kernel, {{out.rows, divide_up(out.width, piece), 1}, piece / 4},
                             HadamardArguments{frame.floats(node.inputs[0]), signs, out.floats,
                                               out.width, size,
                                               (node.flags & BP_HADAMARD_INVERSE) != 0});
    };
}

Launch launch_of(Assembly &assembly, const bp_node &node) {
    switch (node.op) {
    case BP_OP_EMBED:
        return embedding(assembly, node);
    case BP_OP_TOP_K:
        return top_k(assembly, node);
    case BP_OP_ROUTE_EXPERTS:
        return routing(assembly, node);
    case BP_OP_CAUSAL_CONVOLUTION:
        return convolution(assembly, node);
    case BP_OP_GATED_DELTA_RULE:
        return delta_rule(assembly, node);
    case BP_OP_SELECTIVE_SCAN:
        return selective_scan(assembly, node);
    case BP_OP_ENCODER_ATTENTION:
        return encoder_attention(assembly, node);
    case BP_OP_LATENT_ATTENTION:
        return latent_attention(assembly, node);
    case BP_OP_HEAD_MATMUL:
        return head_matmul(assembly, node);
    case BP_OP_CHOOSE_BLOCKS:
        return indexer(assembly, node);
    case BP_OP_HADAMARD:
        return hadamard(assembly, node);
    case BP_OP_RMS_NORM:
    case BP_OP_LAYER_NORM:
        return [=, normalize = Normalizer(assembly, node)](const Frame &frame) {
            normalize(frame, frame.floats(node.inputs[0]), frame.value(node.output));
        };
    case BP_OP_SELECT_ROWS:
    case BP_OP_SLICE:
    case BP_OP_ADD:
    case BP_OP_MULTIPLY:
    case BP_OP_SCALE:
    case BP_OP_SOFT_CAP:
    case BP_OP_ACTIVATION:
    case BP_OP_GATED_ACTIVATION:
    case BP_OP_SCALE_ROWS:
    case BP_OP_CLAMPED_GATED_ACTIVATION:
    case BP_OP_ROPE:
    case BP_OP_CLAMP:
        return elementwise(assembly, node, "elementwise");
    case BP_OP_POOL_ROWS:
    case BP_OP_MIX_STREAMS:
    case BP_OP_SPREAD_STREAMS:
        return elementwise(assembly, node, "regroup");
    }
    plugin::refuse_operation(node);
}

} // namespace

Rope make_rope(Assembly &assembly, const bp_node &node) {
    const uint32_t weight = node.weights[0];
    const Rope rope{{.pair_count = assembly.weights[weight]->info().columns,
                     .pairing = node.parameters.rope.pairing,
                     .scale = node.parameters.rope.scale},
                    assembly.plan.angle_offsets.at(angle_key(node))};
    if (assembly.angles_launched.insert(rope.angle_offset).second) {
        const AngleArguments fixed{.frequencies = assembly.vector(weight),
                                   .axes = assembly.vector(node.weights[1]),
                                   .pair_count = rope.rotation.pair_count};
        assembly.launches.emplace_back(
            [=, kernel = assembly.kernel("rows", "angles")](const Frame &frame) {
                AngleArguments arguments = fixed;
                arguments.step = frame.step;
                arguments.angles = frame.scratch<float>(rope.angle_offset);
                if (node.flags & BP_ROPE_BY_COORDINATES) {
                    arguments.coordinates = frame.floats(node.inputs[1]);
                    arguments.coordinate_count = frame.value(node.inputs[1]).width;
                }
                frame.session.launch(kernel, {{frame.token_count, 1, 1}, 2 * kWarpSize}, arguments);
            });
    }
    return rope;
}

Normalizer::Normalizer(Assembly &assembly, const std::optional<bp_node> &norm)
    : residual_(assembly.tail.residual), general_(assembly.kernel("rows", "normalize")),
      plain_(assembly.kernel("rows", "normalize_plain")),
      of_sum_(assembly.kernel("rows", "normalize_sum")),
      to_operand_(assembly.kernel("rows", "normalize_operand")) {
    if (norm) {
        fixed_ = {.gain = assembly.vector(norm->weights[0]),
                  .bias = assembly.vector(norm->weights[1]),
                  .bias_norm = assembly.norm(norm->weights[1]),
                  .epsilon = norm->parameters.norm.epsilon,
                  .centred = norm->op == BP_OP_LAYER_NORM,
                  .size = assembly.weights[norm->weights[0]]->info().columns,
                  .factor = assembly.tail.factor};
        if (norm->flags & BP_NORM_BY_GROUPS) {
            fixed_.gain_stride = fixed_.size = norm->parameters.norm.group_size;
        }
    }
}

// With fewer rows, a block for each keeps more of the card busy.
bool Normalizer::takes_four_rows(const ValueForms &out) const {
    return out.operand && !out.floats && out.rows > 3 * kBlockTokens &&
           out.width % kSlabColumns == 0 && out.width <= kWidestOperandNorm;
}

void Normalizer::operator()(const Frame &frame, const float *in, const ValueForms &out,
                            bool is_fp8) const {
    NormArguments arguments = fixed_;
    arguments.in = in;
    arguments.residual = frame.floats(residual_);
    arguments.out = out;
    arguments.size = fixed_.gain ? fixed_.size : out.width;
    arguments.is_fp8 = is_fp8;
    if (frame.deferred) {
        arguments.terms = *std::exchange(frame.deferred, std::nullopt);
        frame.session.launch(of_sum_, {{out.rows, 1, 1}, row_threads(out.width)}, arguments);
        return;
    }
    if (takes_four_rows(out)) {
        frame.session.launch(to_operand_,
                             {{divide_up(out.rows, kOperandNormTokens), 1, 1},
                              divide_up(out.width, 2 * kSlabColumns) * kWarpSize},
                             arguments);
        return;
    }

    frame.session.launch(is_plain(arguments.size) ? plain_ : general_,
                         {{out.rows, out.width / arguments.size, 1}, row_threads(arguments.size)},
                         arguments);
}

void add_launches(Assembly &assembly, const bp_node &node) {
    Launch launch = launch_of(assembly, node);
    assembly.launches.push_back(std::move(launch));
}

} // namespace backplane::cuda
