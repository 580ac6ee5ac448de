#include "system.hpp"

#include <cstdlib>

#include <volk.h>

namespace backplane::vulkan {

const Advice kAdvice = {
    "the Vulkan loader (libvulkan.so.1) is missing or damaged",
    "to use a GPU through Vulkan, install it (on Debian, libvulkan1)",
    "install your GPU's Vulkan driver (on Debian, mesa-vulkan-drivers or nvidia-vulkan-icd)",
    "if there is a GPU, check that you may open /dev/dri/renderD* and that its driver is "
    "installed"};

bool open_loader() {
    return volkInitialize() == VK_SUCCESS;
}

std::filesystem::path cache_directory_of(const bp_host & /*host*/) {
    if (const char *cache = std::getenv("XDG_CACHE_HOME"); cache && *cache) {
        return std::filesystem::path(cache) / "backplane";
    }
    const char *home = std::getenv("HOME");
    return home && *home ? std::filesystem::path(home) / ".cache/backplane" : "";
}

} // namespace backplane::vulkan
