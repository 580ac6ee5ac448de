// The operations that keep a state for each sequence. Each is one dispatch.
#include "dispatches.hpp"

namespace backplane::vulkan {
namespace {

// Returns the most tokens of a sequence that can ask for the history of its state.
uint32_t longest_history(const Frame &frame, const bp_node &node) {
    return node.flags & BP_STATE_HISTORY ? std::min(BP_MAX_HISTORY + 1U, frame.step.page_stride)
                                         : 0;
}

} // namespace

Recorder make_convolution(const Assembly &assembly, const bp_node &node) {
    const uint32_t dilation =
        node.flags & BP_CONVOLUTION_DILATED ? node.parameters.convolution.dilation : 1;
    return [=, state = assembly.caches[node.cache], taps = assembly.vector(node.weights[0]),
            biases = assembly.vector(node.weights[1])](const Frame &frame) {
        const uint32_t channels = frame.width(node.output);
        frame.flight.dispatch(
            {"convolve", {state->info().head_count / dilation + 1, dilation}},
            {divide_up(channels, kRowThreads),
             divide_up(frame.data.longest_sequence, kSlideTokens * dilation) * dilation,
             frame.step.sequence_count},
            ConvolutionArguments{.sequences = frame.step_array(frame.data.sequences),
                                 .page_table = frame.page_table(*state),
                                 .values = frame.value(node.inputs[0]),
                                 .taps = taps,
                                 .biases = biases,
                                 .states = state->address(),
                                 .results = frame.value(node.output),
                                 .channels = channels,
                                 .activation = node.parameters.activation.function,
                                 .longest_history = longest_history(frame, node)});
    };
}

Recorder make_delta_rule(const Assembly &assembly, const bp_node &node) {
    return [=, state = assembly.caches[node.cache], decay_rates = assembly.vector(node.weights[0]),
            step_biases = assembly.vector(node.weights[1])](const Frame &frame) {
        const auto &delta = node.parameters.delta;
        const bp_cache_info &info = state->info();
        const uint32_t value_size = info.head_size / delta.key_size;
        frame.flight.dispatch(
            {"delta_rule", {delta.key_size}},
            {divide_up(value_size, kDeltaColumns), info.head_count, frame.step.sequence_count},
            DeltaRuleArguments{.sequences = frame.step_array(frame.data.sequences),
                               .page_table = frame.page_table(*state),
                               .inputs = frame.value(node.inputs[0]),
                               .steps = frame.value(node.inputs[1]),
                               .strengths = frame.value(node.inputs[2]),
                               .decay_rates = decay_rates,
                               .step_biases = step_biases,
                               .states = state->address(),
                               .results = frame.value(node.output),
                               .key_heads = delta.key_heads,
                               .value_size = value_size,
                               .order = delta.order,
                               .epsilon = delta.epsilon,
                               .longest_history = longest_history(frame, node)});
        frame.flight.count_work(uint64_t{4} * frame.step.token_count * info.head_count *
                                info.head_size);
    };
}

Recorder make_scan(const Assembly &assembly, const bp_node &node) {
    return [=, state = assembly.caches[node.cache], decay_rates = assembly.vector(node.weights[0]),
            step_biases = assembly.vector(node.weights[1]),
            skips = assembly.vector(node.weights[2])](const Frame &frame) {
        const auto &scan = node.parameters.scan;
        const bp_cache_info &info = state->info();
        const uint32_t head_size = info.head_size / scan.state_size;
        frame.flight.dispatch(
            {"scan", {scan.state_size}},
            {divide_up(head_size, kScanRows), info.head_count, frame.step.sequence_count},
            ScanArguments{.sequences = frame.step_array(frame.data.sequences),
                          .page_table = frame.page_table(*state),
                          .inputs = frame.value(node.inputs[0]),
                          .steps = frame.value(node.inputs[1]),
                          .decay_rates = decay_rates,
                          .step_biases = step_biases,
                          .skips = skips,
                          .states = state->address(),
                          .results = frame.value(node.output),
                          .groups = scan.groups,
                          .head_size = head_size,
                          .least_step = scan.least_step,
                          .longest_history = longest_history(frame, node)});
        frame.flight.count_work(uint64_t{3} * frame.step.token_count * info.head_count *
                                info.head_size);
    };
}

} // namespace backplane::vulkan
