#include "worker.hpp"

#include <fmt/core.h>

#include "installation.hpp"

namespace backplane::check {

// With no fork, a helper makes the worker anew from its arguments: see helper_windows.cpp.
ChildProcess start_worker(Worker worker, size_t skipped) {
    std::vector<std::string> arguments = {
        worker.file.string(), worker.options.filter, worker.options.name,
        std::to_string(worker.options.thread_count), std::to_string(skipped)};
    for (const auto &[key, setting] : worker.settings.values()) {
        if (setting.layer == Setting::Layer::flag) {
            arguments.push_back(key + "=" + setting.text);
        }
    }
    const std::filesystem::path helper = helper_path("check");
    try {
        return {helper, arguments, stderr};
    } catch (const std::system_error &error) {
        throw std::runtime_error(fmt::format(
            "cannot run {}: {}; install it with backplane, or set plugins.probe to false",
            helper.string(), error.code().message()));
    }
}

} // namespace backplane::check
