#include "build.hpp"

#include <algorithm>

#include "diagnosis.hpp"

namespace backplane::cuda {
namespace {

constexpr int32_t kRank = 200; // the maker's own route

// "12" or "12.8"
bool is_version(const std::string &text) {
    return text.find_first_not_of("0123456789.") == std::string::npos &&
           std::ranges::count(text, '.') <= 1 && text.front() != '.' && text.back() != '.';
}

} // namespace

int32_t Build::rank() const {
    const int steps = 10 * (toolkit / 1000 - 12) + std::min(toolkit % 1000 / 10, 9);
    return kRank + 2 * steps + (is_local ? 0 : 1);
}

std::string Build::choice(const bp_host &host) const {
    const char *setting = host.setting(&host, "cuda.runtime");
    const std::string wanted = setting && *setting ? setting : "auto";
    const std::string version = version_text(toolkit);
    const std::string self =
        (is_local ? "the local build for CUDA " : "the build for CUDA ") + version;

    if (wanted == "auto") {
        return self + ", the newest that the driver and the cards can run (cuda.runtime is auto)";
    }
    if (wanted != "local" && !is_version(wanted)) {
        throw Unavailable({"the setting cuda.runtime is '" + wanted + "'",
                           "give auto, local, or a version such as 12 or 12.8"});
    }
    if (wanted == "local" ? is_local : (version + ".").starts_with(wanted + ".")) {
        return self + ", since cuda.runtime is " + wanted;
    }
    throw Unavailable({"cuda.runtime is " + wanted + ", and this is " + self,
                       "install the build that it asks for, or set it to auto"});
}

} // namespace backplane::cuda
