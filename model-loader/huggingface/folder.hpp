// Reads a Hugging Face folder as it is downloaded, described as if it had been converted to GGUF.
#pragma once

#include "model.hpp"

namespace backplane::huggingface {

Model read_folder(const std::filesystem::path &folder, const LoadOptions &options);

// Throws what read_folder would for a model that its config.json alone rules out, so that a
// download can be refused before the weights are fetched.
void check_folder_config(const std::filesystem::path &config_json);

// A draft head has none, since it uses its model's.
bool needs_tokenizer(const std::filesystem::path &config_json);

// Of the side files, config.json must be there, and this one or a vocabulary of the next.
constexpr const char *tokenizer_file = "tokenizer.json";

// These are read only in a folder that lacks it. The second may go with the first.
constexpr const char *sentencepiece_file = "tokenizer.model";
constexpr const char *added_tokens_file = "added_tokens.json";
constexpr const char *tiktoken_file = "tiktoken.model";

// Names every file that read_folder reads if it is there, besides the weights and their index.
std::span<const std::string_view> folder_side_files();

// Returns whether it also reads this file of sentence-transformers, which may lie in a subfolder.
bool is_module_file(std::string_view path);

// Gives the wanted tensors, under transformers' names.
using IsWanted = std::function<bool(std::string_view name)>;
using ReadWeights = std::function<Model(const IsWanted &is_wanted)>;

// Takes the weights from elsewhere than the folder's safetensors files.
Model read_folder(const std::filesystem::path &folder, const ReadWeights &read_weights);

} // namespace backplane::huggingface
