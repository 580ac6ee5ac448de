#include <fmt/core.h>

#include "commands.hpp"
#include "common_options.hpp"
#include "json_output.hpp"

namespace backplane {

void version_command(CommandLine &line) {
    CommonOptions common(line, CommonOptions::ReadSettings::on_request);
    line.parse();

    const std::string abi = fmt::format("{}.{}", BP_ABI_MAJOR, BP_ABI_MINOR);
    if (common.json) {
        print_json({{"version", BACKPLANE_VERSION}, {"abi", abi}});
    } else {
        fmt::print("Backplane {}, plugin ABI {}\n", BACKPLANE_VERSION, abi);
    }
}

} // namespace backplane
