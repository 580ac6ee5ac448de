// The product A x of a linear phase's low-rank updates, whose B the phase's own shaders apply.
#pragma once

#include "dispatches.hpp"

namespace backplane::vulkan {

class Reduction {
public:
    Reduction(const Assembly &assembly, const plugin::FusedLinear &fused,
              const plugin::Update &update);

    uint32_t rank() const { return fixed_.rank; }

    // The results are at Frame::reduced, and the barrier is the caller's.
    void record(const Frame &frame) const;

private:
    const Hardware &hardware_;
    uint32_t input_;
    uint32_t mask_;
    ReduceArguments fixed_;
};

} // namespace backplane::vulkan
