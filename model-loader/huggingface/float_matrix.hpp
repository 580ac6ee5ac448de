// Reads the matrices of 4-bit and 8-bit floats, whose scales are in other tensors.
#pragma once

#include "tensor_records.hpp"

namespace backplane {

// The scales are for the whole matrix, for each row, or for each block or group of a row.
Tensor fp8_tensor(const Stored &quants, const Stored &scales, const Quantization &quantization);

// Each 32 weights have an exponent.
Tensor mxfp4_tensor(std::string name, const Stored &blocks, const Stored &scales);

// Each 16 weights have a factor, and the matrix has a scale, which multiplies or divides them.
Tensor nvfp4_tensor(std::string name, const Stored &pairs, const Stored &factors,
                    const Stored &scale, bool divides);

} // namespace backplane
