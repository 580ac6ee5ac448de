// Turns the cooperative matrices that an old shader compiler can write into those that all makers'
// drivers read.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace backplane::vulkan {

// Returns a SPIR-V module with SPV_KHR_cooperative_matrix in place of SPV_NV_cooperative_matrix.
// The module must keep the rules of shaders/matrices.glsl. One without matrices stays as it is.
std::vector<uint32_t> with_portable_matrices(std::span<const uint32_t> module);

} // namespace backplane::vulkan
