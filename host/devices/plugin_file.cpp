#include "plugin_file.hpp"

#include <algorithm>
#include <string>

#include "backplane/plugin.h"
#include "file_trust.hpp"
#include "library_file.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

// The loader would wait for ever on a pipe.
std::optional<std::string> what_else_it_is(const fs::path &path) {
    std::error_code error;
    switch (fs::status(path, error).type()) {
    case fs::file_type::regular:
        return std::nullopt;
    case fs::file_type::not_found:
        return fs::is_symlink(path, error)
                   ? "it is a link to " + fs::read_symlink(path, error).string() +
                         ", which does not exist"
                   : "there is no file at this path";
    case fs::file_type::none:
        return "it cannot be reached: " + error.message();
    case fs::file_type::directory:
        return "it is a directory";
    case fs::file_type::fifo:
        return "it is a named pipe";
    case fs::file_type::socket:
        return "it is a socket";
    default:
        return "it is a device node";
    }
}

} // namespace

std::optional<Verdict> objection_to(const fs::path &file) {
    if (const auto reason = what_else_it_is(file)) {
        return Verdict{PluginStatus::invalid, *reason, "put a plugin's file here, or remove it"};
    }
    if (const auto exposure = exposure_to_other_users(file)) {
        return Verdict{PluginStatus::invalid,
                       "other users could write or replace it, and this process runs as root or "
                       "setuid: " +
                           *exposure,
                       "use `chown root` and `chmod go-w` there, or run as an ordinary user"};
    }
    const LibraryFile library = read_library_file(file);
    if (library.exports && std::ranges::count(*library.exports, BP_PLUGIN_ENTRY_SYMBOL) == 0) {
        return verdict_without_entry();
    }
    return library.defect;
}

Verdict verdict_without_entry() {
    return {PluginStatus::invalid, "it does not export " BP_PLUGIN_ENTRY_SYMBOL,
            "if it is no plugin, move it out of the plugin directory"};
}

} // namespace backplane
