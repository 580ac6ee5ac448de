// The nodes that were not fused. Most work a row at a time.
#include <algorithm>
#include <functional>
#include <span>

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

void pool_rows(const Kernels &kernels, const bp_node &node, const Frame &frame, uint32_t row,
               float *out) {
    const bp_step &step = frame.step;
    const Matrix &in = frame.values[node.inputs[0]];
    const uint32_t first = step.selected[row];
    uint32_t count = node.parameters.pool.count;
    if (node.parameters.pool.kind == BP_POOL_JOIN) {
        std::copy_n(in.row(first), size_t{count} * in.width, out);
        return;
    }
    if (count == 0) {
        const std::span rest(step.sequences + first, step.token_count - first);
        count = static_cast<uint32_t>(std::ranges::upper_bound(rest, rest[0]) - rest.begin());
    }
    std::fill_n(out, in.width, 0.0f);
    for (uint32_t i = 0; i < count; ++i) {
        kernels.add_scaled(in.row(first + i), 1 / static_cast<float>(count), out, in.width);
    }
}

void mix_streams(const float *streams, const float *factors, size_t count, size_t width,
                 float *out) {
    const float share = 1 / static_cast<float>(count);
    std::fill_n(out, width, 0.0f);
    for (size_t first = 0; first < count * width; first += width) {
        for (size_t i = 0; i < width; ++i) {
            out[i] += streams[first + i] * factors[first + i] * share;
        }
    }
}

void spread_streams(const Kernels &kernels, const bp_node &node, const Frame &frame, uint32_t row,
                    float *out) {
    const Matrix &in = frame.values[node.inputs[0]];
    const Matrix &factors = frame.values[node.inputs[1]];
    const size_t width = size_t{in.width} * factors.width;
    if (node.inputs[2] == BP_NONE) {
        std::fill_n(out, width, 0.0f);
    } else {
        std::copy_n(frame.values[node.inputs[2]].row(row), width, out);
    }
    for (size_t stream = 0; stream < factors.width; ++stream) {
        kernels.add_scaled(in.row(row), factors.row(row)[stream], out + stream * in.width,
                           in.width);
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
        if (node.flags & BP_EMBED_BY_INPUT) {
            return [=](const Frame &frame, uint32_t row, float *out) {
                table->decode_row(static_cast<uint32_t>(frame.values[x0].row(row)[0]), out);
            };
        }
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
            Norm run = norm;
            for (uint32_t begin = 0; begin < width; begin += norm.size) {
                kernels->normalize(run, frame.values[x0].row(row) + begin, out + begin);
                run.gain += node.flags & BP_NORM_BY_GROUPS ? norm.size : 0;
            }
        };
    case BP_OP_ROPE:
        return [=, rope = Rope(assembly, node)](const Frame &frame, uint32_t row, float *out) {
            for (uint32_t begin = 0; begin < width; begin += node.parameters.rope.head_size) {
                rope.apply(row, 1, frame.values[x0].row(row) + begin, out + begin);
            }
        };
    case BP_OP_POOL_ROWS:
        return [=](const Frame &frame, uint32_t row, float *out) {
            pool_rows(*kernels, node, frame, row, out);
        };
    case BP_OP_HADAMARD:
        return [=, signs = assembly.vector(node.weights[0])](const Frame &frame, uint32_t row,
                                                             float *out) {
            kernels->hadamard(node, signs, frame.values[x0].row(row), out, width);
        };
    case BP_OP_MIX_STREAMS:
        return [=](const Frame &frame, uint32_t row, float *out) {
            mix_streams(frame.values[x0].row(row), frame.values[x1].row(row),
                        frame.values[x0].width / width, width, out);
        };
    case BP_OP_SPREAD_STREAMS:
        return [=](const Frame &frame, uint32_t row, float *out) {
            spread_streams(*kernels, node, frame, row, out);
        };
    case BP_OP_CLAMP:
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
    case BP_OP_SELECTIVE_SCAN:
        return make_recurrent_phase(assembly, node);
    case BP_OP_ENCODER_ATTENTION:
        return make_encoder_phase(assembly, node);
    case BP_OP_LATENT_ATTENTION:
    case BP_OP_CHOOSE_BLOCKS:
        return make_latent_phase(assembly, node);
    case BP_OP_HEAD_MATMUL:
        return make_head_matmul_phase(assembly, node);
    case BP_OP_ROUTE_EXPERTS:
        return make_routing_phase(assembly, node);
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
