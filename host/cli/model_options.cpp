#include "model_options.hpp"

#include "pull.hpp"

namespace backplane {

ModelOptions::ModelOptions(CommandLine &line) {
    line.option("-m,--model", "MODEL", path_, "A model file, or a Hugging Face folder");
    line.option("-hf,--hf-repo", "OWNER/REPO[:QUANT]", repository_,
                "A model on Hugging Face, downloaded once");
    line.flag("--no-mmap", no_mmap_, "Read the model instead of mapping it");
}

Model ModelOptions::load() const {
    if (path_.empty() && repository_.empty()) {
        throw UsageError("no model was given; name one with -m MODEL or -hf OWNER/REPO");
    }
    if (!path_.empty() && !repository_.empty()) {
        throw UsageError("-m and -hf each name a model; give only one of them");
    }
    return load_model(path_.empty() ? fetch_model(repository_) : path_, {.map = !no_mmap_});
}

} // namespace backplane
