// The compiled kernels that the plugin carries. The build generates their definition.
#pragma once

#include <span>
#include <string_view>

namespace backplane::cuda {

// One file of kernels/, as two fat binaries.
struct Image {
    std::string_view name;
    const void *native;   // machine code for each architecture of the build
    const void *portable; // PTX, which the driver compiles for any other
};

std::span<const Image> images();

} // namespace backplane::cuda
