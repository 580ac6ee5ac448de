// For plugins written in C++: places a program's values in one block of memory, where those that
// are never needed at the same time share their room. No part of the ABI.
#pragma once

#include <map>
#include <vector>

#include "backplane/fusion.hpp"
#include "backplane/survey.hpp"

namespace backplane::plugin {

// Returns the bytes of a value as f32, when it has as many rows as it can.
inline uint64_t float_bytes(const bp_graph &graph, uint32_t index) {
    const bp_value *value = bp_graph_value(&graph, index);
    return sizeof(float) * value->width * bp_max_row_count(value, &graph);
}

// Returns the most bytes that any one of these graphs takes in and gives out in a step.
inline uint64_t max_port_bytes(std::span<const bp_graph *const> graphs) {
    uint64_t largest = 0;
    for (const bp_graph *graph : graphs) {
        uint64_t bytes = 0;
        for (const bp_array &array : {graph->inputs, graph->outputs}) {
            for (const uint32_t value : ports(array)) {
                bytes += float_bytes(*graph, value);
            }
        }
        largest = std::max(largest, bytes);
    }
    return largest;
}

struct ScratchLayout {
    static constexpr uint64_t kAlignment = 256;

    std::vector<uint64_t> offsets; // in bytes, by value; 0 for values that fusion removed
    uint64_t bytes = 0;
};

// Inputs exist from the start, and outputs until the end. A phase never writes where it reads.
template <class ValueBytes>
ScratchLayout lay_out_scratch(const bp_graph &graph, const std::vector<Phase> &phases,
                              ValueBytes value_bytes) {
    ScratchLayout layout{.offsets = std::vector<uint64_t>(graph.values.count)};
    std::map<uint64_t, uint64_t> taken; // begin -> end

    const auto place = [&](uint32_t index) {
        const uint64_t size =
            (value_bytes(index) / ScratchLayout::kAlignment + 1) * ScratchLayout::kAlignment;
        uint64_t offset = 0;
        for (const auto &[begin, end] : taken) {
            if (offset + size <= begin) {
                break;
            }
            offset = end;
        }
        taken[offset] = offset + size;
        layout.offsets[index] = offset;
        layout.bytes = std::max(layout.bytes, offset + size);
    };

    std::vector<uint32_t> reads_left(graph.values.count);
    for (const Phase &phase : phases) {
        for (const uint32_t value : phase.reads) {
            ++reads_left[value];
        }
    }
    std::ranges::for_each(ports(graph.inputs), place);
    for (const Phase &phase : phases) {
        std::ranges::for_each(phase.writes, place);
        for (const uint32_t value : phase.reads) {
            if (--reads_left[value] == 0 && bp_find_port(&graph.outputs, value) == BP_NONE) {
                taken.erase(layout.offsets[value]);
            }
        }
    }
    return layout;
}

inline ScratchLayout lay_out_scratch(const bp_graph &graph, const std::vector<Phase> &phases) {
    return lay_out_scratch(graph, phases,
                           [&](uint32_t index) { return float_bytes(graph, index); });
}

} // namespace backplane::plugin
