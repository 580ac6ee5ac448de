// The choice of experts. A task is one token.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <span>

#include "phase.hpp"

namespace backplane::cpu {
namespace {

class RoutingPhase : public Phase {
public:
    RoutingPhase(const Assembly &assembly, const bp_node &node)
        : session_(assembly.session), node_(node), factors_(assembly.vector(node.weights[0])),
          biases_(assembly.vector(node.weights[1])), experts_(assembly.width(node.inputs[0])),
          count_(node.parameters.routing.count),
          by_sigmoid_((node.flags & BP_ROUTE_BY_SIGMOID) != 0) {
        session_.reserve_worker_scratch(sizeof(float) * 3 * experts_);
    }

    void run(const Frame &frame, Worker &worker) override {
        const Matrix &out = frame.values[node_.output];
        float *scratch = session_.worker_scratch[worker.index()].data<float>();
        worker.share(out.rows, [&](uint32_t row) {
            route(frame.values[node_.inputs[0]].row(row), scratch, out.row(row));
        });
    }

private:
    void route(const float *scores, float *scratch, float *out) const {
        const Kernels &kernels = session_.kernels;
        float *weights = scratch;
        float *ranks = weights + experts_;
        if (by_sigmoid_) {
            bp_node sigmoid{.op = BP_OP_ACTIVATION};
            sigmoid.parameters.activation.function = BP_ACTIVATION_SIGMOID;
            kernels.elementwise(sigmoid, scores, nullptr, weights, experts_);
        }
        std::copy_n(by_sigmoid_ ? weights : scores, experts_, ranks);
        if (biases_) {
            kernels.add_scaled(biases_, 1, ranks, experts_);
        }
        const bool by_groups = (node_.flags & BP_ROUTE_BY_GROUPS) != 0;
        if (by_groups) {
            drop_groups(ranks, {ranks + experts_, node_.parameters.routing.group_count});
        }
        float best[2 * BP_MAX_TOP_K + 1];
        kernels.top_k(ranks, experts_, count_, best);
        std::copy_n(best, count_, out);

        float *shares = out + count_;
        const float highest = best[count_];
        float total = 0;
        for (uint32_t i = 0; i < count_; ++i) {
            shares[i] = by_sigmoid_ ? weights[static_cast<uint32_t>(out[i])]
                                    : std::exp(best[count_ + i] - highest);
            total += shares[i];
        }
        if (node_.flags & BP_SHARES_AMONG_ALL) {
            if (by_groups && !by_sigmoid_) { // the dropped groups count in the softmax
                kernels.top_k(scores, experts_, count_, best);
            }
            total = by_sigmoid_ ? 1 : std::exp(best[2 * size_t{count_}] - highest);
        }
        for (uint32_t i = 0; i < count_; ++i) {
            const float factor = factors_ ? factors_[static_cast<uint32_t>(out[i])] : 1;
            shares[i] = shares[i] / std::max(total, FLT_MIN) * factor;
        }
    }

    // Gives the experts outside the best groups the lowest rank.
    void drop_groups(float *ranks, std::span<float> merits) const {
        const size_t size = experts_ / merits.size();
        for (size_t group = 0; group < merits.size(); ++group) {
            float first = -INFINITY;
            float second = -INFINITY;
            for (const float rank : std::span(ranks + group * size, size)) {
                second = std::max(second, std::min(first, rank));
                first = std::max(first, rank);
            }
            merits[group] = by_sigmoid_ ? first + second : first;
        }
        for (size_t group = 0; group < merits.size(); ++group) {
            uint32_t better = 0;
            for (size_t other = 0; other < merits.size(); ++other) {
                better +=
                    other < group ? merits[other] >= merits[group] : merits[other] > merits[group];
            }
            if (better >= node_.parameters.routing.chosen_groups) {
                std::fill_n(ranks + group * size, size, -INFINITY);
            }
        }
    }

    Session &session_;
    bp_node node_;
    const float *factors_;
    const float *biases_;
    uint32_t experts_;
    uint32_t count_;
    bool by_sigmoid_;
};

} // namespace

std::unique_ptr<Phase> make_routing_phase(Assembly &assembly, const bp_node &node) {
    return std::make_unique<RoutingPhase>(assembly, node);
}

} // namespace backplane::cpu
