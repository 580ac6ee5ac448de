// Reads the safetensors container: the length of a JSON header, the header, then the tensors' data.
#pragma once

#include <functional>

#include "file.hpp"
#include "model.hpp"
#include "quantization.hpp"

namespace backplane {

// A folder has its weights in this one file, or else in the shards that the index lists.
constexpr const char *single_weights_file = "model.safetensors";
constexpr const char *shard_index_file = "model.safetensors.index.json";

// Returns the names of the files that an index lists, sorted and each once.
std::vector<std::string> shards_in_index(const std::filesystem::path &index);

// Reads a folder's weights. Tensors keep their own names, in the order of shard and name. Those
// that `is_weight` rejects are left out, whatever their type. The parts of a quantized matrix
// become one tensor.
Model read_safetensors(const std::filesystem::path &folder, const LoadOptions &options,
                       const std::function<bool(std::string_view name)> &is_weight,
                       const Quantization &quantization = Quantization::none);

// Reads all the tensors of one file, under their own names.
Model read_safetensors_file(const std::filesystem::path &path);

} // namespace backplane
