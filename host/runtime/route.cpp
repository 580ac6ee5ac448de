#include "route.hpp"

#include <algorithm>
#include <chrono>

#include "backplane/helpers.h"
#include "cache_forecast.hpp"
#include "expert_cache.hpp"
#include "profile.hpp"

namespace backplane {

Route::Route(const Graph &graph, std::span<const Part> parts, std::vector<Program> programs,
             ExpertCache &experts)
    : graph_(graph), parts_(parts), inputs_(graph.values_in(parts[0].subgraph, graph.inputs)),
      outputs_(graph.values_in(parts[0].subgraph, graph.outputs)), programs_(std::move(programs)),
      experts_(experts) {
    std::vector<uint32_t> reads_left(graph_.values.size());
    for (const Part &part : parts_) {
        for (const uint32_t input : part.inputs) {
            ++reads_left[input];
        }
    }

    value_buffers_.assign(reads_left.size(), BP_NONE);
    std::vector<uint32_t> unused;
    for (const Part &part : parts_) {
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
            if (--reads_left[input] == 0 && value_buffers_[input] != BP_NONE) {
                unused.push_back(value_buffers_[input]);
            }
        }
    }
}

void Route::start_profile(Profile &profile) {
    for (Program &program : programs_) {
        program.start_profile();
    }
    profile_ = &profile;
}

void Route::submit(const bp_step &step, CacheForecast *forecast) {
    if (profile_) {
        profile_->note_step(step);
    }
    experts_.turn_over();
    for (size_t index = 0; index + 1 < programs_.size(); ++index) {
        if (submit_part(index, step, forecast)) {
            wait_for_part(index);
        }

        // The model's outputs that a later part also reads went to a buffer.
        for (size_t port = 0; port < outputs_.size(); ++port) {
            const uint32_t value = outputs_[port];
            if (value_buffers_[value] != BP_NONE &&
                std::ranges::count(parts_[index].outputs, value) != 0) {
                std::copy_n(buffers_[value_buffers_[value]].data(),
                            size_t{step.output_rows[port]} * graph_.values[value].width,
                            step.outputs[port]);
            }
        }
    }
    submit_part(programs_.size() - 1, step);
}

void Route::wait() {
    wait_for_part(programs_.size() - 1);
}

void Route::wait_for_part(size_t index) {
    programs_[index].wait();
    if (profile_) {
        profile_->note_wait(parts_[index], programs_[index].spans());
    }
}

bool Route::submit_part(size_t index, const bp_step &step, CacheForecast *forecast) {
    const Part &part = parts_[index];

    std::vector<const float *> inputs;
    inputs.reserve(part.inputs.size());
    for (const uint32_t value : part.inputs) {
        const auto port = std::ranges::find(inputs_, value) - inputs_.begin();
        inputs.push_back(value_buffers_[value] == BP_NONE ? step.inputs[port]
                                                          : buffers_[value_buffers_[value]].data());
    }

    std::vector<float *> outputs;
    std::vector<uint32_t> output_rows;
    for (const uint32_t value : part.outputs) {
        if (value_buffers_[value] == BP_NONE) {
            const auto port = std::ranges::find(outputs_, value) - outputs_.begin();
            outputs.push_back(step.outputs[port]);
            output_rows.push_back(step.output_rows[port]);
        } else {
            const uint32_t rows = bp_row_count(&graph_.values[value], &step);
            std::vector<float> &buffer = buffers_[value_buffers_[value]];
            buffer.resize(std::max(buffer.size(), size_t{rows} * graph_.values[value].width));
            outputs.push_back(buffer.data());
            output_rows.push_back(rows);
        }
    }

    bp_step own = step;
    own.inputs = inputs.data();
    own.outputs = outputs.data();
    own.output_rows = output_rows.data();
    if (index + 1 < parts_.size() && experts_.run(part, own)) {
        return false;
    }
    if (profile_) {
        profile_->note_submit(part);
    }
    const auto begun = std::chrono::steady_clock::now();
    programs_[index].submit(own);
    if (forecast) { // the CPU has computed its part by now
        const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - begun;
        forecast->note_part(part, own, taken.count());
    }
    return true;
}

} // namespace backplane
