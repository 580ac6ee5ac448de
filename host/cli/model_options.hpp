// -m, -hf and --no-mmap: which model, and how to read it.
#pragma once

#include <filesystem>
#include <string>

#include "command_line.hpp"
#include "model.hpp"

namespace backplane {

class ModelOptions {
public:
    explicit ModelOptions(CommandLine &line);
    ModelOptions(const ModelOptions &) = delete;
    ModelOptions &operator=(const ModelOptions &) = delete;

    // Downloads the model first, if it has to.
    Model load() const;

private:
    std::filesystem::path path_;
    std::string repository_;
    bool no_mmap_ = false;
};

} // namespace backplane
