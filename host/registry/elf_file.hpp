// A shared object, judged by its bytes. The dynamic loader calls one of another architecture
// missing, dies on one that is cut off, and runs the constructors of one that is no plugin.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "verdict.hpp"

namespace backplane {

struct ElfFile {
    std::optional<Verdict> defect; // why this process cannot load it

    // The symbols that it defines for others, but for those that linkers add. Unknown for a file
    // that was stripped of its section table.
    std::optional<std::vector<std::string>> exports;
};

// `path` must name a regular file.
ElfFile read_elf_file(const std::filesystem::path &path);

} // namespace backplane
