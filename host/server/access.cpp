#include "access.hpp"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>

#include <fmt/core.h>

#include "api_error.hpp"
#include "words.hpp"

namespace backplane::server {
namespace {

constexpr size_t largest_key_file = 1 << 20;

std::string_view trimmed(std::string_view text) {
    constexpr const char *space = " \t\r";
    text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
    return text.substr(0, text.find_last_not_of(space) + 1);
}

// Its time depends on the length of `given` alone. `key` is not empty.
bool equals_in_constant_time(std::string_view given, std::string_view key) {
    volatile size_t difference = given.size() ^ key.size();
    for (size_t i = 0; i < given.size(); ++i) {
        difference = difference | static_cast<unsigned char>(given[i] ^ key[i % key.size()]);
    }
    return difference == 0;
}

} // namespace

void Access::check_key(const HttpRequest &request) const {
    constexpr std::string_view scheme = "bearer ";
    const std::string header = request.header("Authorization").value_or("");
    const bool has_key = lower_case(header).starts_with(scheme);
    const std::string_view given = has_key ? trimmed(header.data() + scheme.size()) : "";

    bool is_allowed = keys.empty();
    for (const std::string &key : keys) {
        is_allowed |= equals_in_constant_time(given, key);
    }
    if (!is_allowed) {
        throw ApiError(401,
                       has_key ? "the API key is wrong"
                               : "an API key is needed; send it as 'Authorization: Bearer KEY'",
                       {}, "invalid_api_key");
    }
}

// A browser hides the answer from a page that is not allowed, but may still send its request.
void Access::check_origin(const std::string &origin) const {
    const auto allows = [&](const std::string &allowed) {
        return allowed == "*" || allowed == lower_case(origin);
    };
    if (std::ranges::none_of(origins, allows)) {
        throw ApiError(403, fmt::format("pages from {} may not call this server; allow them with "
                                        "--allow-origin",
                                        origin));
    }
}

std::vector<std::string> read_key_file(const std::filesystem::path &path) {
    std::ifstream file(path, std::ios::binary);
    std::string text(largest_key_file + 1, '\0');
    file.read(text.data(), static_cast<std::streamsize>(text.size()));
    if (!file.is_open() || file.bad()) {
        throw std::system_error(errno, std::generic_category(), "cannot read " + path.string());
    }
    text.resize(static_cast<size_t>(file.gcount()));
    if (text.size() > largest_key_file || text.find('\0') != std::string::npos) {
        throw std::runtime_error(fmt::format(
            "{} is not a list of API keys; save it as UTF-8 text of up to 1 MiB", path.string()));
    }

    constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
    std::vector<std::string> keys;
    for (const std::string &line :
         split_list(text.substr(text.starts_with(byte_order_mark) ? 3 : 0), '\n')) {
        if (const std::string_view key = trimmed(line); !key.empty()) {
            keys.emplace_back(key);
        }
    }
    if (keys.empty()) {
        throw std::runtime_error(
            fmt::format("{} holds no API key; write one on each line", path.string()));
    }
    return keys;
}

} // namespace backplane::server
