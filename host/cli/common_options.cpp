#include "common_options.hpp"

#include "log.hpp"

namespace backplane {

CommonOptions::CommonOptions(CommandLine &line) {
    line.flag("--json", json, "Print the result as JSON");
    line.add({"-v,--verbose", "", "Say more on standard error",
              [](const std::string &) { set_verbose(true); }});
    line.add({"--set", "KEY=VALUE", "Override a setting (repeatable)",
              [this](const std::string &assignment) {
                  try {
                      settings.assign(assignment);
                  } catch (const std::invalid_argument &error) {
                      throw UsageError(error.what());
                  }
              }});
    line.option("--plugin", "FILE", plugins.files, "Load this plugin too (repeatable)");
    line.option("--plugin-dir", "DIR", plugins.directories,
                "Look for plugins here instead (repeatable)");
}

Registry CommonOptions::open_registry(std::string_view device_text) const {
    RegistryOptions options = plugins;
    options.wanted_kinds = wanted_kinds(device_text);
    return Registry(settings, options);
}

} // namespace backplane
