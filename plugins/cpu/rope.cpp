#include "phase.hpp"

#include <cmath>

namespace backplane::cpu {

class AnglePhase : public Phase {
public:
    AnglePhase(const Assembly &assembly, const bp_node &node)
        : frequencies_(assembly.vector(node.weights[0])), axes_(assembly.vector(node.weights[1])),
          coordinates_(node.inputs[1]),
          pair_count_(assembly.weights[node.weights[0]]->info().columns) {}

    void prepare(const Frame &frame) override {
        cosines_.resize(size_t{frame.step.token_count} * pair_count_);
        sines_.resize(cosines_.size());
    }

    void run(const Frame &frame, Worker &worker) override {
        worker.share(frame.step.token_count, [&](size_t token) {
            const auto position = static_cast<float>(frame.step.positions[token]);
            for (uint32_t pair = 0; pair < pair_count_; ++pair) {
                const float place =
                    axes_ ? frame.values[coordinates_].row(token)[static_cast<size_t>(axes_[pair])]
                          : position;
                const float angle = place * frequencies_[pair];
                cosines_[token * pair_count_ + pair] = std::cos(angle);
                sines_[token * pair_count_ + pair] = std::sin(angle);
            }
        });
    }

    Rotation rotation(size_t token, uint32_t pairing) const {
        return {&cosines_[token * pair_count_], &sines_[token * pair_count_], pair_count_, pairing};
    }

private:
    const float *frequencies_;
    const float *axes_; // null if the position turns every pair
    uint32_t coordinates_;
    uint32_t pair_count_;
    std::vector<float> cosines_; // [token][pair]
    std::vector<float> sines_;
};

Rope::Rope(Assembly &assembly, const bp_node &node)
    : kernels_(assembly.session.kernels), parameters_(node.parameters) {
    const AnglePhase *&shared = assembly.angles[{node.weights[0], node.weights[1], node.inputs[1]}];
    if (!shared) {
        auto phase = std::make_unique<AnglePhase>(assembly, node);
        shared = phase.get();
        assembly.phases.push_back(std::move(phase));
    }
    angles_ = shared;
}

void Rope::apply(uint32_t token, float factor, const float *in, float *out) const {
    const Rotation rotation = angles_->rotation(token, parameters_.rope.pairing);
    kernels_.rotate(rotation, factor * parameters_.rope.scale, in, out);
    for (uint32_t i = 2 * rotation.pair_count; i < parameters_.rope.head_size; ++i) {
        out[i] = factor * in[i];
    }
}

} // namespace backplane::cpu
