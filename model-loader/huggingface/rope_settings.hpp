// From transformers' ways of describing RoPE to GGUF's.
#pragma once

#include "decoder.hpp"

namespace backplane::huggingface {

// Sets the rope.* keys, of the layers without a window where the two kinds differ. Returns the
// tensors in which GGUF keeps a divisor for each pair's frequency.
std::vector<Tensor> translate_rope(const JsonNode &config, const Keys &keys, uint32_t head_size,
                                   const DecoderDefaults &defaults);

// For Gemma's layers with a window.
void translate_local_rope(const JsonNode &config, const Keys &keys);

} // namespace backplane::huggingface
