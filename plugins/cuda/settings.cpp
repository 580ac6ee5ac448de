#include "settings.hpp"

#include <charconv>

namespace backplane::cuda {
namespace {

// What Turing offers, and what the largest kernels need.
constexpr uint32_t kLeastSharedMemory = 65536;

[[noreturn]] void refuse(const std::string &key, const std::string &text, const std::string &hint) {
    throw Unavailable({"the setting " + key + " is '" + text + "'", hint});
}

} // namespace

CardSettings read_card_settings(const bp_host &host) {
    CardSettings settings;
    if (const char *value = host.setting(&host, "cuda.portable")) {
        const std::string text = value;
        settings.portable = text == "true" || text == "1";
        if (!settings.portable && text != "false" && text != "0") {
            refuse("cuda.portable", text, "give true or false");
        }
    }
    if (const char *value = host.setting(&host, "cuda.shared_memory")) {
        const std::string text = value;
        const char *end = text.data() + text.size();
        const auto [stop, error] = std::from_chars(text.data(), end, settings.shared_memory);
        if (error != std::errc() || stop != end || settings.shared_memory < kLeastSharedMemory) {
            refuse("cuda.shared_memory", text,
                   "give a number of bytes from " + std::to_string(kLeastSharedMemory) + " to " +
                       std::to_string(UINT32_MAX));
        }
    }
    return settings;
}

} // namespace backplane::cuda
