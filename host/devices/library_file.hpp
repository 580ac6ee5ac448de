// Judges a shared object or a DLL by its bytes. The dynamic loader calls one of another
// architecture missing, dies on one that is cut off, and runs the constructors of any library.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "verdict.hpp"

namespace backplane {

struct LibraryFile {
    std::optional<Verdict> defect; // why this process cannot load it

    // These are the symbols that it defines for others, without those that linkers add. They are
    // unknown for a file that was stripped of its section table.
    std::optional<std::vector<std::string>> exports;

    // These are the libraries that it needs. Only Windows, whose loader does not say which one is
    // missing, fills them in.
    std::vector<std::string> imports;
};

// `path` must name a regular file.
LibraryFile read_library_file(const std::filesystem::path &path);

} // namespace backplane
