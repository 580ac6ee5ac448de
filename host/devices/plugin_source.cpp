#include "plugin_source.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "conventions.hpp"
#include "installation.hpp"
#include "log.hpp"
#include "words.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

void add_once(std::vector<fs::path> &paths, const fs::path &path) {
    const auto is_same = [&](const fs::path &other) {
        std::error_code ignored;
        return other == path || fs::equivalent(other, path, ignored);
    };
    if (std::ranges::none_of(paths, is_same)) {
        paths.push_back(path);
    }
}

std::vector<fs::path> shared_objects_in(const fs::path &directory) {
    std::vector<fs::path> files;
    std::error_code error;
    for (const fs::directory_entry &entry : fs::directory_iterator(directory, error)) {
        const std::string suffix = entry.path().extension().string();
        if ((file_names_have_case ? suffix : lower_case(suffix)) == library_suffix) {
            files.push_back(entry.path());
        } else {
            log_verbose(fmt::format("{} is skipped: its name does not end in {}",
                                    entry.path().string(), library_suffix));
        }
    }
    if (error && error != std::errc::no_such_file_or_directory) {
        log_warning(
            fmt::format("cannot look for plugins in {}: {}", directory.string(), error.message()));
    }
    std::ranges::sort(files);
    return files;
}

} // namespace

std::vector<fs::path> plugin_directories(const Settings &settings, std::vector<fs::path> given) {
    if (given.empty()) {
        given = settings.paths("plugins.path");
    }
    if (given.empty()) {
        given = {plugin_directory(), third_party_plugin_directory()};
    }
    std::ranges::copy(settings.paths("plugins.extra_path"), std::back_inserter(given));

    std::vector<fs::path> directories;
    for (const fs::path &directory : given) {
        if (!directory.empty()) {
            add_once(directories, fs::absolute(directory));
        }
    }
    return directories;
}

std::vector<fs::path> plugin_files(const std::vector<fs::path> &given,
                                   const std::vector<fs::path> &directories) {
    std::vector<fs::path> files;
    for (const fs::path &file : given) {
        // The dynamic loader would look for a bare name along its own search path.
        add_once(files, fs::current_path() / file);
    }
    for (const fs::path &directory : directories) {
        for (const fs::path &file : shared_objects_in(directory)) {
            add_once(files, file);
        }
    }
    return files;
}

} // namespace backplane
