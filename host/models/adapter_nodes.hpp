// Gives a model's matmuls the updates of its adapters: y = W x + B (mask * (A x)).
//
// The matrices that read one input share one A, which stacks theirs adapter by adapter. Each has a
// B that is as wide, with zeros beside the others' rows. So the A joins the phase of those
// matrices, and the Bs make one more, in which the base's results are residuals.
#pragma once

#include "variant_writer.hpp"

namespace backplane {

class AdapterNodes {
public:
    // Adds the stacked weights and the masks to `result`. Throws std::invalid_argument, with the
    // end of a sentence about the model, for an update that no matmul can take.
    AdapterNodes(const Model &model, const ModelGraph &plain, ModelGraph &result);

    // Copies a node with what it gains, and returns the value that stands for its result.
    uint32_t write(VariantWriter &writer, const bp_node &node, AdapterUse use);

private:
    struct Stacks {
        uint32_t a;
        uint32_t b;
        std::string mask;
    };

    // A product that waits for the residual to be added to the base's result, which is how both
    // sums fuse.
    struct Deferred {
        uint32_t reduced;
        uint32_t b;
    };

    void add_stacks(const Model &model, const std::vector<uint32_t> &weights, ModelGraph &result);

    const ModelGraph &plain_;
    std::map<uint32_t, Stacks> stacks_; // by the base's weight

    // The keys hold values of the copies, so those of different subgraphs never meet.
    std::map<std::pair<uint32_t, uint32_t>, uint32_t> reduced_; // by input and A
    std::map<uint32_t, Deferred> deferred_;                     // by the base's result
};

} // namespace backplane
