#include "system.hpp"

#include <volk.h>

#include "backplane/win32.hpp"

namespace backplane::vulkan {

const Advice kAdvice = {
    "the Vulkan loader (vulkan-1.dll) is missing or damaged",
    "to use a GPU through Vulkan, install its maker's driver, which has it",
    "install the driver of your GPU's maker",
    "if there is a GPU, check in Device Manager that it runs its maker's driver"};

// volkInitialize would look in the working directory too.
bool open_loader() {
    const HMODULE loader = LoadLibraryExW(L"vulkan-1.dll", nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32);
    void *entry = loader ? reinterpret_cast<void *>(GetProcAddress(loader, "vkGetInstanceProcAddr"))
                         : nullptr;
    if (entry) {
        volkInitializeCustom(reinterpret_cast<PFN_vkGetInstanceProcAddr>(entry));
    }
    return entry != nullptr;
}

std::filesystem::path cache_directory_of(const bp_host &host) {
    const char *directory = host.setting(&host, "cache_dir");
    return win32::to_utf16(directory ? directory : "");
}

} // namespace backplane::vulkan
