#include "settings.hpp"

#include <charconv>
#include <cstring>
#include <stdexcept>

#include "system.hpp"

namespace backplane::vulkan {

const char *path_name(Path path) {
    return path == Path::kPortable ? "portable" : path == Path::kIntegerDot ? "dot" : "matrix";
}

Settings::Settings(const bp_host &source)
    : cache_directory(cache_directory_of(source)), host(source) {
    if (const char *text = host.setting(&host, "vulkan.path");
        text && std::strcmp(text, "auto") != 0) {
        for (const Path candidate : {Path::kPortable, Path::kIntegerDot, Path::kMatrix}) {
            if (std::strcmp(text, path_name(candidate)) == 0) {
                path = candidate;
                path_is_chosen = true;
            }
        }
        if (!path_is_chosen) {
            throw std::invalid_argument(std::string("the setting vulkan.path is '") + text +
                                        "', not auto, portable, dot or matrix");
        }
    }
    if (const char *text = host.setting(&host, "vulkan.dot_product");
        text && std::strcmp(text, "auto") != 0) {
        signed_dot = std::strcmp(text, "signed") == 0;
        if (!*signed_dot && std::strcmp(text, "mixed") != 0) {
            throw std::invalid_argument(std::string("the setting vulkan.dot_product is '") + text +
                                        "', not auto, signed or mixed");
        }
    }
    if (const char *text = host.setting(&host, "vulkan.largest_buffer")) {
        const char *end = text + std::strlen(text);
        const uint64_t most = largest_buffer;
        const auto [stop, error] = std::from_chars(text, end, largest_buffer);
        if (error != std::errc() || stop != end || largest_buffer == 0 || largest_buffer > most) {
            throw std::invalid_argument(std::string("the setting vulkan.largest_buffer is '") +
                                        text + "', not a number of bytes up to " +
                                        std::to_string(most));
        }
    }
}

} // namespace backplane::vulkan
