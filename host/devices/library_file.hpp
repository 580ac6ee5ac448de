// A shared object or a DLL, judged by its bytes. The dynamic loader calls one of another
// architecture missing, dies on one that is cut off, and runs the constructors of one that is no
// plugin.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "verdict.hpp"

namespace backplane {

struct LibraryFile {
    std::optional<Verdict> defect; // why this process cannot load it

    // The symbols that it defines for others, but for those that linkers add. Unknown for a file
    // that was stripped of its section table.
    std::optional<std::vector<std::string>> exports;

    // The libraries that it needs. Only for Windows, whose loader does not say which is missing.
    std::vector<std::string> imports;
};

// `path` must name a regular file.
LibraryFile read_library_file(const std::filesystem::path &path);

} // namespace backplane
