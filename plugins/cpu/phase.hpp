// A phase is a fused group of nodes, which all workers run together.
#pragma once

#include <array>
#include <map>
#include <memory>

#include "backplane/fusion.hpp"
#include "cache.hpp"
#include "weight.hpp"

namespace backplane::cpu {

struct Matrix {
    float *data = nullptr;
    uint32_t rows = 0;
    uint32_t width = 0;

    float *row(size_t index) const { return data + index * width; }
};

// One step, as the phases see it.
struct Frame {
    const bp_step &step;
    const std::vector<int32_t> &tokens; // with previous choices filled in
    const std::vector<Matrix> &values;
};

struct TokenRange {
    uint32_t first;
    uint32_t count;
};

// The tokens of each sequence of a step.
inline std::vector<TokenRange> token_ranges(const bp_step &step) {
    std::vector<TokenRange> ranges(step.sequence_count);
    for (uint32_t token = step.token_count; token-- > 0;) {
        TokenRange &range = ranges[step.sequences[token]];
        range = {token, range.count + 1};
    }
    return ranges;
}

class Phase {
public:
    virtual ~Phase() = default;

    // Adds the weights that this worker's own share of a short step reads.
    virtual void plan_reads(uint32_t /*worker*/, ReadAhead & /*reads*/) const {}

    // Before the workers start: whatever allocates or can fail.
    virtual void prepare(const Frame & /*frame*/) {}

    virtual void run(const Frame &frame, Worker &worker) = 0;
};

class AnglePhase;

// What phases are made from. Making one appends it, after any other that it needs.
struct Assembly {
    Session &session;
    const bp_graph &graph;
    const std::vector<Weight *> &weights;
    const std::vector<Cache *> &caches;

    std::vector<std::unique_ptr<Phase>> phases;
    std::map<std::array<uint32_t, 3>, const AnglePhase *>
        angles; // by frequencies, axes, coordinates

    uint32_t width(uint32_t value) const { return bp_graph_value(&graph, value)->width; }

    // Null for an optional weight that is absent.
    const float *vector(uint32_t weight) const {
        return weight == BP_NONE ? nullptr : weights[weight]->vector();
    }

    Norm norm(const bp_node &node) const {
        return {.gain = vector(node.weights[0]),
                .bias = vector(node.weights[1]),
                .epsilon = node.parameters.norm.epsilon,
                .centred = node.op == BP_OP_LAYER_NORM,
                .size = plugin::norm_size(graph, node)};
    }
};

// Applies rotary position embedding. A step's sines and cosines are computed once, for all layers.
class Rope {
public:
    Rope(Assembly &assembly, const bp_node &node);

    // Rotates one head of a token, and then multiplies it by `factor`.
    void apply(uint32_t token, float factor, const float *in, float *out) const;

private:
    const Kernels &kernels_;
    const AnglePhase *angles_;
    bp_parameters parameters_;
};

void add_phase(Assembly &assembly, const plugin::FusedLinear &fused);
void add_phase(Assembly &assembly, const plugin::FusedAttention &fused);
void add_phase(Assembly &assembly, const bp_node &node);

std::unique_ptr<Phase> make_encoder_phase(Assembly &assembly, const bp_node &node);
std::unique_ptr<Phase> make_expert_phase(Assembly &assembly, const bp_node &node);
std::unique_ptr<Phase> make_head_matmul_phase(Assembly &assembly, const bp_node &node);
std::unique_ptr<Phase> make_latent_phase(Assembly &assembly, const bp_node &node);
std::unique_ptr<Phase> make_recurrent_phase(Assembly &assembly, const bp_node &node);
std::unique_ptr<Phase> make_routing_phase(Assembly &assembly, const bp_node &node);
std::unique_ptr<Phase> make_top_k_phase(Assembly &assembly, const bp_node &node);

} // namespace backplane::cpu
