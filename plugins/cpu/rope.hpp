// Rotary position embedding. The sines and cosines of a step are computed once, for all layers.
#pragma once

#include "phase.hpp"

namespace backplane::cpu {

class Rope {
public:
    Rope(Assembly &assembly, const bp_node &node);

    // One head of a token, rotated and then multiplied by `factor`.
    void apply(uint32_t token, float factor, const float *in, float *out) const;

private:
    const Kernels &kernels_;
    const AnglePhase *angles_;
    bp_parameters parameters_;
};

} // namespace backplane::cpu
