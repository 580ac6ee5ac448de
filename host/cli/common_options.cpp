#include "common_options.hpp"

#include "log.hpp"
#include "process.hpp"
#include "pull.hpp"

namespace backplane {

size_t common_option_words(const std::string &word) {
    const std::string option = word.substr(0, word.find('='));
    if (option == "--set" || option == "--plugin" || option == "--plugin-dir") {
        return option == word ? 2 : 1;
    }
    return word == "--json" || word == "--cluster" || word == "--verbose" || word == "-v" ? 1 : 0;
}

CommonOptions::CommonOptions(CommandLine &line, ReadSettings moment) {
    line.flag("--json", json, "Print the result as JSON");
    line.add({"-v,--verbose", "", "Say more on standard error",
              [](const std::string &) { set_verbose(true); }});
    line.option("--set", "KEY=VALUE", assignments, "Override a setting (repeatable)");
    line.option("--plugin", "FILE", plugins.files, "Load this plugin too (repeatable)");
    line.option("--plugin-dir", "DIR", plugins.directories,
                "Look for plugins here instead (repeatable)");
    if (moment == ReadSettings::when_parsed) {
        line.when_parsed([this] { read_settings(); });
    }
}

void CommonOptions::read_settings() {
    try {
        settings = Settings::from_process_environment(assignments);
    } catch (const BadSetting &error) {
        if (error.layer == Setting::Layer::flag) {
            throw UsageError(error.what());
        }
        throw;
    }
    if (settings.boolean("offline")) {
        forbid_downloads(settings.find("offline")->origin);
    }
}

Registry CommonOptions::open_registry(std::string_view device_text) const {
    if (json) {
        reserve_standard_output();
    }
    RegistryOptions options = plugins;
    options.wanted_kinds = wanted_kinds(device_text);
    options.only_for_default = plugins.only_for_default && device_text.empty();
    Registry registry(settings, options);
    settings.warn_of_mistyped_plugin_keys();
    return registry;
}

} // namespace backplane
