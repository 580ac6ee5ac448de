// Models of random weights, of any architecture and size that a config.json describes.
#pragma once

#include "model.hpp"
#include "seeded_tensors.hpp"

namespace backplane::test {

// Writes a Hugging Face folder. The same config and seed give the same bytes on every machine. Its
// tokens are the 256 bytes, " t", "<|endoftext|>" and padding, and its weights are BF16, or MXFP4
// for experts that `config` says are quantized.
void write_seeded_folder(std::string_view config, const std::filesystem::path &folder,
                         uint64_t seed = 1);

// Writes a safetensors file of these tensors.
void write_seeded_weights(const std::vector<SeededTensor> &tensors,
                          const std::filesystem::path &path, uint64_t seed);

// Only its config.json and its tokenizer.
void write_folder_without_weights(std::string_view config, const std::filesystem::path &folder);

// The config.json of a small model in test/models/cases.json.
std::string case_config(const std::string &name);

// That model, with a context of 1,024 tokens. Windows are of 40.
Model seeded_case(const std::string &name);

} // namespace backplane::test
