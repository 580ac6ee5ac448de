// OWNER/REPO[:QUANT], and which of a repository's files it means.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "revision.hpp"

namespace backplane::hub {

struct ModelSpec {
    // Takes the URL of a repository or of a file in it too. Throws std::invalid_argument.
    static ModelSpec parse(std::string_view text);
    static bool is_url(std::string_view text);

    std::string owner;
    std::string name;
    std::string quant; // or the name of a GGUF file; may be empty

    std::string repository() const { return owner + '/' + name; }
};

// A model that a spec may mean.
struct Candidate {
    // This is the GGUF file to open, or empty for the safetensors folder.
    std::string model;
    // These are all the parts of a GGUF model, or a folder's files other than its weights. The
    // listing may lack some of them.
    std::vector<std::string> files;
    int rank = 0; // The lowest is wanted most.
};

// Returns the candidates, best first.
std::vector<Candidate> find_candidates(const ModelSpec &spec, const Listing &listing);

struct StoredModel {
    std::string stem; // the path of a GGUF model without its ending; empty for the folder
    Candidate files;  // of a folder, with its weights
};

// Returns every model among the files of `folder`.
std::vector<StoredModel> stored_models(const Listing &listing, const std::filesystem::path &folder);

// Returns the projector for images that goes with this GGUF model, or "" if the listing has none.
std::string projector_for(const std::string &model, const Listing &listing);

// Returns whether the first candidate is meant. It is not if there is none, or if nothing sets it
// before the others.
bool has_clear_choice(const std::vector<Candidate> &candidates);

// Says why there is no clear choice, and what there is instead.
std::string explain_no_choice(const ModelSpec &spec, const Listing &listing);

// Returns the names of a folder's weight files. If it has an index, that must be in `snapshot`.
std::vector<std::string> weight_files(const Listing &listing,
                                      const std::filesystem::path &snapshot);

} // namespace backplane::hub
