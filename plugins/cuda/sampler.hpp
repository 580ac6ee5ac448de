// The BP_OP_SAMPLE node of a program, which is launched apart from the rest of its step.
#pragma once

#include "launches.hpp"

namespace backplane::cuda {

class Sampler {
public:
    Sampler(const Session &session, const bp_node &node);

    // Queues the choice of a token in each row.
    void launch(const Frame &frame, std::span<const bp_sampling> rows, Flight &flight) const;

    uint32_t output() const { return node_.output; }

private:
    bp_node node_;
    Kernel kernel_;
};

} // namespace backplane::cuda
