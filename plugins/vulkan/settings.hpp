#pragma once

#include <filesystem>

#include "backplane/plugin.h"

namespace backplane::vulkan {

// How products are computed. Each path includes those before it.
enum class Path { kPortable, kIntegerDot, kMatrix };

const char *path_name(Path path);

struct Settings {
    // Throws for a value that makes no sense.
    explicit Settings(const bp_host &host);

    // Without a choice, a device takes what it accelerates; with one, all up to it that it has.
    bool path_is_chosen = false;
    Path path = Path::kMatrix;

    // Shaders index with 32 bits, and every device allows an allocation of this size.
    uint64_t largest_buffer = 1 << 30;

    std::filesystem::path cache_directory; // empty for none
};

} // namespace backplane::vulkan
