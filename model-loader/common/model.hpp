// Holds one description of a model, whatever file it came from.
//
// It speaks GGUF's language: every reader gives metadata GGUF's keys, and tensors GGUF's names,
// shapes and row order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backplane/blocks.h"
#include "metadata.hpp"

namespace backplane {

// Works like bp_traits, but also knows the types of GGUF files that no backend runs.
bp_type_traits stored_traits(bp_type type);

struct Tensor {
    std::string name;
    bp_type type = BP_TYPE_F32;
    std::vector<uint64_t> shape; // the contiguous dimension first

    // Copies whole rows, and keeps nothing resident. Safe to call from several threads.
    std::function<void(uint64_t offset, std::span<std::byte> destination)> read;

    // This is null unless the file is mapped and holds the tensor in exactly this form.
    const std::byte *mapping = nullptr;

    // This is the file's own name for a type that no longer exists, and that `read` widens to
    // `type`.
    std::string_view retired_type;

    uint32_t hints = 0; // those of BP_WEIGHT_* that are facts of the checkpoint

    uint64_t element_count() const;
    uint64_t byte_count() const;   // 0 for a type that stored_traits() does not know
    std::string type_name() const; // or its number
};

struct Adapter;

struct Model {
    std::filesystem::path path;
    std::string format;   // "ggml", "ggmf", "ggjt", "gguf" or "safetensors"
    uint32_t version = 0; // 0 where the format has none
    uint32_t parts = 1;
    Metadata metadata;
    std::vector<Tensor> tensors; // they keep their files open

    std::vector<std::filesystem::path> files; // the parts, unless `path` is a folder
    std::vector<std::string> notices;         // what its user should be told, a clause each

    // The tower for images and the adapters, which additions.hpp attaches to a loaded model.
    std::shared_ptr<const Model> tower;
    std::vector<std::shared_ptr<const Adapter>> adapters;
    bool switches_adapters = false; // whether requests may give them other scales

    // A head that drafts tokens, from the model's folder or from a file beside it. One that is part
    // of the model's own GGUF file is among its tensors.
    std::shared_ptr<const Model> draft_head;

    // Returns a description such as "ggjt v1" or "gguf v3 in 2 parts".
    std::string container() const;

    // Returns one line for the log: the name, the container and the notices.
    std::string summary() const;

    const Tensor *find_tensor(std::string_view name) const;
};

struct LoadOptions {
    bool map = true;

    // A GGUF file may then hold types that no backend runs, and a folder only a draft head.
    bool only_describes = false;
};

// Opens a file or a Hugging Face folder and checks it, without reading any weight. It is
// defined above the readers, in load_model.cpp.
Model load_model(const std::filesystem::path &path, const LoadOptions &options = {});

} // namespace backplane
