#include "stream_threshold.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "backplane/helpers.h"
#include "log.hpp"
#include "node_devices.hpp"
#include "plain_step.hpp"

namespace backplane {
namespace {

// With fewer tokens the CPU is bound by reading the weights, which the bus does no faster.
constexpr uint32_t least_streamed_tokens = 32;

// The CPU is timed with about as many tokens for each matrix as it has near the threshold.
constexpr uint32_t timed_tokens = 64;
constexpr uint32_t timed_tokens_per_expert = 16;
constexpr uint32_t max_timed_routed_tokens = 512;
constexpr double seconds_for_each_timing = 0.02;

struct StreamedWork {
    const bp_node *largest = nullptr;
    double bytes = 0;
    double multiplications = 0; // for one token
};

double matrix_bytes(const Graph &graph, const bp_node &node) {
    return static_cast<double>(bp_weight_bytes(&graph.weights[node.weights[0]]));
}

double token_multiplications(const Graph &graph, const bp_node &node) {
    const bp_weight_info &matrix = graph.weights[node.weights[0]];
    return used_share(graph, node) * matrix.columns * matrix.rows * matrix.depth;
}

StreamedWork find_streamed_work(const Placement &placement) {
    const Graph &graph = placement.graph;
    StreamedWork work;
    for (const Part &part : placement.streaming_parts) {
        for (const bp_node &node : part.nodes) {
            if (part.subgraph == 0 && part.device == placement.streaming_device &&
                used_share(graph, node) > 0 &&
                (graph.weights[node.weights[0]].hints & BP_WEIGHT_STREAM)) {
                work.bytes += matrix_bytes(graph, node);
                work.multiplications += token_multiplications(graph, node);
                if (!work.largest ||
                    matrix_bytes(graph, node) > matrix_bytes(graph, *work.largest)) {
                    work.largest = &node;
                }
            }
        }
    }
    return work;
}

// One node as a part of its own, with inputs that use all experts evenly.
class TimedNode {
public:
    TimedNode(const Graph &graph, const bp_node &node)
        : part_{.nodes = {node}, .outputs = {node.output}},
          output_(graph.values[node.output].width) {
        const uint32_t experts = graph.weights[node.weights[0]].depth;
        const uint32_t chosen =
            multiplies_experts(node) ? graph.values[node.inputs[1]].width / 2 : experts;
        tokens_ = std::clamp(timed_tokens_per_expert * experts / chosen, timed_tokens,
                             max_timed_routed_tokens);
        tokens_ = std::min(tokens_, graph.limits.max_tokens);
        part_.limits = GraphLimits{.max_tokens = tokens_, .max_pages = pages_for(tokens_)};
        for (const uint32_t input : node.inputs) {
            if (input != BP_NONE) {
                part_.inputs.push_back(input);
                inputs_.emplace_back(size_t{tokens_} * graph.values[input].width, 1.0F);
            }
        }
        for (uint32_t use = 0; multiplies_experts(node) && use < tokens_ * chosen; ++use) {
            inputs_[1][use / chosen * 2 * chosen + use % chosen] =
                static_cast<float>(use % experts);
        }
    }

    uint32_t tokens() const { return tokens_; }

    const Part &on(uint32_t device) {
        part_.device = device;
        return part_;
    }

    // Only one row comes back, since the results of a streamed layer stay on the GPU.
    double seconds(Program &program, uint32_t token_count) {
        std::vector<const float *> inputs;
        inputs.reserve(inputs_.size());
        for (const std::vector<float> &input : inputs_) {
            inputs.push_back(input.data());
        }
        PlainStep steps(token_count);
        const bp_step step = steps.make(token_count, inputs, output_.data(), 1);
        step_seconds(program, step); // the first may load kernels and touch memory
        return shortest_seconds(seconds_for_each_timing,
                                [&] { return step_seconds(program, step); });
    }

private:
    Part part_;
    uint32_t tokens_ = 0;
    std::vector<std::vector<float>> inputs_;
    std::vector<float> output_;
};

} // namespace

uint32_t measure_stream_threshold(const Placement &placement, std::span<const Device> devices,
                                  const std::function<Program(const Part &)> &compile) {
    const Graph &graph = placement.graph;
    const StreamedWork work = find_streamed_work(placement);
    if (!work.largest || graph.limits.max_tokens < least_streamed_tokens) {
        return UINT32_MAX;
    }
    TimedNode node(graph, *work.largest);
    Program on_cpu = compile(node.on(static_cast<uint32_t>(devices.size() - 1)));
    Program on_gpu = compile(node.on(placement.streaming_device));
    const double upload = node.seconds(on_gpu, 1);
    const double gpu = std::max(0.0, node.seconds(on_gpu, node.tokens()) - upload);
    const double cpu = node.seconds(on_cpu, node.tokens());

    const double bytes_per_second = matrix_bytes(graph, *work.largest) / upload;
    const double multiplications = token_multiplications(graph, *work.largest) * node.tokens();
    log_verbose(fmt::format(
        "{} streams {:.0f} MiB at {:.1f} GB/s, and {} multiplies at {:.0f} "
        "Gop/s; {} tokens of {} took {:.2f} ms and {:.2f} ms",
        devices[placement.streaming_device].id, work.bytes / (1 << 20), bytes_per_second / 1e9,
        devices.back().id, 2 * multiplications / cpu / 1e9, node.tokens(),
        graph.weight_names[work.largest->weights[0]], 1000 * (upload + gpu), 1000 * cpu));
    if (cpu <= gpu) {
        return UINT32_MAX;
    }
    const double saved_by_token = (cpu - gpu) * work.multiplications / multiplications;
    const double tokens = std::ceil(work.bytes / bytes_per_second / saved_by_token);
    return tokens > graph.limits.max_tokens
               ? UINT32_MAX
               : std::max(least_streamed_tokens, static_cast<uint32_t>(tokens));
}

} // namespace backplane
