// The nodes that were not fused. Most work a row at a time.
#include <algorithm>
#include <cmath>
#include <functional>

#include "backplane/survey.hpp"
#include "phase.hpp"

namespace backplane::cpu {
namespace {

using RowFunction = std::function<void(const Frame &frame, uint32_t row, float *out)>;

class RowPhase : public Phase {
public:
    RowPhase(uint32_t output, RowFunction function)
        : output_(output), function_(std::move(function)) {}

    void run(const Frame &frame, Worker &worker) override {
        const Matrix &out = frame.values[output_];
        worker.share(out.rows, [&](uint32_t row) { function_(frame, row, out.row(row)); });
    }

private:
    uint32_t output_;
    RowFunction function_;
};

void route(const Kernels &kernels, const bp_node &node, const Matrix &scores, uint32_t row,
           const float *factors, float *out) {
    const uint32_t count = node.parameters.top_k.count;
    float best[2 * BP_MAX_TOP_K + 1];
    kernels.top_k(scores.row(row), scores.width, count, best);
    std::copy_n(best, count, out);

    float *shares = out + count;
    float total = 0;
    for (uint32_t i = 0; i < count; ++i) {
        shares[i] = std::exp(best[count + i] - best[count]);
        total += shares[i];
    }
    if (node.flags & BP_SHARES_AMONG_ALL) {
        total = std::exp(best[2 * size_t{count}] - best[count]);
    }
    for (uint32_t i = 0; i < count; ++i) {
        shares[i] *= (factors ? factors[static_cast<uint32_t>(best[i])] : 1) / total;
    }
}

RowFunction row_function(Assembly &assembly, const bp_node &node) {
    const Kernels *kernels = &assembly.session.kernels;
    const uint32_t width = bp_graph_value(&assembly.graph, node.output)->width;
    const uint32_t x0 = node.inputs[0];
    const uint32_t x1 = node.inputs[1];

    switch (node.op) {
    case BP_OP_EMBED: {
        Weight *table = assembly.weights[node.weights[0]];
        table->load_rows();
        const bool by_position = (node.flags & BP_EMBED_BY_POSITION) != 0;
        return [=](const Frame &frame, uint32_t row, float *out) {
            table->decode_row(by_position ? frame.step.positions[row] : frame.tokens[row], out);
        };
    }
    case BP_OP_SELECT_ROWS:
        return [=](const Frame &frame, uint32_t row, float *out) {
            std::copy_n(frame.values[x0].row(frame.step.selected[row]), width, out);
        };
    case BP_OP_SLICE:
        return [=](const Frame &frame, uint32_t row, float *out) {
            std::copy_n(frame.values[x0].row(row) + node.parameters.slice.offset, width, out);
        };
    case BP_OP_RMS_NORM:
    case BP_OP_LAYER_NORM:
        return [=, norm = assembly.norm(node)](const Frame &frame, uint32_t row, float *out) {
            for (uint32_t begin = 0; begin < width; begin += norm.size) {
                kernels->normalize(norm, frame.values[x0].row(row) + begin, out + begin);
            }
        };
    case BP_OP_ROPE:
        return [=, rope = Rope(assembly, node)](const Frame &frame, uint32_t row, float *out) {
            for (uint32_t begin = 0; begin < width; begin += node.parameters.rope.head_size) {
                rope.apply(row, 1, frame.values[x0].row(row) + begin, out + begin);
            }
        };
    case BP_OP_ROUTE_EXPERTS:
        return [=, factors = assembly.vector(node.weights[0])](const Frame &frame, uint32_t row,
                                                               float *out) {
            route(*kernels, node, frame.values[x0], row, factors, out);
        };
    case BP_OP_ADD:
    case BP_OP_MULTIPLY:
    case BP_OP_SCALE:
    case BP_OP_SOFT_CAP:
    case BP_OP_ACTIVATION:
    case BP_OP_GATED_ACTIVATION:
    case BP_OP_SCALE_ROWS:
    case BP_OP_CLAMPED_GATED_ACTIVATION:
        return [=](const Frame &frame, uint32_t row, float *out) {
            kernels->elementwise(node, frame.values[x0].row(row),
                                 x1 == BP_NONE ? nullptr : frame.values[x1].row(row), out, width);
        };
    }
    plugin::refuse_operation(node);
}

std::unique_ptr<Phase> make_phase(Assembly &assembly, const bp_node &node) {
    switch (node.op) {
    case BP_OP_EXPERT_MATMUL:
    case BP_OP_EXPERT_SUM:
        return make_expert_phase(assembly, node);
    case BP_OP_CAUSAL_CONVOLUTION:
    case BP_OP_GATED_DELTA_RULE:
        return make_recurrent_phase(assembly, node);
    case BP_OP_TOP_K:
        return make_top_k_phase(assembly, node);
    }
    return std::make_unique<RowPhase>(node.output, row_function(assembly, node));
}

} // namespace

void add_phase(Assembly &assembly, const bp_node &node) {
    assembly.phases.push_back(make_phase(assembly, node));
}

} // namespace backplane::cpu
