#include "api.hpp"

#include <algorithm>
#include <string_view>

namespace backplane::vulkan {

std::string describe(VkResult result) {
    switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY:
        return "the host is out of memory";
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
        return "the GPU is out of memory";
    case VK_ERROR_INITIALIZATION_FAILED:
        return "the driver failed to initialize";
    case VK_ERROR_DEVICE_LOST:
        return "the GPU was lost: it hung, was reset or was removed";
    case VK_ERROR_TOO_MANY_OBJECTS:
        return "the driver allows no more objects";
    default:
        return "Vulkan error " + std::to_string(result);
    }
}

void check(VkResult result, const char *action) {
    if (result != VK_SUCCESS) {
        throw plugin::Failure(is_out_of_memory(result) ? BP_OUT_OF_MEMORY : BP_FAILED,
                              std::string("cannot ") + action + ": " + describe(result));
    }
}

bool has_extension(const std::vector<VkExtensionProperties> &extensions, const char *name) {
    return std::ranges::any_of(extensions, [&](const VkExtensionProperties &extension) {
        return std::string_view(extension.extensionName) == name;
    });
}

} // namespace backplane::vulkan
