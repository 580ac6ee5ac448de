#pragma once

#include <filesystem>
#include <stdexcept>
#include <string_view>
#include <utility>

#include <fmt/core.h>

namespace backplane {

// Reads "PATH: cause; fix".
class FileError : public std::runtime_error {
public:
    template <class... Arguments>
    FileError(const std::filesystem::path &path, fmt::format_string<Arguments...> message,
              Arguments &&...arguments)
        : std::runtime_error(path.string() + ": " +
                             fmt::format(message, std::forward<Arguments>(arguments)...)) {}
};

// Makes text from a file fit for a terminal: it is cut short, and has no control characters.
inline std::string printable(std::string_view text) {
    constexpr size_t longest = 160;
    std::string result;
    for (const char c : text.substr(0, longest)) {
        const auto byte = static_cast<unsigned char>(c);
        result += byte < 0x20 || byte == 0x7f ? fmt::format("\\x{:02x}", byte) : std::string(1, c);
    }
    return text.size() > longest ? result + "..." : result;
}

inline std::string quoted_excerpt(std::string_view text) {
    return "'" + printable(text) + "'";
}

} // namespace backplane
