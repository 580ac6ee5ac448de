// The SPIR-V that the plugin carries. The build generates the definition.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace backplane::vulkan {

// By the name of its file in shaders/, or of its variant.
std::span<const uint32_t> shader_code(std::string_view name);

} // namespace backplane::vulkan
