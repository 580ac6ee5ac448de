// One table of settings, filled in layers: defaults, files, the environment, then flags.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "setting_table.hpp"

namespace backplane {

struct Setting {
    // A later layer overrides an earlier one.
    enum class Layer { built_in, system, site, user, environment, flag };

    std::string text;
    Layer layer = Layer::built_in;
    std::string origin; // for people: "default", "FILE:LINE", "BACKPLANE_THREADS", "--set"
};

// A value of the wrong type, or an assignment that is none.
struct BadSetting : std::invalid_argument {
    BadSetting(Setting::Layer where, const std::string &message)
        : std::invalid_argument(message), layer(where) {}

    Setting::Layer layer;
};

// The host's own keys have a type, which is checked as a value is set. Any other key belongs to a
// plugin or to a later release, and is kept as text.
class Settings {
public:
    using Environment = std::map<std::string, std::string>;

    // What to read besides the environment, which names the site's and the user's file.
    struct Sources {
        std::optional<std::filesystem::path> system_directory; // without it, no file is read
        std::vector<std::string> assignments;                  // KEY=VALUE, as --set takes them
        SettingTable table = setting_table();
    };

    // Each throws for a file that is broken or a value of the wrong type, and warns of keys that
    // are unknown or renamed.
    explicit Settings(Environment environment = {});
    Settings(Environment environment, const Sources &sources);
    static Settings from_process_environment(const std::vector<std::string> &assignments = {});

    void set(const std::string &key, Setting setting);
    void assign(std::string_view assignment);

    std::optional<Setting> find(const std::string &key) const;

    // Every key that has a value. A plugin's variable counts under the key that it most likely has.
    std::map<std::string, Setting> values() const;

    // A BACKPLANE_* variable that stands for no setting; empty if it is not set.
    std::string variable(const std::string &name) const;

    // Returns whether such a variable is set, even to nothing.
    bool has_variable(const std::string &name) const { return environment_.contains(name); }

    // For the host's own keys, which always have a value.
    bool boolean(const std::string &key) const;
    uint32_t count(const std::string &key) const;
    double seconds(const std::string &key) const;
    const std::string &text(const std::string &key) const;
    std::vector<std::string> words(const std::string &key) const;
    std::vector<std::filesystem::path> paths(const std::string &key) const;

    // Only plugins know their keys. Once they have asked, of this object or of a copy, a key that
    // none asked for and that is near one of theirs is a mistake.
    void warn_of_mistyped_plugin_keys() const;

private:
    struct Entry {
        std::string key;
        Setting setting;
        std::filesystem::path folder; // of the file that it comes from
    };
    struct AskedKeys;

    std::vector<Entry> read_file(const std::filesystem::path &path, Setting::Layer layer) const;
    std::vector<Entry> read_environment() const;
    static Entry read_assignment(std::string_view assignment);
    void apply(const std::vector<Entry> &entries);
    void warn_if_unknown(const Entry &entry) const;

    SettingTable table_;
    // Plugins' keys are not known in advance, so their variables are looked up on demand.
    Environment environment_;
    std::map<std::string, Setting> values_;
    std::shared_ptr<AskedKeys> asked_;
};

} // namespace backplane
