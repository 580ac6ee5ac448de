// Tensors that are computed from others as they are read, so that no model needs converting.
//
// A source is a tensor of a float type, straight from a file.
#pragma once

#include "model.hpp"

namespace backplane {

// Fills `out` with `count` units, from unit `first` on.
using ReadUnits = std::function<void(uint64_t first, uint64_t count, std::byte *out)>;

// Has `view` read through `read_units`, in whole units: rows, or single values.
Tensor computed(Tensor view, uint64_t unit_bytes, ReadUnits read_units);

Tensor widened_to_f32(Tensor source);

// Of a matrix.
Tensor transposed(Tensor source);

// Hugging Face's RoPE pairs value i of a head with value i + head_size / 2, and GGUF's llama pairs
// neighbours. So in each head of a matrix, row i becomes row 2i, and row i + head_size / 2 becomes
// row 2i + 1. head_size is even, and divides the count of rows.
Tensor with_interleaved_heads(Tensor source, uint64_t head_size);

// A vector that lives in memory.
Tensor make_vector(std::string name, std::vector<float> values);

} // namespace backplane
