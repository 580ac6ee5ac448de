#include "access.hpp"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>

#include <fmt/core.h>

#include "api_error.hpp"
#include "http_server.hpp"
#include "saved_text.hpp"
#include "words.hpp"

namespace backplane::server {
namespace {

constexpr size_t max_key_file_bytes = 1 << 20;

std::string_view trimmed(std::string_view text) {
    constexpr const char *space = " \t\v\f\r\n";
    text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
    return text.substr(0, text.find_last_not_of(space) + 1);
}

// The time that this takes depends on the length of `given` alone. `key` must not be empty.
bool equals_in_constant_time(std::string_view given, std::string_view key) {
    volatile size_t difference = given.size() ^ key.size();
    for (size_t i = 0; i < given.size(); ++i) {
        difference = difference | static_cast<unsigned char>(given[i] ^ key[i % key.size()]);
    }
    return difference == 0;
}

// Returns the name or the address in a Host header, without its port, brackets and final dot.
std::string host_name(const std::string &header) {
    std::string name = lower_case(header);
    const size_t colon = name.find_last_not_of("0123456789");
    if (colon != std::string::npos && name[colon] == ':') {
        name.erase(colon);
    }
    if (name.starts_with('[') && name.ends_with(']')) {
        return name.substr(1, name.size() - 2);
    }
    return name.ends_with('.') ? name.substr(0, name.size() - 1) : name;
}

// A '#' begins a comment at the start of a line and after white space.
std::string_view without_comment(std::string_view line) {
    size_t sign = line.find('#');
    while (sign != 0 && sign != std::string_view::npos &&
           !trimmed(line.substr(sign - 1, 1)).empty()) {
        sign = line.find('#', sign + 1);
    }
    return line.substr(0, sign);
}

} // namespace

std::string Access::check_key(const HttpRequest &request) const {
    constexpr std::string_view scheme = "bearer ";
    const std::string header = request.header("authorization").value_or("");
    const std::string_view bearer = lower_case(header).starts_with(scheme)
                                        ? trimmed(std::string_view(header).substr(scheme.size()))
                                        : "";
    const std::string plain = request.header("x-api-key").value_or(""); // as Anthropic's clients do
    const bool has_key = !bearer.empty() || !plain.empty();

    size_t number = 0; // of the key that matches, counted from 1
    for (const std::string_view given : {std::string_view(plain), bearer}) {
        for (size_t i = 0; i < keys.size(); ++i) {
            number = equals_in_constant_time(given, keys[i]) ? i + 1 : number;
        }
    }
    if (number == 0 && !keys.empty()) {
        throw ApiError(401,
                       has_key ? "the API key is wrong"
                               : "an API key is needed; send it as 'Authorization: Bearer KEY'",
                       {}, "invalid_api_key");
    }
    return std::to_string(number);
}

// A web page can make its own name resolve to the loopback (DNS rebinding). The browser then lets
// it read our answers, and sends no Origin with a GET, but the Host still has the page's name.
void Access::check_host(const HttpRequest &request) const {
    const std::string name = host_name(request.header("host").value_or("localhost"));
    const auto allows = [&](const std::string &allowed) {
        return allowed == "*" || host_name(allowed) == name;
    };
    if (name != "localhost" && !is_loopback_address(name) && std::ranges::none_of(hosts, allows)) {
        throw ApiError(403, fmt::format("the Host '{}' is not this server's; if a reverse proxy "
                                        "sends it, admit it with --allow-host",
                                        name));
    }
}

// A browser hides the answer from a page that is not allowed, but may still send its request.
//
// Our own page has the origin that the Host names. So has a page that has made its name resolve to
// us, which a key keeps out. Without one, the name must be none that a stranger can register.
void Access::check_origin(const HttpRequest &request, const std::string &origin) const {
    const std::string host = request.header("host").value_or("");
    const std::string name = host_name(host);
    const auto is_name = [&](const std::string &allowed) { return host_name(allowed) == name; };
    const bool is_private = name.find('.') == std::string::npos || name.ends_with(".local") ||
                            name.find_first_not_of("0123456789.") == std::string::npos;
    if ((origin == "http://" + host || origin == "https://" + host) &&
        (!keys.empty() || is_private || std::ranges::any_of(hosts, is_name))) {
        return;
    }
    const auto allows = [&](const std::string &allowed) {
        return allowed == "*" || allowed == lower_case(origin);
    };
    if (std::ranges::none_of(origins, allows)) {
        throw ApiError(403, fmt::format("pages from {} may not call this server; allow them with "
                                        "--allow-origin",
                                        origin));
    }
}

std::string checked_key(std::string_view key) {
    key = trimmed(key);
    if (key.empty()) {
        throw std::invalid_argument("a key cannot be empty");
    }
    if (key.find_first_of("\r\n") != std::string_view::npos) {
        throw std::invalid_argument("a key cannot hold a line break, since no client could send "
                                    "it; give several keys with --api-key-file");
    }
    return std::string(key);
}

std::vector<std::string> read_key_list(std::string_view list) {
    const std::string whole = checked_key(list);
    if (whole.find(',') == std::string::npos || whole.find_first_of(" \t") != std::string::npos) {
        return {whole};
    }
    std::vector<std::string> keys = split_list(whole, ',');
    keys.push_back(checked_key(keys.empty() ? "" : whole));
    return keys;
}

std::vector<std::string> read_key_file(const std::filesystem::path &path) {
    std::ifstream file(path, std::ios::binary);
    std::string text(max_key_file_bytes + 1, '\0');
    file.read(text.data(), static_cast<std::streamsize>(text.size()));
    if (!file.is_open() || file.bad()) {
        throw std::system_error(errno, std::generic_category(), "cannot read " + path.string());
    }
    text.resize(static_cast<size_t>(file.gcount()));
    if (text.size() > max_key_file_bytes || text.find('\0') != std::string::npos) {
        throw std::runtime_error(fmt::format(
            "{} is not a list of API keys; save it as UTF-8 text of up to 1 MiB", path.string()));
    }

    std::vector<std::string> keys;
    for (const std::string &line : split_list(clean_saved_text(text), '\n')) {
        // Files that were joined have a byte order mark at the start of later lines too.
        const std::string cleaned = clean_saved_text(line);
        if (const std::string_view key = trimmed(without_comment(cleaned)); !key.empty()) {
            keys.emplace_back(key);
        }
    }
    if (keys.empty()) {
        throw std::runtime_error(
            fmt::format("{} holds no API key; write one on each line, where a # "
                        "at the start or after white space begins a comment",
                        path.string()));
    }
    return keys;
}

} // namespace backplane::server
