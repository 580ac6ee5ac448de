#include "settings.hpp"

#include <algorithm>
#include <mutex>
#include <set>

#include <fmt/format.h>

#include "conventions.hpp"
#include "installation.hpp"
#include "log.hpp"
#include "setting_places.hpp"
#include "setting_table.hpp"
#include "settings_file.hpp"
#include "words.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;
using Layer = Setting::Layer;

constexpr std::string_view variable_prefix = "BACKPLANE_";

// A second name for that of plugins.path.
constexpr const char *plugin_path_variable = "BACKPLANE_PLUGIN_PATH";

// The server's key is one of them, and must stay out of listings.
bool stands_for_no_setting(const std::string &name) {
    return !name.starts_with(variable_prefix) || name == site_variable ||
           name == plugin_path_variable || name == "BACKPLANE_API_KEY" ||
           name == "BACKPLANE_SYSROOT";
}

std::optional<Setting> find_variable(const Settings::Environment &environment,
                                     const std::string &name) {
    const auto found = environment.find(name);
    if (found == environment.end() || found->second.empty()) {
        return std::nullopt;
    }
    return Setting{found->second, Layer::environment, name};
}

// BACKPLANE_CUDA_SEARCH_PATH is cuda.search_path.
std::string likely_key(const std::string &variable) {
    std::string key = lower_case(variable.substr(variable_prefix.size()));
    if (const size_t underscore = key.find('_'); underscore != std::string::npos) {
        key[underscore] = '.';
    }
    return key;
}

[[noreturn]] void refuse(const std::string &key, const Setting &setting, SettingType type) {
    throw BadSetting(setting.layer, fmt::format("the setting {} is '{}' (from {}); give {}", key,
                                                setting.text, setting.origin, expected_text(type)));
}

void warn_of_unknown_key(const std::string &key, const Setting &setting,
                         const std::string &nearest) {
    log_warning(fmt::format("there is no setting {} (from {}); {}", key, setting.origin,
                            nearest.empty() ? "it is ignored" : "did you mean " + nearest + "?"));
}

std::string_view table_of(std::string_view key) {
    return key.substr(0, key.find('.'));
}

std::string_view last_part(std::string_view key) {
    return key.substr(key.rfind('.') + 1);
}

} // namespace

struct Settings::AskedKeys {
    std::mutex mutex;
    std::set<std::string> keys;
};

Settings::Settings(Environment environment) : Settings(std::move(environment), Sources{}) {}

Settings::Settings(Environment environment, const Sources &sources)
    : table_(sources.table), environment_(std::move(environment)),
      asked_(std::make_shared<AskedKeys>()) {
    for (const SettingDefinition &definition : table_) {
        values_[definition.key] = {definition.default_text, Layer::built_in, "default"};
    }
    values_["cache_dir"] = {default_cache_directory(environment_).string(), Layer::built_in,
                            "default"};

    std::vector<Entry> entries;
    if (sources.system_directory) {
        for (const auto &[path, layer] : settings_files(environment_, *sources.system_directory)) {
            std::ranges::move(read_file(path, layer), std::back_inserter(entries));
        }
    }
    std::ranges::move(read_environment(), std::back_inserter(entries));
    std::ranges::transform(sources.assignments, std::back_inserter(entries), read_assignment);
    apply(entries);
}

Settings Settings::from_process_environment(const std::vector<std::string> &assignments) {
    return {process_environment(), {system_settings_directory(), assignments}};
}

std::vector<Settings::Entry> Settings::read_file(const fs::path &path, Layer layer) const {
    if (layer == Layer::system && is_planted(path)) {
        log_warning(fmt::format("going without the settings in {}: the file belongs to another "
                                "user; make the administrators its owner, or remove it",
                                path.string()));
        return {};
    }
    std::string text;
    try {
        text = read_settings_text(path);
    } catch (const std::system_error &error) {
        // The home may be another user's, as under sudo. The site's file was asked for by name.
        if (layer == Layer::site || error.code() != std::errc::no_such_file_or_directory) {
            log_warning(fmt::format("going without the settings in {}: {}", path.string(),
                                    error.code().message()));
        }
        return {};
    }

    std::vector<Entry> entries;
    for (const FileSetting &found : parse_settings(text, path)) {
        Setting setting{found.text, layer, fmt::format("{}:{}", path.string(), found.line)};
        const SettingDefinition *definition = find_definition(found.key, table_);
        if (found.entries) {
            const SettingType type = definition ? definition->type : plugin_list_type(found.key);
            const std::string separator(1, list_separator(type));
            const auto is_cut = [&](const std::string &entry) {
                return entry.find(separator) != std::string::npos;
            };
            if (definition &&
                (!list_separator(type) || std::ranges::any_of(*found.entries, is_cut))) {
                refuse(found.key, setting, type);
            }
            setting.text = fmt::to_string(fmt::join(*found.entries, separator));
        }
        // A former key goes first, so that the present one wins in a file that has both.
        const bool is_former = definition && found.key != definition->key;
        entries.insert(is_former ? entries.begin() : entries.end(),
                       {found.key, std::move(setting), path.parent_path()});
    }
    return entries;
}

std::vector<Settings::Entry> Settings::read_environment() const {
    std::vector<Entry> entries;
    std::vector<std::string> known;
    const auto read = [&](const char *key, const std::string &name) {
        known.push_back(name);
        if (const auto setting = find_variable(environment_, name)) {
            entries.push_back({key, *setting});
        }
    };
    for (const SettingDefinition &definition : table_) {
        if (definition.former_key) {
            read(definition.former_key, variable_name(definition.former_key));
        }
        read(definition.key, variable_name(definition.key));
    }
    if (!split_list(variable(plugin_path_variable), path_list_separator).empty()) {
        read("plugins.path", plugin_path_variable);
    }

    known.emplace_back(site_variable);
    for (const auto &[name, value] : environment_) {
        if (!stands_for_no_setting(name) && !value.empty()) {
            if (const auto nearest = nearest_word(name, known);
                !nearest.empty() && nearest != name) {
                log_warning(fmt::format("{} is no setting; did you mean {}?", name, nearest));
            }
        }
    }
    return entries;
}

Settings::Entry Settings::read_assignment(std::string_view assignment) {
    const size_t equals = assignment.find('=');
    if (equals == 0 || equals == std::string_view::npos) {
        throw BadSetting(Layer::flag,
                         fmt::format("'{}' is not KEY=VALUE, such as threads=4", assignment));
    }
    return {std::string(assignment.substr(0, equals)),
            {std::string(assignment.substr(equals + 1)), Layer::flag, "--set"}};
}

// A site that serves two releases sets a renamed key under both names, and so has nothing to fix.
void Settings::apply(const std::vector<Entry> &entries) {
    std::set<std::string> needs_no_notice;
    for (const Entry &entry : entries) {
        needs_no_notice.insert(entry.key);
    }
    for (Entry entry : entries) {
        if (const SettingDefinition *definition = find_definition(entry.key, table_)) {
            const auto text = normal_text(definition->type, entry.setting.text,
                                          {home_directory(environment_), entry.folder});
            if (!text) {
                refuse(entry.key, entry.setting, definition->type);
            }
            if (needs_no_notice.insert(definition->key).second) {
                log_warning(fmt::format("the setting {} (from {}) is now called {}", entry.key,
                                        entry.setting.origin, definition->key));
            }
            entry.key = definition->key;
            entry.setting.text = *text;
        } else {
            warn_if_unknown(entry);
        }
        if (Setting &current = values_[entry.key]; current.layer <= entry.setting.layer) {
            current = std::move(entry.setting);
        }
    }
}

// A key in a table of its own may be that of a plugin which only some machines of a site have.
void Settings::warn_if_unknown(const Entry &entry) const {
    bool is_ours = entry.key.find('.') == std::string::npos;
    std::vector<std::string> keys;
    for (const SettingDefinition &definition : table_) {
        keys.emplace_back(definition.key);
        is_ours = is_ours || table_of(definition.key) == table_of(entry.key);
    }
    std::string nearest = nearest_word(lower_case(entry.key), keys);
    if (nearest.empty() && is_ours) {
        // In TOML it is easy to put a line under the wrong heading.
        const auto misplaced = std::ranges::find(keys, last_part(entry.key), last_part);
        nearest = misplaced == keys.end() ? "" : *misplaced;
    }
    if (is_ours || !nearest.empty()) {
        warn_of_unknown_key(entry.key, entry.setting, nearest);
    }
}

void Settings::warn_of_mistyped_plugin_keys() const {
    const std::map<std::string, Setting> all = values();
    std::unique_lock lock(asked_->mutex);
    const std::vector<std::string> asked(asked_->keys.begin(), asked_->keys.end());
    lock.unlock();

    for (const auto &[key, setting] : all) {
        // A key and its neighbour that are both set, as gpu1 and gpu2 may be, are no mistake.
        const std::string nearest = nearest_word(key, asked);
        if (!nearest.empty() && !find_definition(key, table_) && !all.contains(nearest) &&
            !find_variable(environment_, variable_name(nearest))) {
            warn_of_unknown_key(key, setting, nearest);
        }
    }
}

void Settings::set(const std::string &key, Setting setting) {
    apply({{key, std::move(setting)}});
}

void Settings::assign(std::string_view assignment) {
    apply({read_assignment(assignment)});
}

std::optional<Setting> Settings::find(const std::string &key) const {
    if (const SettingDefinition *definition = find_definition(key, table_)) {
        return values_.at(definition->key);
    }
    const std::lock_guard lock(asked_->mutex);
    asked_->keys.insert(key);

    const auto variable = find_variable(environment_, variable_name(key));
    const auto found = values_.find(key);
    const bool is_overridden =
        found == values_.end() || (variable && found->second.layer < Layer::environment);
    return is_overridden ? variable : found->second;
}

std::map<std::string, Setting> Settings::values() const {
    std::map<std::string, std::string> keys_by_variable;
    for (const auto &[key, setting] : values_) {
        keys_by_variable[variable_name(key)] = key;
    }
    std::map<std::string, Setting> all = values_;
    for (const auto &[name, value] : environment_) {
        if (stands_for_no_setting(name) || value.empty()) {
            continue;
        }
        const std::string key = keys_by_variable.emplace(name, likely_key(name)).first->second;
        if (!find_definition(key, table_) && all[key].layer < Layer::environment) {
            all[key] = {value, Layer::environment, name};
        }
    }
    return all;
}

std::string Settings::variable(const std::string &name) const {
    return find_variable(environment_, name).value_or(Setting{}).text;
}

const std::string &Settings::text(const std::string &key) const {
    return values_.at(key).text;
}

bool Settings::boolean(const std::string &key) const {
    return text(key) == "true";
}

uint32_t Settings::count(const std::string &key) const {
    return parse_count(text(key)).value();
}

double Settings::seconds(const std::string &key) const {
    return parse_seconds(text(key)).value();
}

std::vector<std::string> Settings::words(const std::string &key) const {
    return split_list(text(key), ',');
}

std::vector<fs::path> Settings::paths(const std::string &key) const {
    const std::vector<std::string> entries = split_list(text(key), path_list_separator);
    return {entries.begin(), entries.end()};
}

} // namespace backplane
