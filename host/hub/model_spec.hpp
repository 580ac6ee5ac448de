// OWNER/REPO[:QUANT], and which of a repository's files it means.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace backplane::hub {

struct ModelSpec {
    // Throws std::invalid_argument.
    static ModelSpec parse(std::string_view text);

    std::string owner;
    std::string name;
    std::string quant; // or the name of a GGUF file; may be empty

    std::string repository() const { return owner + '/' + name; }
};

struct Selection {
    std::vector<std::string> files; // none if the repository has no such model
    std::string model;              // the one to open; empty for the folder as a whole
};

Selection select_files(const ModelSpec &spec, const std::vector<std::string> &available);

// Says why a selection came out empty, and what there is instead.
std::string explain_empty_selection(const ModelSpec &spec,
                                    const std::vector<std::string> &available);

} // namespace backplane::hub
