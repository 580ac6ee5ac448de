// Each phase becomes a function that records its dispatches for a step.
#pragma once

#include "cache.hpp"
#include "plan.hpp"
#include "step_data.hpp"
#include "weight.hpp"

namespace backplane::vulkan {

// One step, as the phases see it.
struct Frame {
    Flight &flight;
    const Plan &plan;
    const bp_step &step;
    const StepData &data;
    Address scratch;
    Address choices;

    uint32_t rows(uint32_t value) const { return bp_row_count(&plan.shapes[value], &step); }
    uint32_t width(uint32_t value) const { return plan.shapes[value].width; }

    // 0 for an optional value that is absent.
    Address value(uint32_t index) const {
        return index == BP_NONE ? 0 : scratch + plan.offsets[index];
    }

    Address step_array(size_t offset) const { return scratch + plan.step_offset + offset; }
    Address workspace() const { return scratch + plan.workspace_offset; }
    Address reduced() const { return scratch + plan.reduced_offset; }

    // 0 where there is no handover, or this step is too large for it.
    Address operand(const std::optional<Handover> &handover) const {
        return handover && rows(handover->value) <= handover->most_tokens
                   ? value(handover->value) + handover->offset
                   : 0;
    }

    Address page_table(const Cache &cache) const {
        const size_t table_bytes = sizeof(uint32_t) * step.sequence_count * step.page_stride;
        return step_array(data.page_tables + cache.info().page_table * table_bytes);
    }
};

// The barrier after its last dispatch is the caller's.
using Recorder = std::function<void(const Frame &)>;

struct Rope {
    Rotation rotation;
    uint32_t frequencies = BP_NONE;

    Address angles(const Frame &frame) const {
        return frequencies == BP_NONE ? 0 : frame.step_array(frame.data.angles.at(frequencies));
    }
};

// What recorders are made from.
struct Assembly {
    const Hardware &hardware;
    const bp_graph &graph;
    const plugin::UpdatedNodes &updated;
    const std::vector<Weight *> &weights;
    const std::vector<Cache *> &caches;
    Frequencies &frequencies;

    // Of the phase that is being made.
    std::optional<Handover> received;
    std::optional<Handover> given;
    plugin::NormTail tail;

    // 0 for an optional weight that is absent.
    Address vector(uint32_t weight) const {
        return weight == BP_NONE ? 0 : weights[weight]->vector();
    }

    Address next_gain() const { return given ? vector(given->gain) : 0; }

    Rope rope(const bp_node &node) const;
};

// prepare.comp, with a norm or without.
class Preparer {
public:
    // Without a norm, each run of `run_size` columns is padded apart.
    Preparer(const Assembly &assembly, const std::optional<bp_node> &norm, uint32_t run_size = 0);

    // The operand of a product, padded to whole groups. Halves may be tiled in blocks of rows.
    void record_operand(const Frame &frame, uint32_t value, Form form, Address results,
                        uint32_t tiled_rows = 0) const;

    // A norm that is a phase of its own.
    static Recorder make_norm(const Assembly &assembly, const bp_node &node);

private:
    void record(const Frame &frame, uint32_t value, Form form, PrepareArguments arguments,
                uint32_t tiled_rows = 0) const;

    PrepareArguments fixed_;
    uint32_t threads_;
};

Recorder make_recorder(const Assembly &assembly, const plugin::FusedLinear &fused);
Recorder make_recorder(const Assembly &assembly, const plugin::FusedAttention &fused);
Recorder make_recorder(const Assembly &assembly, const bp_node &node);

// These take the nodes that have a latent cache, or none.
Recorder make_attention(const Assembly &assembly, const bp_node &node);
Recorder make_indexer(const Assembly &assembly, const bp_node &node);

Recorder make_convolution(const Assembly &assembly, const bp_node &node);
Recorder make_delta_rule(const Assembly &assembly, const bp_node &node);
Recorder make_scan(const Assembly &assembly, const bp_node &node);

} // namespace backplane::vulkan
