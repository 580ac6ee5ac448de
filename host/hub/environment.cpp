#include "environment.hpp"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>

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
    if (const auto home = variable({"HOME"})) {
        return *home;
    }
    throw std::runtime_error("HOME is not set; set HF_HOME to a folder for downloads");
}

// No shell expands a tilde that comes from a service file or a container's settings.
std::optional<fs::path> path_variable(std::initializer_list<const char *> names) {
    const auto value = variable(names);
    if (value && value->starts_with("~/")) {
        return user_home() / value->substr(2);
    }
    return value;
}

fs::path hub_home() {
    if (const auto home = path_variable({"HF_HOME"})) {
        return *home;
    }
    const auto caches = path_variable({"XDG_CACHE_HOME"});
    return (caches ? *caches : user_home() / ".cache") / "huggingface";
}

// One word only: the line break that often comes with a token must not reach a header.
std::string find_token() {
    std::string token;
    if (const auto text = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})) {
        std::istringstream(*text) >> token;
    } else if (const auto path = path_variable({"HF_TOKEN_PATH"})) {
        std::ifstream(*path) >> token;
    } else if (variable({"HF_HOME", "XDG_CACHE_HOME", "HOME"})) {
        std::ifstream(hub_home() / "token") >> token;
    }
    return token;
}

bool is_true(std::string text) {
    std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
    return text == "1" || text == "on" || text == "yes" || text == "true";
}

} // namespace

Environment Environment::of_process() {
    const auto cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"});
    std::string endpoint = variable({"HF_ENDPOINT"}).value_or("https://huggingface.co");
    endpoint.erase(endpoint.find_last_not_of('/') + 1);
    return {
        .cache = fs::absolute(cache ? *cache : hub_home() / "hub"),
        .endpoint = endpoint,
        .offline = is_true(variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}).value_or("")),
        .token = find_token(),
        .ca_file = variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}).value_or(""),
        .ca_directory = variable({"SSL_CERT_DIR"}).value_or(""),
    };
}

} // namespace backplane::hub
