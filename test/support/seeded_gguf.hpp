// GGUF files of random weights for benchmarks, written about as fast as the disk takes them.
#pragma once

#include "model.hpp"

namespace backplane::test {

// Any weight type by its name in lower case, or a recipe such as "q4_k_m". Throws for others.
bp_type weight_type_named(std::string_view name);

// Tensors get the types that `backplane quantize` would give them. As in published files, MXFP4 in
// a model with experts is for the experts alone, and its other matrices are Q8_0. F8_E4M3 is for
// the layers, with a scale for each row and one for FP8 activations, and the embeddings are BF16.
// With `routing_skew` in the config, routers prefer some experts.
void write_seeded_gguf(std::string_view config, const std::filesystem::path &path, bp_type type,
                       uint64_t seed = 1);

} // namespace backplane::test
