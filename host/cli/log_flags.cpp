#include "log_flags.hpp"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <memory>
#include <system_error>

#include "console.hpp"
#include "log.hpp"

namespace backplane {

LogFlags::LogFlags(CommandLine &line) {
    line.option("-lv,--verbosity", "N", level_,
                "1 for errors, 2 for warnings too, and 4 as -v (default: 3)");
    line.flag("--log-disable", is_disabled_, "Write only errors");
    line.option("--log-file", "FILE", file_, "Add the messages to this file too");
    line.when_parsed([this] { redirect(); });
}

void LogFlags::redirect() const {
    if (level_ > usual_level) {
        set_verbose(true);
    }
    const LogLevel last = is_disabled_ || level_ <= 1 ? LogLevel::error
                          : level_ < usual_level      ? LogLevel::warning
                                                      : LogLevel::verbose;
    if (last == LogLevel::verbose && file_.empty()) {
        return;
    }
    const auto file = std::make_shared<std::ofstream>();
    if (!file_.empty()) {
        file->open(std::filesystem::path(file_), std::ios::app);
        if (!*file) {
            throw std::system_error(errno, std::generic_category(), "cannot write " + file_);
        }
    }
    set_log_sink([last, file](LogLevel level, std::string_view message) {
        if (level <= last) {
            write_to_standard_error(level, message);
            *file << escape_controls(message) << '\n' << std::flush;
        }
    });
}

} // namespace backplane
