// For plugins written in C++: the tables of the optional extensions, and all that a profile needs
// but the clock. No part of the ABI.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "backplane/adapter.hpp"
#include "backplane/fusion.hpp"
#include "backplane/memory.h"
#include "backplane/names.h"
#include "backplane/profile.h"
#include "backplane/streaming.h"

namespace backplane::plugin {

// Names a phase, and counts its bytes and operations in a step.
class PhaseMeter {
public:
    PhaseMeter(const bp_graph &graph, const Phase &phase)
        : shape_(*bp_graph_value(&graph, phase.writes.front())) {
        for (const auto *values : {&phase.reads, &phase.writes}) {
            for (const uint32_t value : *values) {
                row_bytes_ += sizeof(float) * bp_graph_value(&graph, value)->width;
            }
        }
        std::visit([&](const auto &work) { describe(graph, work); }, phase.work);
        if (phase.tail.residual != BP_NONE) {
            name_ += " + add";
        }
        if (chosen_bytes_ == 0) {
            chosen_bytes_ = weight_bytes_;
        }
    }

    // Returns the span of a step, without its times.
    bp_span span(const bp_step &step) const {
        const uint64_t rows = bp_row_count(&shape_, &step);
        bp_span span{.name = name_.c_str(),
                     .kind = BP_SPAN_COMPUTE,
                     .bytes = rows * row_bytes_ + std::min(weight_bytes_, rows * chosen_bytes_),
                     .operations = rows * row_operations_};
        if (sees_both_ways_) {
            add_encoder_attention(step, span);
        } else if (position_operations_ > 0) {
            add_attention(step, span);
        }
        return span;
    }

private:
    void describe(const bp_graph &graph, const FusedLinear &fused) {
        const Projection &first = fused.projections.front();
        const uint64_t columns = bp_graph_weight(&graph, first.matmul.weights[0])->columns;
        uint64_t rows = 0;
        const auto add_matmul = [&](const bp_node &matmul) {
            add_weights(graph, matmul);
            rows += bp_graph_weight(&graph, matmul.weights[0])->rows;
        };
        for (const Projection &projection : fused.projections) {
            add_matmul(projection.matmul);
            if (projection.gate) {
                add_matmul(*projection.gate);
            }
        }
        if (fused.norm) {
            add_weights(graph, *fused.norm);
        }
        row_operations_ = 2 * rows * columns;
        if (uses_experts(first.matmul)) {
            keep_chosen(graph, first.matmul);
        }

        // The shape tells a layer's matmuls apart.
        name_ = std::string(fused.norm ? "norm + " : "") + (first.gate ? "gated " : "") +
                bp_operation_name(first.matmul.op) + " " + std::to_string(rows) + "x" +
                std::to_string(columns) + (first.residual != BP_NONE ? " + add" : "");
    }

    void describe(const bp_graph &graph, const FusedAttention &fused) {
        const bp_cache_info *cache = bp_graph_cache(&graph, fused.attention.cache);
        name_ = fused.query_rope ? "rope + attention" : "attention";
        position_bytes_ =
            bp_row_bytes(cache->type, uint64_t{2} * cache->head_size * cache->head_count);
        position_operations_ = uint64_t{4} * shape_.width;
        const auto &parameters = fused.attention.parameters.attention;
        window_ =
            fused.attention.flags & BP_ATTENTION_BY_BLOCKS
                ? parameters.block_size * bp_graph_value(&graph, fused.attention.inputs[3])->width
                : parameters.window;
    }

    void describe(const bp_graph &graph, const bp_node &node) {
        name_ = bp_operation_name(node.op);
        if (node.op == BP_OP_EMBED) {
            const bp_weight_info *table = bp_graph_weight(&graph, node.weights[0]);
            row_bytes_ += bp_row_bytes(table->type, table->columns);
        } else if (uses_experts(node)) {
            const bp_weight_info *experts = bp_graph_weight(&graph, node.weights[0]);
            add_weights(graph, node);
            row_operations_ = uint64_t{2} * experts->rows * experts->columns;
            keep_chosen(graph, node);
        } else {
            add_weights(graph, node);
            row_operations_ = bp_graph_value(&graph, node.inputs[0])->width;
            describe_costly(graph, node);
        }
    }

    // Counts the nodes that do more than an operation for each element.
    void describe_costly(const bp_graph &graph, const bp_node &node) {
        const auto width = [&](int slot) -> uint64_t {
            return bp_graph_value(&graph, node.inputs[slot])->width;
        };
        switch (node.op) {
        case BP_OP_HEAD_MATMUL:
            row_operations_ = 2 * width(0) * bp_graph_weight(&graph, node.weights[0])->rows;
            break;
        case BP_OP_SELECTIVE_SCAN:
            row_operations_ = uint64_t{4} * shape_.width * node.parameters.scan.state_size;
            break;
        case BP_OP_ENCODER_ATTENTION:
            position_operations_ = 4 * width(0);
            window_ = node.parameters.encoder.window;
            sees_both_ways_ = true;
            break;
        case BP_OP_LATENT_ATTENTION:
            position_bytes_ = sizeof(bp_f16) * (width(1) + width(3));
            position_operations_ = 4 * width(0) + 2 * width(2);
            break;
        case BP_OP_CHOOSE_BLOCKS:
            position_bytes_ = sizeof(bp_f16) * width(1) / node.parameters.blocks.size;
            position_operations_ = 2 * width(0) / node.parameters.blocks.size;
            break;
        default:
            break;
        }
    }

    // Turns the bytes of all experts, and the operations of one, into those of a row's choices.
    void keep_chosen(const bp_graph &graph, const bp_node &matmul) {
        const uint64_t chosen = bp_graph_value(&graph, matmul.inputs[1])->width / 2;
        chosen_bytes_ = weight_bytes_ / bp_graph_weight(&graph, matmul.weights[0])->depth * chosen;
        row_operations_ *= chosen;
    }

    void add_weights(const bp_graph &graph, const bp_node &node) {
        for (const uint32_t weight : node.weights) {
            weight_bytes_ +=
                weight == BP_NONE ? 0 : bp_weight_bytes(bp_graph_weight(&graph, weight));
        }
    }

    // A sequence's cache is read once for all its tokens. Each token multiplies by all that it
    // sees, once for the keys and once for the values.
    void add_attention(const bp_step &step, bp_span &span) const {
        for (uint32_t token = 0; token < step.token_count; ++token) {
            const uint64_t length = step.positions[token] + 1;
            const uint64_t seen = window_ == 0 ? length : std::min(length, window_);
            const bool is_first = token == 0 || step.sequences[token] != step.sequences[token - 1];
            span.bytes += (is_first ? seen : 1) * position_bytes_;
            span.operations += seen * position_operations_;
        }
    }

    void add_encoder_attention(const bp_step &step, bp_span &span) const {
        const uint32_t *const end = step.sequences + step.token_count;
        for (const uint32_t *first = step.sequences; first != end;) {
            const uint64_t length = std::upper_bound(first, end, *first) - first;
            const uint64_t seen = window_ == 0 ? length : std::min(length, 2 * window_ - 1);
            span.operations += length * seen * position_operations_;
            first += length;
        }
    }

    std::string name_;
    bp_value shape_; // of what it writes first
    uint64_t weight_bytes_ = 0;
    uint64_t chosen_bytes_ = 0; // the part of the weights that one row needs
    uint64_t row_bytes_ = 0;
    uint64_t row_operations_ = 0;
    uint64_t position_bytes_ = 0;      // of an attention's cache
    uint64_t position_operations_ = 0; // for each position that a token sees
    uint64_t window_ = 0;
    bool sees_both_ways_ = false;
};

// A phase that became the entries from `begin` to `end` of a plugin's list of kernels.
struct MeteredPhase {
    PhaseMeter meter;
    size_t begin;
    size_t end;
};

// The spans of the two steps that can be in flight.
class SpanLog {
public:
    // Call one in each submit and one in each wait. They return that step's list.
    std::vector<bp_span> &submit() {
        std::vector<bp_span> &spans = steps_[submitted_++ % 2];
        spans.clear();
        return spans;
    }
    std::vector<bp_span> &wait() { return steps_[waited_++ % 2]; }

    bp_array last_waited() const {
        const std::vector<bp_span> &spans = steps_[(waited_ + 1) % 2];
        return {spans.data(), static_cast<uint32_t>(spans.size()), sizeof(bp_span)};
    }

private:
    std::array<std::vector<bp_span>, 2> steps_;
    uint64_t submitted_ = 0;
    uint64_t waited_ = 0;
};

// A bp_plugin.extension for Adapter's Program, which needs start_profile() and spans().
template <class Program>
const void *find_profile_extension(const char *name) {
    static constexpr bp_profiling kExtension = {
        .struct_size = sizeof(bp_profiling),
        .start =
            [](bp_program *program, bp_error *error) {
                return guarded(error,
                               [&] { reinterpret_cast<Program *>(program)->start_profile(); });
            },
        .spans =
            [](const bp_program *program) {
                return reinterpret_cast<const Program *>(program)->spans();
            }};
    return name == std::string_view(BP_EXTENSION_PROFILE) ? &kExtension : nullptr;
}

// Fills in the status of a device's memory, or throws.
using MemoryQuery = void(const bp_device &device, bp_memory_status &status);

// A bp_plugin.extension for a plugin that has profiles and can tell its free memory.
template <class Program, MemoryQuery *query>
const void *find_profile_or_memory_extension(const char *name) {
    static constexpr bp_memory_query kMemory{
        sizeof(bp_memory_query),
        [](const bp_device *device, bp_memory_status *status, bp_error *error) {
            return guarded(error, [&] { query(*device, *status); });
        }};
    return name == std::string_view(BP_EXTENSION_MEMORY) ? &kMemory
                                                         : find_profile_extension<Program>(name);
}

// The same for a plugin whose devices can also stream weights.
template <class Program, MemoryQuery *query>
const void *find_gpu_extension(const char *name) {
    static constexpr bp_streaming kStreaming{sizeof(bp_streaming),
                                             [](const bp_device *) { return true; }};
    return name == std::string_view(BP_EXTENSION_STREAMING)
               ? &kStreaming
               : find_profile_or_memory_extension<Program, query>(name);
}

} // namespace backplane::plugin
