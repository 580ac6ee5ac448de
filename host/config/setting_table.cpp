#include "setting_table.hpp"

#include <charconv>

#include <fmt/format.h>

#include "conventions.hpp"
#include "words.hpp"

namespace backplane {
namespace {

using enum SettingType;

// docs/settings.md has a row for each.
constexpr SettingDefinition definitions[] = {
    {"cache_dir", path, "", "Where compiled shaders and the like are kept"},
    {"models_dir", path, "", "A folder of models, which are then known by their names"},
    {"offline", boolean, "false", "Forbid downloads; models already in the cache still load"},

    {"cluster.timeout", seconds, "30", "How long a rank may be silent before its job is ended"},

    {"devices.gpu_only", boolean, "false", "Without --device, fail if there is no usable GPU"},
    {"devices.order", words, "", "Ids or plugins to prefer, and the order to use them in"},
    {"devices.use_all", boolean, "false",
     "Give a device that lacks operations all that it supports, even where that is slower"},

    {"plugins.disable", words, "", "Plugins to leave alone, by name"},
    {"plugins.extra_path", paths, "", "More directories to look for plugins in"},
    {"plugins.path", paths, "", "Directories to look for plugins in, instead of the built-in ones"},
    {"plugins.probe", boolean, "true", "Try each plugin in a child process before loading it"},
    {"plugins.timeout", seconds, "20", "How long a plugin may take to find its devices"},
    {"plugins.verify", boolean, "true", "Have each device compute a known answer before its use"},

    {"server.allowed_hosts", words, "",
     "Host names that a keyless server on the loopback answers to, besides its own"},

    {"speculation.enabled", boolean, "true",
     "Draft tokens from repetitions in the text and with the model's own head, where that pays"},
    {"speculation.exact", boolean, "false",
     "Draft only on devices where it cannot change a result"},

    {"expert_cache", count, "30",
     "The percentage of a layer's experts that a GPU caches, where not all of them fit"},
    {"expert_cache_at_once", boolean, "false",
     "Cache experts from the start, and not only once that is seen to pay"},
    {"gpu_memory", count, "0", "The most MiB to take of each GPU; 0 takes what is free"},
    {"stream_from", count, "0",
     "From this many tokens in a step, a GPU also computes the CPU's layers; 0 measures it"},
    {"threads", count, "0", "CPU threads; 0 follows the affinity mask and the cgroup quota"},
};

namespace fs = std::filesystem;

constexpr double max_seconds = 86400;

template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
    Number number{};
    const char *end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, number);
    return error == std::errc() && stop == end ? std::optional(number) : std::nullopt;
}

std::optional<std::string> normal_boolean(std::string_view text) {
    const std::string word = lower_case(text);
    if (word == "true" || word == "1" || word == "yes" || word == "on") {
        return "true";
    }
    if (word == "false" || word == "0" || word == "no" || word == "off") {
        return "false";
    }
    return std::nullopt;
}

std::string normal_path(std::string_view text, const PathBases &bases) {
    if (text.starts_with("~/") && !bases.home.empty()) {
        return (bases.home / text.substr(2)).string();
    }
    return text.empty() ? "" : (bases.folder / text).string();
}

std::string normal_list(SettingType type, std::string_view text, const PathBases &bases) {
    const char separator = list_separator(type);
    std::vector<std::string> entries = split_list(text, separator);
    for (std::string &entry : entries) {
        if (type == SettingType::paths) {
            entry = normal_path(entry, bases);
        } else {
            entry.erase(entry.find_last_not_of(' ') + 1).erase(0, entry.find_first_not_of(' '));
        }
    }
    std::erase(entries, "");
    return fmt::to_string(fmt::join(entries, std::string_view(&separator, 1)));
}

} // namespace

SettingTable setting_table() {
    return definitions;
}

const SettingDefinition *find_definition(std::string_view key, SettingTable table) {
    for (const SettingDefinition &definition : table) {
        if (key == definition.key || (definition.former_key && key == definition.former_key)) {
            return &definition;
        }
    }
    return nullptr;
}

std::optional<std::string> normal_text(SettingType type, std::string_view text,
                                       const PathBases &bases) {
    const auto provided = [&](bool is_valid) {
        return is_valid ? std::optional(std::string(text)) : std::nullopt;
    };
    switch (type) {
    case SettingType::boolean:
        return normal_boolean(text);
    case SettingType::count:
        return provided(parse_count(text).has_value());
    case SettingType::seconds:
        return provided(parse_seconds(text).has_value());
    case SettingType::path:
        return normal_path(text, bases);
    case SettingType::words:
    case SettingType::paths:
        return normal_list(type, text, bases);
    case SettingType::text:
        break;
    }
    return std::string(text);
}

std::string expected_text(SettingType type) {
    switch (type) {
    case SettingType::boolean:
        return "true or false";
    case SettingType::count:
        return "a whole number, 0 or more";
    case SettingType::seconds:
        return "a number of seconds, above 0 and up to 86400";
    case SettingType::path:
        return "one path";
    case SettingType::words:
        return "a list of names, none with a comma";
    case SettingType::paths:
        return fmt::format("a list of paths, none with a {}", path_list_separator_name);
    case SettingType::text:
        break;
    }
    return "one text";
}

char list_separator(SettingType type) {
    return type == SettingType::paths   ? path_list_separator
           : type == SettingType::words ? ','
                                        : '\0';
}

SettingType plugin_list_type(std::string_view key) {
    return key.ends_with("path") ? SettingType::paths : SettingType::words;
}

std::optional<uint32_t> parse_count(std::string_view text) {
    return parse_number<uint32_t>(text);
}

std::optional<double> parse_seconds(std::string_view text) {
    const std::optional<double> seconds = parse_number<double>(text);
    return seconds > 0 && seconds <= max_seconds ? seconds : std::nullopt;
}

} // namespace backplane
