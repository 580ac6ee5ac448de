// Reads the GGUF container: a header of keys and tensor records, then the tensors' data, aligned.
#pragma once

#include <memory>
#include <string_view>

#include "file.hpp"
#include "model.hpp"

namespace backplane {

constexpr std::string_view gguf_magic = "GGUF";

// Returns the alignment of the start of the data, and of each tensor in it.
uint64_t gguf_alignment(const Metadata &metadata, const std::filesystem::path &path);

constexpr uint64_t round_up(uint64_t size, uint64_t alignment) {
    return (size + alignment - 1) / alignment * alignment;
}

// Reads one file, of version 1 to 3.
Model read_gguf(const std::shared_ptr<const InputFile> &file, const LoadOptions &options);

// A split model is in the files PREFIX-00001-of-00003.gguf and so on. This returns what follows
// the prefix. `index` counts from 0.
std::string gguf_part_ending(uint32_t index, uint32_t count);

// Given any one part, returns the whole model. One that is not split is returned as it is.
Model with_other_parts(Model named, const LoadOptions &options);

} // namespace backplane
