#pragma once

#include <filesystem>
#include <optional>

#include "backplane/plugin.h"

namespace backplane::vulkan {

// How products are computed. Each path includes those before it.
enum class Path { kPortable, kIntegerDot, kMatrix };

const char *path_name(Path path);

struct Settings {
    // Throws for a value that makes no sense.
    explicit Settings(const bp_host &source);

    // Without a choice, a device takes what it accelerates; with one, all up to it that it has.
    bool path_is_chosen = false;
    Path path = Path::kMatrix;

    // Without a choice, a device takes the signed dot product if it accelerates only that.
    std::optional<bool> signed_dot;

    // Shaders index with 32 bits, and every device allows an allocation of this size.
    uint64_t largest_buffer = 1 << 30;

    std::filesystem::path cache_directory; // empty for none

    const bp_host &host;
};

} // namespace backplane::vulkan
