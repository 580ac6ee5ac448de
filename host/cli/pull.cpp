#include "pull.hpp"

#include <fmt/core.h>

#include "commands.hpp"
#include "common_options.hpp"
#include "helper_program.hpp"
#include "json_output.hpp"

namespace backplane {
namespace {

// Held for the whole process, so that no command can forget to pass it on.
std::string forbidding_origin;
bool fetches_projectors = true;

} // namespace

void forbid_downloads(std::string origin) {
    forbidding_origin = std::move(origin);
}

void fetch_projectors(bool fetches) {
    fetches_projectors = fetches;
}

std::filesystem::path fetch_model(std::string_view spec) {
    const auto [status, output] = run_helper(
        "pull", {std::string(spec), forbidding_origin, fetches_projectors ? "projector" : ""});
    if (status == 2) {
        throw UsageError(output);
    }
    if (status != 0) {
        throw std::runtime_error(
            output.empty() ? fmt::format("the download helper failed with status {}", status)
                           : output);
    }
    return output;
}

void pull_command(CommandLine &line) {
    CommonOptions common(line);
    std::string spec;
    line.positional("REPO", spec, "A model on Hugging Face: OWNER/REPO[:QUANT], or its URL");
    line.parse();

    const std::string path = fetch_model(spec).string();
    if (common.json) {
        print_json({{"path", path}});
    } else {
        fmt::print("{}\n", path);
    }
}

} // namespace backplane
