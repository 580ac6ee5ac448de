// Tensors that are computed from others as they are read, so that no model needs converting.
//
// A view keeps its source's name. A shape that does not suit it is a std::invalid_argument.
#pragma once

#include "model.hpp"

namespace backplane {

// Fills `out` with `count` units, from unit `first` on.
using ReadUnits = std::function<void(uint64_t first, uint64_t count, std::byte *out)>;

// Has `view` read through `read_units`, in whole units: rows, or single values.
Tensor computed(Tensor view, uint64_t unit_bytes, ReadUnits read_units);

// Returns a vector that lives in memory.
Tensor make_vector(std::string name, std::vector<float> values);

Tensor widened_to_f32(Tensor source);
Tensor rounded_to_f16(Tensor source);

// Widens to f32, and applies `function` to each value.
Tensor with_values(Tensor source, float (*function)(float));

// Matrices of one type and row length, one below the other.
Tensor concatenated(std::vector<Tensor> matrices);

// Two matrices of one shape and type, the second to the right of the first.
Tensor side_by_side(Tensor left, Tensor right);

// Matrices of one shape and type, as one tensor of three dimensions.
Tensor stacked(std::vector<Tensor> matrices);

// Transposes each matrix of a float tensor that comes straight from a file. A vector stays as it
// is.
Tensor transposed(Tensor source);

// Gives the place in the source of a row or column of the view.
using Pick = std::function<uint64_t(uint64_t index)>;

// Of a quantized source, `pick` must take whole blocks.
Tensor picked_columns(Tensor source, uint64_t count, Pick pick);

// Widens to f32, and takes every other column, beginning with column `first`, which is 0 or 1.
Tensor alternate_columns(Tensor source, uint64_t first);

// From here on, what is said of rows holds for those of each matrix, and for the elements of a
// vector. So a linear layer's bias can be treated as its matrix is.
uint64_t row_count(const Tensor &tensor);

Tensor picked_rows(Tensor source, uint64_t count, Pick pick);

// Keeps the source's mapping. The source must not be a stack.
Tensor row_range(Tensor source, uint64_t first, uint64_t count);

// Takes every other run of `run` rows, beginning with run `first`, which is 0 or 1.
Tensor alternate_rows(Tensor source, uint64_t run, uint64_t first);

// The source is `groups` groups of rows, each with one run of every length in `runs`. This takes
// run `first` of all groups, then the next run of all groups, and so on for `count` runs.
Tensor ungrouped_rows(Tensor source, uint64_t groups, std::vector<uint64_t> runs, size_t first,
                      size_t count);

// The source has the rows of `heads` heads in latent attention: for each, `key_size` rows that
// expand the latent to a key, and then those that expand it to a value. These return a matrix for
// each head. Those of the keys are transposed, since they are applied to the queries.
Tensor latent_key_matrices(Tensor source, uint64_t heads, uint64_t key_size);
Tensor latent_value_matrices(Tensor source, uint64_t heads, uint64_t key_size);

} // namespace backplane
