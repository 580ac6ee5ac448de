// What depends on the operating system: where the loader and the cache are, and what to advise.
#pragma once

#include <filesystem>

#include "backplane/plugin.h"

namespace backplane::vulkan {

struct Advice {
    const char *no_loader;
    const char *install_loader;
    const char *install_driver;
    const char *reach_hardware;
};

extern const Advice kAdvice;

// Gives volk the system's loader. False if there is none that works.
bool open_loader();

// Empty if there is none.
std::filesystem::path cache_directory_of(const bp_host &host);

} // namespace backplane::vulkan
