#include "environment.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>

#include "conventions.hpp"
#include "setting_places.hpp"
#include "words.hpp"

namespace backplane::hub {
namespace {

namespace fs = std::filesystem;

// The first of them that is set and not empty.
std::optional<std::string> variable(std::initializer_list<const char *> names) {
    for (const char *name : names) {
        if (const char *value = std::getenv(name); value && *value) {
            return value;
        }
    }
    return std::nullopt;
}

fs::path user_home() {
    if (const auto home = variable({home_variable})) {
        return *home;
    }
    throw std::runtime_error(std::string(home_variable) +
                             " is not set; set HF_HOME to a folder for downloads");
}

// Replaces $NAME and ${NAME}, and leaves those that are not set as they are.
std::string expand_variables(std::string text) {
    for (size_t at = text.find('$'); at != std::string::npos; at = text.find('$', at)) {
        const bool has_braces = text[at + 1] == '{';
        const size_t start = at + (has_braces ? 2 : 1);
        size_t end = start;
        while (std::isalnum(static_cast<unsigned char>(text[end])) || text[end] == '_') {
            ++end;
        }
        const auto value = variable({text.substr(start, end - start).c_str()});
        if (value && (!has_braces || text[end] == '}')) {
            text.replace(at, end + (has_braces ? 1 : 0) - at, *value);
            at += value->size();
        } else {
            ++at;
        }
    }
    return text;
}

// No shell expands a path that comes from a service file or a container's settings.
std::optional<fs::path> expanded_path(std::initializer_list<const char *> names) {
    auto value = variable(names);
    if (!value) {
        return std::nullopt;
    }
    if (*value == "~" || value->starts_with("~/")) {
        value->replace(0, 1, user_home().string());
    }
    return expand_variables(*value);
}

fs::path hub_home() {
    if (const auto home = expanded_path({"HF_HOME"})) {
        return *home;
    }
    const auto caches = expanded_path({"XDG_CACHE_HOME"});
    return (caches ? *caches : user_home() / ".cache") / "huggingface";
}

// One word only: the line break that often comes with a token must not reach a header.
std::string find_token() {
    std::string token;
    if (const auto text = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})) {
        std::istringstream(*text) >> token;
    } else if (const auto path = expanded_path({"HF_TOKEN_PATH"})) {
        std::ifstream(*path) >> token;
    } else if (variable({"HF_HOME", "XDG_CACHE_HOME", home_variable})) {
        std::ifstream(hub_home() / "token") >> token;
    }
    return token;
}

bool is_switched_on(std::initializer_list<const char *> names) {
    const std::string text = lower_case(variable(names).value_or(""));
    return text == "1" || text == "on" || text == "yes" || text == "true";
}

std::optional<long> timeout_variable(const char *name) {
    const auto text = variable({name});
    if (!text) {
        return std::nullopt;
    }
    long seconds = 0;
    const auto [end, error] = std::from_chars(text->data(), text->data() + text->size(), seconds);
    if (error != std::errc() || *end != '\0' || seconds < 0) {
        throw std::runtime_error(std::string(name) + " is '" + *text +
                                 "'; set it to a whole number of seconds");
    }
    // Newer versions of libcurl count these seconds in 16 bits.
    return seconds == 0 ? std::nullopt : std::optional(std::min(seconds, 65535L));
}

} // namespace

Environment Environment::of_process() {
    const auto cache = expanded_path({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"});
    std::string endpoint = variable({"HF_ENDPOINT"}).value_or("https://huggingface.co");
    endpoint.erase(endpoint.find_last_not_of('/') + 1);
    const auto proxy = endpoint.starts_with("https:")
                           ? variable({"https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"})
                           : variable({"http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"});
    return {
        .cache = fs::absolute(cache ? *cache : hub_home() / "hub"),
        .own_cache = default_cache_directory(process_environment()),
        .endpoint = endpoint,
        .offline = is_switched_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
        .uses_symlinks = !is_switched_on({"HF_HUB_DISABLE_SYMLINKS"}),
        .shows_progress = !is_switched_on({"HF_HUB_DISABLE_PROGRESS_BARS"}),
        .metadata_timeout = timeout_variable("HF_HUB_ETAG_TIMEOUT"),
        .download_timeout = timeout_variable("HF_HUB_DOWNLOAD_TIMEOUT"),
        .token = is_switched_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}) ? "" : find_token(),
        .ca_file = variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}).value_or(""),
        .ca_directory = variable({"SSL_CERT_DIR"}).value_or(""),
        .proxy = proxy.value_or(""),
        .no_proxy = variable({"no_proxy", "NO_PROXY"}).value_or(""),
    };
}

} // namespace backplane::hub
