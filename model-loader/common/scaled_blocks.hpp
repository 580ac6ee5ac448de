// Views that give or change the weight types of our own, whose blocks hold the scales that a
// checkpoint has in other tensors. Each has exactly the weights of its source.
#pragma once

#include "model.hpp"

namespace backplane {

// Says how many weights share a scale. The last block of a side may be shorter.
struct ScaleBlock {
    uint64_t rows;
    uint64_t columns;
};

// Multiplies a matrix or a stack of F8_E4M3 or NVFP4 by `scales`, which are floats for each matrix,
// row of blocks and block in turn. Where no block type fits the columns, the result is F32.
Tensor with_scales(Tensor source, Tensor scales, ScaleBlock block);

// Gives a tensor of our own types the shorter block of its kind. Others stay as they are.
Tensor in_short_blocks(Tensor source);

// Turns INT4 into Q4_0 if all its zero points are 8, and else into Q5_0. It reads the tensor to
// tell.
Tensor int4_as_gguf_type(Tensor source);

} // namespace backplane
