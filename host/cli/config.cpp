#include <algorithm>
#include <cctype>

#include <fmt/core.h>

#include "commands.hpp"
#include "common_options.hpp"
#include "conventions.hpp"
#include "file.hpp"
#include "file_lock.hpp"
#include "installation.hpp"
#include "json_output.hpp"
#include "log.hpp"
#include "setting_places.hpp"
#include "setting_table.hpp"
#include "settings_file.hpp"
#include "words.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;
using Layer = Setting::Layer;

const char *layer_name(Layer layer) {
    constexpr const char *names[] = {"default", "system", "site", "user", "environment", "flag"};
    return names[static_cast<size_t>(layer)];
}

Json json_value(const std::string &key, const std::string &text) {
    const SettingDefinition *definition = find_definition(key);
    const SettingType type = definition ? definition->type : SettingType::text;
    switch (type) {
    case SettingType::boolean:
        return text == "true";
    case SettingType::count:
        return parse_count(text).value();
    case SettingType::seconds:
        return parse_seconds(text).value();
    default:
        return list_separator(type) ? Json(split_list(text, list_separator(type))) : Json(text);
    }
}

Json to_json(const std::string &key, const Setting &setting) {
    return {{"key", key},
            {"value", json_value(key, setting.text)},
            {"layer", layer_name(setting.layer)},
            {"origin", setting.origin}};
}

std::vector<SettingsFile> files_read() {
    return settings_files(process_environment(), system_settings_directory());
}

bool is_present(const fs::path &path) {
    std::error_code ignored;
    return fs::exists(path, ignored);
}

void show_as_json(const Settings &settings) {
    Json listing = {{"settings", Json::array()}, {"files", Json::array()}};
    for (const auto &[key, setting] : settings.values()) {
        listing["settings"].push_back(to_json(key, setting));
    }
    for (const auto &[path, layer] : files_read()) {
        listing["files"].push_back(
            {{"path", path.string()}, {"layer", layer_name(layer)}, {"exists", is_present(path)}});
    }
    print_json(listing);
}

// The listing is itself a settings file.
void show_as_toml(const Settings &settings) {
    for (const auto &[key, setting] : settings.values()) {
        const SettingDefinition *definition = find_definition(key);
        if (definition && is_verbose()) {
            fmt::print("# {}\n", definition->meaning);
        }
        fmt::print("{:<44} # {}\n", key + " = " + toml_value(definition, setting.text),
                   setting.origin);
    }
    fmt::print("\n# Files, of which the later wins:\n");
    for (const auto &[path, layer] : files_read()) {
        fmt::print("#   {:<7}{}{}\n", layer_name(layer), path.string(),
                   is_present(path) ? "" : " (absent)");
    }
}

void get(const CommonOptions &common, const std::string &key) {
    const std::optional<Setting> setting = common.settings.find(key);
    if (!setting) {
        std::vector<std::string> keys;
        for (const auto &[known, value] : common.settings.values()) {
            keys.push_back(known);
        }
        const std::string nearest = nearest_word(key, keys);
        throw std::runtime_error(fmt::format("{} is not set; {}", key,
                                             nearest.empty() ? "`config show` lists what is"
                                                             : "did you mean " + nearest + "?"));
    }
    if (common.json) {
        print_json(to_json(key, *setting));
    } else {
        fmt::print("{}\n", setting->text);
    }
}

SettingsFile file_to_change(bool system, bool site) {
    if (system && site) {
        throw UsageError("--system and --site each name a file; give only one of them");
    }
    const Settings::Environment environment = process_environment();
    const SettingsFile file =
        system ? SettingsFile{system_settings_directory() / "config.toml", Layer::system}
        : site ? SettingsFile{site_settings_file(environment), Layer::site}
               : SettingsFile{user_settings_file(environment), Layer::user};
    if (file.path.empty()) {
        throw std::runtime_error(fmt::format("there is no {} file to change; set {}",
                                             layer_name(file.layer),
                                             site ? site_variable : user_folder_variables));
    }
    return file;
}

void check_spelling(const std::string &key) {
    const auto is_bare = [](unsigned char c) {
        return std::isalnum(c) || c == '_' || c == '-' || c == '.';
    };
    if (!std::ranges::all_of(key, is_bare) || ("." + key + ".").find("..") != std::string::npos) {
        throw UsageError(fmt::format("'{}' is no key; a key is like threads or plugins.path", key));
    }
}

// As it is to be stored: a relative path would mean another place in the file than it does here.
std::string checked_text(const std::string &key, const std::string &value) {
    try {
        Settings().set(key, {value, Layer::flag, "config set"});
        static_cast<void>(Json(value).dump());
    } catch (const BadSetting &error) {
        throw UsageError(error.what());
    } catch (const Json::type_error &) {
        throw UsageError(fmt::format("the value of {} is not UTF-8, as TOML must be", key));
    }
    const SettingDefinition *definition = find_definition(key);
    const PathBases bases = {home_directory(process_environment()), fs::current_path()};
    return definition ? normal_text(definition->type, value, bases).value() : value;
}

// Without a value, takes the key out. A link stays a link, and the file keeps its permissions.
void rewrite(const fs::path &named, const std::string &key,
             const std::optional<std::string> &text) {
    if (!text && !is_present(named)) {
        return;
    }
    const fs::path path = fs::weakly_canonical(named);
    std::error_code error;
    if (fs::create_directories(path.parent_path(), error); error) {
        throw std::system_error(error, "cannot create " + path.parent_path().string());
    }
    const FileLock lock(path.parent_path(), "another change to " + named.string());
    const fs::file_status status = fs::status(path);
    const std::string before = fs::exists(status) ? read_settings_text(path) : "";

    const SettingDefinition *definition = find_definition(key);
    std::string after = text ? with_setting(before, named, key, toml_value(definition, *text))
                             : without_setting(before, named, key);
    if (!text && definition && definition->former_key) {
        after = without_setting(after, named, definition->former_key);
    }
    if (after != before) {
        OutputFile file(path);
        file.write(0, std::as_bytes(std::span(after)));
        file.commit();
        if (fs::exists(status)) {
            fs::permissions(path, status.permissions());
        }
    }
}

// Another file may be broken, which is no reason to fail a change that has been made.
void warn_if_overridden(const std::string &key, const SettingsFile &file) {
    std::string problem;
    set_log_sink([](LogLevel, std::string_view) {}); // the key has had its warning
    try {
        const auto setting = Settings::from_process_environment().find(key);
        if (setting && !setting->origin.starts_with(file.path.string() + ":")) {
            problem = fmt::format("{} overrides the new value of {}", setting->origin, key);
        }
    } catch (const std::exception &error) {
        problem = error.what();
    }
    set_log_sink({});
    if (!problem.empty()) {
        log_warning(problem);
    }
}

void change(const SettingsFile &file, const std::string &given_key,
            const std::optional<std::string> &value, bool json) {
    check_spelling(given_key);
    const SettingDefinition *definition = find_definition(given_key);
    const std::string key = definition ? definition->key : given_key;
    const auto text = value ? std::optional(checked_text(given_key, *value)) : std::nullopt;
    rewrite(file.path, key, text);
    if (text) {
        warn_if_overridden(key, file);
    }
    if (json) {
        print_json({{"key", key},
                    {"value", text ? json_value(key, *text) : Json()},
                    {"path", file.path.string()}});
    }
}

} // namespace

void config_command(CommandLine &line) {
    CommonOptions common(line, CommonOptions::ReadSettings::on_request);
    std::string action;
    std::optional<std::string> key;
    std::optional<std::string> value;
    bool system = false;
    bool site = false;
    line.positional("ACTION", action, "show, get KEY, set KEY VALUE, or unset KEY");
    line.positional("[KEY]", key, "A setting, such as plugins.path");
    const std::string of_lists = fmt::format(
        "Its value; in a list, {}s part paths and commas part names", path_list_separator_name);
    line.positional("[VALUE]", value, of_lists.c_str());
    line.flag("--system", system, "Change the system's file, not the user's");
    line.flag("--site", site, "Change the file that BACKPLANE_SITE_CONFIG names");
    line.parse();

    const std::string form = action + (key ? " KEY" : "") + (value ? " VALUE" : "");
    if (form == "set KEY VALUE" || form == "unset KEY") {
        change(file_to_change(system, site), *key, value, common.json);
        return;
    }
    if (form != "show" && form != "get KEY") {
        throw UsageError("config takes show, get KEY, set KEY VALUE or unset KEY");
    }
    if (system || site) {
        throw UsageError("--system and --site go only with set and unset");
    }
    common.read_settings();
    if (key) {
        get(common, *key);
    } else if (common.json) {
        show_as_json(common.settings);
    } else {
        show_as_toml(common.settings);
    }
}

} // namespace backplane
