#include "settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <stdexcept>

#include <fmt/core.h>

#include "log.hpp"
#include "words.hpp"

namespace backplane {
namespace {

enum class Type { count, paths };

struct Definition {
    const char *key;
    Type type;
    const char *default_text;
};

// docs/usage.md says what each means.
constexpr Definition definitions[] = {
    {"plugins.path", Type::paths, ""},
    {"plugins.extra_path", Type::paths, ""},
    {"stream_from", Type::count, "0"},
    {"threads", Type::count, "0"},
};

const Definition *find_definition(std::string_view key) {
    const auto *found = std::ranges::find(definitions, key, &Definition::key);
    return found == std::end(definitions) ? nullptr : found;
}

// plugins.extra_path is BACKPLANE_PLUGINS_EXTRA_PATH.
std::string variable_name(std::string_view key) {
    std::string name = "BACKPLANE_";
    for (const unsigned char c : key) {
        name += std::isalnum(c) ? static_cast<char>(std::toupper(c)) : '_';
    }
    return name;
}

std::optional<Setting> find_variable(const Settings::Environment &environment,
                                     const std::string &name) {
    const auto found = environment.find(name);
    if (found == environment.end() || found->second.empty()) {
        return std::nullopt;
    }
    return Setting{found->second, Setting::Layer::environment, name};
}

uint32_t parse_count(std::string_view key, const Setting &setting) {
    uint32_t count = 0;
    const char *end = setting.text.data() + setting.text.size();
    const auto [stop, error] = std::from_chars(setting.text.data(), end, count);
    if (error != std::errc() || stop != end) {
        throw std::invalid_argument(
            fmt::format("the setting {} is '{}' (from {}); give a whole number, 0 or more", key,
                        setting.text, setting.origin));
    }
    return count;
}

// An unknown key may be a plugin's, so it is never an error.
void warn_if_mistyped(const std::string &key, const Setting &setting) {
    std::vector<std::string> keys;
    for (const Definition &definition : definitions) {
        keys.emplace_back(definition.key);
    }
    if (const std::string nearest = nearest_word(key, keys); !nearest.empty()) {
        log_warning(fmt::format("there is no setting {} (from {}); did you mean {}?", key,
                                setting.origin, nearest));
    }
}

} // namespace

Settings::Settings(Environment environment) : environment_(std::move(environment)) {
    for (const Definition &definition : definitions) {
        set(definition.key, {definition.default_text, Setting::Layer::built_in, "default"});
        if (const auto setting = find_variable(environment_, variable_name(definition.key))) {
            set(definition.key, *setting);
        }
    }
}

Settings Settings::from_process_environment() {
    Environment environment;
    for (char **variable = environ; *variable; ++variable) {
        const std::string_view entry = *variable;
        const size_t equals = entry.find('=');
        if (entry.starts_with("BACKPLANE_") && equals != std::string_view::npos) {
            environment.emplace(entry.substr(0, equals), entry.substr(equals + 1));
        }
    }
    return Settings(std::move(environment));
}

void Settings::set(const std::string &key, Setting setting) {
    const Definition *definition = find_definition(key);
    if (!definition) {
        warn_if_mistyped(key, setting);
    } else if (definition->type == Type::count) {
        parse_count(key, setting);
    }
    if (const auto current = find(key); !current || current->layer <= setting.layer) {
        values_[key] = std::move(setting);
    }
}

void Settings::assign(std::string_view assignment) {
    const size_t equals = assignment.find('=');
    if (equals == 0 || equals == std::string_view::npos) {
        throw std::invalid_argument(
            fmt::format("'{}' is not KEY=VALUE, such as threads=4", assignment));
    }
    set(std::string(assignment.substr(0, equals)),
        {std::string(assignment.substr(equals + 1)), Setting::Layer::flag, "--set"});
}

std::optional<Setting> Settings::find(const std::string &key) const {
    if (const auto found = values_.find(key); found != values_.end()) {
        return found->second;
    }
    return find_variable(environment_, variable_name(key));
}

std::string Settings::variable(const std::string &name) const {
    return find_variable(environment_, name).value_or(Setting{}).text;
}

uint32_t Settings::count(const std::string &key) const {
    return parse_count(key, values_.at(key));
}

std::vector<std::filesystem::path> Settings::paths(const std::string &key) const {
    const std::vector<std::string> entries = split_list(values_.at(key).text, ':');
    return {entries.begin(), entries.end()};
}

} // namespace backplane
