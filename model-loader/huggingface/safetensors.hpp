// The safetensors container: the length of a JSON header, the header, then the tensors' data.
#pragma once

#include <functional>

#include "file.hpp"
#include "model.hpp"

namespace backplane {

// Reads model.safetensors, or the shards that model.safetensors.index.json lists. Tensors keep
// their own names, in the order of shard and name. Those that `is_weight` rejects are left out,
// whatever their type. NAME_blocks and NAME_scales become the one MXFP4 tensor NAME.
Model read_safetensors(const std::filesystem::path &folder, const LoadOptions &options,
                       const std::function<bool(std::string_view name)> &is_weight);

} // namespace backplane
