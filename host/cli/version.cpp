#include <fmt/core.h>

#include "commands.hpp"
#include "common_options.hpp"
#include "json_output.hpp"
#include "release.hpp"

namespace backplane {

void version_command(CommandLine &line) {
    CommonOptions common(line, CommonOptions::ReadSettings::on_request);
    line.parse();

    const std::string abi = fmt::format("{}.{}", BP_ABI_MAJOR, BP_ABI_MINOR);
    if (common.json) {
        print_json({{"version", release()}, {"abi", abi}});
    } else {
        fmt::print("Backplane {}, plugin ABI {}\n", release(), abi);
    }
}

} // namespace backplane
