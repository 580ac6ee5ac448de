#include "pipeline.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "backplane/helpers.h"
#include "log.hpp"

namespace backplane {
namespace {

template <class Object>
auto handles_of(const std::vector<std::optional<Object>> &objects) {
    std::vector<decltype(objects[0]->handle())> handles;
    handles.reserve(objects.size());
    for (const std::optional<Object> &object : objects) {
        handles.push_back(object ? object->handle() : nullptr);
    }
    return handles;
}

} // namespace

Pipeline::Pipeline(Placement placement, std::span<const WeightSource> sources,
                   std::span<const Device> devices, uint32_t threads)
    : placement_(std::move(placement)), residences_(devices.size()) {
    const auto cpu = static_cast<uint32_t>(devices.size() - 1);
    bool warned = false;
    for (Part &part : placement_.parts) {
        try {
            programs_.push_back(load(part, sources, devices[part.device], threads));
        } catch (const DeviceError &error) {
            if (error.status() != BP_UNSUPPORTED || part.device == cpu) {
                throw;
            }
            if (!std::exchange(warned, true)) {
                log_warning(fmt::format("{}; {} takes that part", error.what(), devices[cpu].id));
            }
            part.device = cpu;
            programs_.push_back(load(part, sources, devices[cpu], threads));
        }
    }
    assign_buffers();
}

Program Pipeline::load(const Part &part, std::span<const WeightSource> sources,
                       const Device &device, uint32_t threads) {
    const Graph &graph = placement_.graph;
    Residence &home = residences_[part.device];
    if (!home.session) {
        home.session.emplace(device, threads);
        home.weights.resize(graph.weights.size());
        home.caches.resize(graph.caches.size());
    }

    std::vector<uint32_t> new_weights;
    std::vector<uint32_t> new_caches;
    try {
        for (const bp_node &node : part.nodes) {
            for (const uint32_t weight : node.weights) {
                if (weight != BP_NONE && !home.weights[weight]) {
                    home.weights[weight].emplace(*home.session, graph.weights[weight],
                                                 sources[weight]);
                    new_weights.push_back(weight);
                }
            }
            if (node.cache != BP_NONE && !home.caches[node.cache]) {
                home.caches[node.cache].emplace(*home.session, graph.caches[node.cache]);
                new_caches.push_back(node.cache);
            }
        }
        return {*home.session, part.view(graph), handles_of(home.weights), handles_of(home.caches)};
    } catch (const DeviceError &) {
        // The CPU may take the part, and nothing should then be resident twice.
        for (const uint32_t weight : new_weights) {
            home.weights[weight].reset();
        }
        for (const uint32_t cache : new_caches) {
            home.caches[cache].reset();
        }
        throw;
    }
}

void Pipeline::assign_buffers() {
    std::vector<uint32_t> reads_left(placement_.graph.values.size());
    for (const Part &part : placement_.parts) {
        for (const uint32_t input : part.inputs) {
            ++reads_left[input];
        }
    }

    value_buffers_.assign(reads_left.size(), BP_NONE);
    std::vector<uint32_t> unused;
    for (const Part &part : placement_.parts) {
        for (const uint32_t output : part.outputs) {
            if (reads_left[output] == 0) {
                continue;
            }
            if (unused.empty()) {
                unused.push_back(static_cast<uint32_t>(buffers_.size()));
                buffers_.emplace_back();
            }
            value_buffers_[output] = unused.back();
            unused.pop_back();
        }
        for (const uint32_t input : part.inputs) {
            if (--reads_left[input] == 0) {
                unused.push_back(value_buffers_[input]);
            }
        }
    }
}

void Pipeline::submit(const bp_step &step) {
    for (size_t index = 0; index + 1 < programs_.size(); ++index) {
        submit_part(index, step);
        programs_[index].wait();

        // The model's outputs that a later part also reads went to a buffer.
        const Graph &graph = placement_.graph;
        for (size_t port = 0; port < graph.outputs.size(); ++port) {
            const uint32_t value = graph.outputs[port];
            if (value_buffers_[value] != BP_NONE &&
                std::ranges::count(placement_.parts[index].outputs, value) != 0) {
                std::copy_n(buffers_[value_buffers_[value]].data(),
                            size_t{step.output_rows[port]} * graph.values[value].width,
                            step.outputs[port]);
            }
        }
    }
    submit_part(programs_.size() - 1, step);
}

void Pipeline::wait() {
    programs_.back().wait();
}

void Pipeline::submit_part(size_t index, const bp_step &step) {
    const Part &part = placement_.parts[index];
    const Graph &graph = placement_.graph;

    std::vector<const float *> inputs;
    inputs.reserve(part.inputs.size());
    for (const uint32_t value : part.inputs) {
        inputs.push_back(buffers_[value_buffers_[value]].data());
    }

    std::vector<float *> outputs;
    std::vector<uint32_t> output_rows;
    for (const uint32_t value : part.outputs) {
        if (value_buffers_[value] == BP_NONE) {
            const auto port = std::ranges::find(graph.outputs, value) - graph.outputs.begin();
            outputs.push_back(step.outputs[port]);
            output_rows.push_back(step.output_rows[port]);
        } else {
            const uint32_t rows = bp_row_count(&graph.values[value], &step);
            std::vector<float> &buffer = buffers_[value_buffers_[value]];
            buffer.resize(std::max(buffer.size(), size_t{rows} * graph.values[value].width));
            outputs.push_back(buffer.data());
            output_rows.push_back(rows);
        }
    }

    bp_step own = step;
    own.inputs = inputs.data();
    own.outputs = outputs.data();
    own.output_rows = output_rows.data();
    programs_[index].submit(own);
}

} // namespace backplane
