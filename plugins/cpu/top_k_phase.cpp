// Top-k. One thread would take as long over a vocabulary as sixteen over a layer of a small model,
// so each slice of a row is ranked apart, and then what they all found.
#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "backplane/survey.hpp"
#include "phase.hpp"

namespace backplane::cpu {
namespace {

// The slices depend on the width alone, so that the results do not depend on the threads.
constexpr uint32_t kMaxSlices = 16;
constexpr uint32_t kMinSliceWidth = 3072; // in less, filling the list is most of the work

class TopKPhase : public Phase {
public:
    TopKPhase(const Assembly &assembly, const bp_node &node)
        : kernels_(assembly.session.kernels), input_(node.inputs[0]), output_(node.output),
          needed_(assembly.graph, node.output), count_(node.parameters.top_k.count),
          width_(bp_graph_value(&assembly.graph, input_)->width),
          slice_count_(std::clamp(width_ / kMinSliceWidth, 1U, kMaxSlices)) {}

    void prepare(const Frame &frame) override {
        lists_.resize(size_t{needed_.in(frame.step)} * slice_count_);
    }

    void run(const Frame &frame, Worker &worker) override {
        const Matrix &in = frame.values[input_];
        const uint32_t rows = needed_.in(frame.step);
        if (rows == 0) {
            return;
        }
        worker.share(rows * slice_count_, [&](uint32_t task) {
            const uint32_t slice = task % slice_count_;
            kernels_.top_k(in.row(task / slice_count_) + start_of(slice),
                           start_of(slice + 1) - start_of(slice), count_, lists_[task].data());
        });
        worker.share(rows, [&](uint32_t row) {
            merge(&lists_[size_t{row} * slice_count_], frame.values[output_].row(row));
        });
    }

private:
    using List = std::array<float, 2 * BP_MAX_TOP_K + 1>; // as BP_OP_TOP_K lays it out

    uint32_t start_of(uint32_t slice) const { return width_ * slice / slice_count_; }

    // Among equals the earlier candidate wins, and that is the one with the lower index.
    void merge(const List *lists, float *out) const {
        float candidates[kMaxSlices * BP_MAX_TOP_K];
        for (size_t slice = 0; slice < slice_count_; ++slice) {
            std::copy_n(&lists[slice][count_], count_, candidates + slice * count_);
        }
        kernels_.top_k(candidates, slice_count_ * count_, count_, out);
        for (float &index : std::span(out, count_)) {
            const auto candidate = static_cast<uint32_t>(index);
            const uint32_t slice = candidate / count_;
            index = static_cast<float>(start_of(slice)) + lists[slice][candidate % count_];
        }

        const float highest = out[count_];
        float total = 0;
        for (const List &list : std::span(lists, slice_count_)) {
            if (list[count_] != -INFINITY) { // whose own sum is not a number
                total += std::exp(list[2 * size_t{count_}] - highest);
            }
        }
        out[2 * size_t{count_}] = highest + std::log(total);
    }

    const Kernels &kernels_;
    uint32_t input_;
    uint32_t output_;
    plugin::NeededRows needed_;
    uint32_t count_;
    uint32_t width_;
    uint32_t slice_count_;
    std::vector<List> lists_; // [row][slice]
};

} // namespace

std::unique_ptr<Phase> make_top_k_phase(Assembly &assembly, const bp_node &node) {
    return std::make_unique<TopKPhase>(assembly, node);
}

} // namespace backplane::cpu
