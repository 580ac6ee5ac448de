// The operations that keep a state for each sequence.
#include "launches.hpp"

namespace backplane::cuda {

Launch convolution(Assembly &assembly, const bp_node &node) {
    const Cache &cache = *assembly.caches[node.cache];
    const bool is_dilated = (node.flags & BP_CONVOLUTION_DILATED) != 0;
    const uint32_t dilation = is_dilated ? node.parameters.convolution.dilation : 1;
    const ConvolutionArguments fixed{.states = cache.states(node),
                                     .taps = assembly.vector(node.weights[0]),
                                     .biases = assembly.vector(node.weights[1]),
                                     .tap_count = cache.info().head_count / dilation + 1,
                                     .dilation = dilation,
                                     .activation = node.parameters.activation.function};
    return [=,
            kernel = assembly.kernel("convolution", is_dilated ? "convolve_dilated" : "convolve")](
               const Frame &frame) {
        ConvolutionArguments arguments = fixed;
        arguments.step = frame.step;
        arguments.in = frame.floats(node.inputs[0]);
        arguments.out = frame.value(node.output);
        frame.session.launch(
            kernel,
            {{divide_up(arguments.out.width, kRowThreads),
              divide_up(frame.longest_sequence, is_dilated ? kDilatedSlideTokens : kSlideTokens),
              frame.step.sequence_count},
             kRowThreads},
            arguments);
    };
}

Launch delta_rule(Assembly &assembly, const bp_node &node) {
    const Cache &cache = *assembly.caches[node.cache];
    const auto &delta = node.parameters.delta;
    const DeltaRuleArguments fixed{.states = cache.states(node),
                                   .decay_rates = assembly.vector(node.weights[0]),
                                   .step_biases = assembly.vector(node.weights[1]),
                                   .head_count = cache.info().head_count,
                                   .key_heads = delta.key_heads,
                                   .key_size = delta.key_size,
                                   .value_size = cache.info().head_size / delta.key_size,
                                   .order = delta.order,
                                   .epsilon = delta.epsilon};
    return [=, step = assembly.kernel("delta_rule", "delta_step"),
            wide_step = assembly.kernel("delta_rule", "delta_step_wide"),
            prepare = assembly.kernel("delta_rule", "prepare_chunks"),
            scan = assembly.kernel("delta_rule", "scan_chunks")](const Frame &frame) {
        DeltaRuleArguments arguments = fixed;
        arguments.step = frame.step;
        arguments.in = frame.floats(node.inputs[0]);
        arguments.steps = frame.floats(node.inputs[1]);
        arguments.strengths = frame.floats(node.inputs[2]);
        arguments.chunks = frame.workspace<DeltaChunk>();
        arguments.out = frame.value(node.output);

        const auto launch = [&](const Kernel &kernel, uint32_t blocks, uint32_t warps = 1) {
            frame.session.launch(
                kernel, {{blocks, fixed.head_count, frame.step.sequence_count}, warps * kWarpSize},
                arguments);
        };
        const bool has_chunks = frame.longest_sequence > kMaxSteppedTokens;
        if (!has_chunks || frame.step.sequence_count > 1) {
            const uint32_t blocks = divide_up(fixed.value_size, kStepValues);
            const bool is_wide = blocks * fixed.head_count * frame.step.sequence_count >
                                 kWideSteps * frame.session.card().multiprocessors();
            launch(is_wide ? wide_step : step, is_wide ? divide_up(blocks, kWideSteps) : blocks,
                   kStepValues * kStepLanes / kWarpSize);
        }
        if (has_chunks) {
            launch(prepare, divide_up(frame.longest_sequence, kChunkTokens));
            launch(scan, divide_up(fixed.value_size, kTileRows));
        }
    };
}

Launch selective_scan(Assembly &assembly, const bp_node &node) {
    const Cache &cache = *assembly.caches[node.cache];
    const auto &scan = node.parameters.scan;
    const ScanArguments fixed{.states = cache.states(node),
                              .decay_rates = assembly.vector(node.weights[0]),
                              .step_biases = assembly.vector(node.weights[1]),
                              .skips = assembly.vector(node.weights[2]),
                              .head_rows = cache.info().head_size / scan.state_size,
                              .groups = scan.groups,
                              .state_size = scan.state_size,
                              .least_step = scan.least_step};
    const char *name = scan.state_size <= 128 ? "selective_scan_128" : "selective_scan_256";
    return [=, kernel = assembly.kernel("selective_scan", name),
            heads = cache.info().head_count](const Frame &frame) {
        ScanArguments arguments = fixed;
        arguments.step = frame.step;
        arguments.in = frame.floats(node.inputs[0]);
        arguments.steps = frame.floats(node.inputs[1]);
        arguments.out = frame.value(node.output).floats;
        frame.session.launch(
            kernel,
            {{divide_up(fixed.head_rows, kScanRows), heads, frame.step.sequence_count},
             8 * kScanRows},
            arguments);
    };
}

} // namespace backplane::cuda
