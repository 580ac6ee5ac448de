// Translates the heads that draft for a model: one among its own weights, or a folder of its own.
#pragma once

#include "architecture.hpp"
#include "folder.hpp"

namespace backplane::huggingface {

// Works like translate_tensors for a head whose blocks follow the model's `layer_count`. Returns
// how many blocks it has, which is 0 for a kind of head that is not known.
uint32_t translate_draft_head(Model &head, Architecture architecture, uint32_t layer_count);

// The folders of EAGLE-3 name no model type, or Llama's.
bool is_eagle3(const JsonNode &config);

// Reads a folder that holds only a head.
Model read_head_weights(const ReadWeights &read_weights, const Architecture &architecture);

} // namespace backplane::huggingface
