// One table of settings, filled in layers: defaults, the environment, then flags.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace backplane {

struct Setting {
    // A later layer overrides an earlier one.
    enum class Layer { built_in, environment, flag };

    std::string text;
    Layer layer = Layer::built_in;
    std::string origin; // for people: "default", "BACKPLANE_THREADS", "--set"
};

// The host's own keys have a type, which is checked as a value is set. Any other key belongs to a
// plugin, and is kept as text.
class Settings {
public:
    using Environment = std::map<std::string, std::string>;

    // Throws if a variable holds a value of the wrong type.
    explicit Settings(Environment environment = {});
    static Settings from_process_environment();

    // Throws std::invalid_argument for a value of the wrong type.
    void set(const std::string &key, Setting setting);

    // Takes KEY=VALUE, as --set does.
    void assign(std::string_view assignment);

    std::optional<Setting> find(const std::string &key) const;

    // A BACKPLANE_* variable that stands for no setting; empty if it is not set.
    std::string variable(const std::string &name) const;

    // For the host's own keys, which always have a value.
    uint32_t count(const std::string &key) const;
    std::vector<std::filesystem::path> paths(const std::string &key) const;

private:
    // Plugins' keys are not known in advance, so their variables are looked up on demand.
    Environment environment_;
    std::map<std::string, Setting> values_;
};

} // namespace backplane
