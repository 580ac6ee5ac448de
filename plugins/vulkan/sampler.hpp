// Records BP_OP_SAMPLE, once the host has given its options. shaders/sampling.glsl has the method.
#pragma once

#include <memory>
#include <span>

#include "session.hpp"
#include "shader_arguments.hpp"

namespace backplane::vulkan {

class Sampler {
public:
    Sampler(const Gpu &gpu, uint32_t width);

    // Returns the bytes of the workspace that a row needs, on any device.
    static size_t row_work_bytes(uint32_t width);

    // Records the upload of the options and then the dispatches, without a barrier after the last.
    // `places` needs only its addresses, but for that of the options. The logits are overwritten.
    void record(Flight &flight, std::span<const bp_sampling> rows, SampleArguments places);

private:
    const Gpu &gpu_;
    uint32_t width_;
    uint32_t threads_;
    std::shared_ptr<const Buffer> options_; // a step in flight may keep an earlier, smaller one
};

} // namespace backplane::vulkan
