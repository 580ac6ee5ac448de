// Each phase becomes a function that launches its kernels for a step.
#pragma once

#include <set>
#include <utility>

#include "cache.hpp"
#include "plan.hpp"
#include "usual_layouts.hpp"
#include "weight.hpp"

namespace backplane::cuda {

// All that launches may depend on. Steps with equal frames can replay the same captured launches.
struct Frame {
    Session &session;
    const Plan &plan;
    StepArrays step;
    uint32_t *counters;
    const uint32_t *stamp; // see Updates
    uint64_t *stamped;
    uint32_t token_count;
    uint32_t selected_count;
    uint32_t ranked_count;     // the rows of the last top-k that are needed
    uint32_t decoded_count;    // of StepArrays::decoded_tokens
    uint32_t run_count;        // of StepArrays::query_runs
    uint32_t longest_sequence; // in tokens

    // Only a step with runs, which is never replayed, may depend on these.
    uint32_t mean_position;
    uint32_t longest_context; // of any run

    // What a phase leaves for the norm of the next; see PlannedValue::is_summed_by_norm.
    mutable std::optional<Terms> deferred;

    ValueForms value(uint32_t index) const {
        const PlannedValue &planned = plan.values[index];
        ValueForms forms{.rows =
                             planned.shape.rows == BP_ROWS_SELECTED ? selected_count : token_count,
                         .width = planned.shape.width};
        if (planned.is_operand && forms.rows > 1) { // a matmul with one token reads floats
            place_operand(forms, planned.offset, planned.is_scaled);
        } else {
            forms.floats = scratch<float>(planned.offset);
        }
        return forms;
    }

    void place_operand(ValueForms &forms, size_t offset, bool is_scaled = true) const {
        forms.operand = scratch<uint16_t>(offset);
        forms.is_small = forms.rows <= kMaxSmallTokens;
        forms.scales = is_scaled
                           ? scratch<float>(offset + operand_element_bytes(forms.rows, forms.width))
                           : nullptr;
    }

    // Null for an optional value that is absent.
    const float *floats(uint32_t index) const {
        return index == BP_NONE ? nullptr : value(index).floats;
    }

    template <class Element>
    Element *workspace(size_t offset = 0) const {
        return scratch<Element>(plan.workspace_offset + offset);
    }

    template <class Element>
    Element *scratch(size_t offset) const {
        return session.scratch().pointer<Element>(offset);
    }
};

using Launch = std::function<void(const Frame &)>;

// A RoPE node, whose angles are computed once a step for all layers.
struct Rope {
    Rotation rotation{};
    size_t angle_offset = 0;

    Rotation in(const Frame &frame) const {
        Rotation bound = rotation;
        bound.angles = frame.scratch<float>(angle_offset);
        return bound;
    }
};

// What launches are made from. Making one appends it, after any other that it needs.
struct Assembly {
    Session &session;
    const bp_graph &graph;
    const Plan &plan;
    const std::vector<Weight *> &weights;
    const std::vector<Cache *> &caches;
    uint32_t last_top_k; // a value

    plugin::NormTail tail; // of the phase that is being made
    std::vector<Launch> launches;
    std::set<size_t> angles_launched; // by their offsets

    // Null for an optional weight that is absent.
    const float *vector(uint32_t weight) const {
        return weight == BP_NONE ? nullptr : weights[weight]->vector();
    }

    float norm(uint32_t weight) const { return weight == BP_NONE ? 0 : weights[weight]->norm(); }

    Kernel kernel(const std::string &module, const std::string &name) const {
        return session.card().kernel(module, name);
    }

    // Of a kernel that comes twice, returns the form that has the layouts of these matmuls.
    Kernel kernel_for(std::span<const plugin::Projection> projections, const std::string &module,
                      const std::string &name, const std::string &usual_suffix = "") const {
        const auto has_usual = [&](const bp_node &matmul) {
            return is_usual(layout_of(weights[matmul.weights[0]]->info().type));
        };
        const bool are_usual =
            std::ranges::all_of(projections, [&](const plugin::Projection &each) {
                return has_usual(each.matmul) && (!each.gate || has_usual(*each.gate));
            });
        return kernel(module, name + (are_usual ? usual_suffix : "_any"));
    }
};

void add_launches(Assembly &assembly, const plugin::FusedLinear &fused);
void add_launches(Assembly &assembly, const plugin::FusedAttention &fused);
void add_launches(Assembly &assembly, const bp_node &node);

// Of the phases and nodes that those hand on.
Launch expert_matmuls(Assembly &assembly, const plugin::FusedLinear &fused);
Launch routing(Assembly &assembly, const bp_node &node);
Launch convolution(Assembly &assembly, const bp_node &node);
Launch delta_rule(Assembly &assembly, const bp_node &node);
Launch selective_scan(Assembly &assembly, const bp_node &node);
Launch encoder_attention(Assembly &assembly, const bp_node &node);
Launch latent_attention(Assembly &assembly, const bp_node &node);
Launch head_matmul(Assembly &assembly, const bp_node &node);
Launch indexer(Assembly &assembly, const bp_node &node);
Launch mark_blocks(Assembly &assembly, const bp_node &attention);

Rope make_rope(Assembly &assembly, const bp_node &node);

// Returns the threads of a block that has one row, with eight elements for each if it can.
inline uint32_t row_threads(uint32_t width) {
    return std::min(round_up(divide_up(width, 8U), kWarpSize), kMaxNormThreads);
}

// Normalizes by `norm` if there is one, and otherwise only changes the form.
class Normalizer {
public:
    Normalizer(Assembly &assembly, const std::optional<bp_node> &norm);

    bool can_write_fp8(const ValueForms &out) const {
        return takes_four_rows(out) || is_plain(out.width);
    }

    void operator()(const Frame &frame, const float *in, const ValueForms &out,
                    bool is_fp8 = false) const;

private:
    bool takes_four_rows(const ValueForms &out) const;
    bool is_plain(uint32_t size) const { return !fixed_.centred && fits_plain_norm(size); }

    NormArguments fixed_{.factor = 1};
    uint32_t residual_;
    Kernel general_;
    Kernel plain_;
    Kernel of_sum_;
    Kernel to_operand_;
};

inline Activation activation_of(const plugin::Projection &projection) {
    return projection.clamp ? Activation{kClamped, projection.clamp->limit, projection.clamp->slope}
                            : Activation{projection.activation.value_or(BP_NONE)};
}

// As many stages as fit and help. The portable ring always has two.
inline uint32_t stage_count(const Kernel &kernel, uint32_t stage_bytes) {
    return kernel.is_modern ? std::clamp(kernel.max_shared_bytes / stage_bytes, 2U, kMaxStages) : 2;
}

// With experts, `choices` of them are either summed or kept apart. A unit has `rows`.
LaunchShape shape_single(LinearArguments &arguments, uint32_t rows, uint32_t choices, bool sums,
                         const Card &card);

// Both give each matmul its blocks of rows. Without experts, the small matmul has one batch.
LaunchShape shape_small(LinearArguments &arguments, uint32_t rows, uint32_t batches,
                        const Card &card, const Kernel &kernel);
LaunchShape shape_large(LinearArguments &arguments, uint32_t batches, const Kernel &kernel);

} // namespace backplane::cuda
