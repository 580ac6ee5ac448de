// Undoes what some quantizers do to a GGUF file beside changing the types of its matrices.
#pragma once

#include "model.hpp"

namespace backplane {

// A matrix of NVFP4 or F8_E4M3 may have a factor in NAME.scale: for the matrix, for each expert or
// for each row. This moves it into the blocks.
void fold_matrix_scales(Model &model);

// A Hadamard transform mixes the columns of ssm_out, so the converter left those in the order of
// Transformers, and reordered the value heads everywhere else. This puts the others back.
void group_rotated_value_heads(Model &model);

} // namespace backplane
