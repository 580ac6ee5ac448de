// Reads the matrices of AWQ, GPTQ and compressed-tensors, in which a weight is
// scale * (quant - zero), with a scale and a zero point for each group of columns in a row.
#pragma once

#include <optional>

#include "band_cache.hpp"
#include "tensor_records.hpp"

namespace backplane {

struct IntegerMatrix {
    std::string name;
    Quantization::Packing packing;
    Stored quants;
    Stored scales;
    std::optional<Stored> zeros;
    std::optional<Stored> column_groups; // the number of each column's group
    std::optional<Stored> shape;         // where packing hides it
};

// Gives the matrix the smallest type that holds it: INT4_128 for 4 bits in groups that long, Q4_0
// or Q8_0 if the zero points are in the middle of the range, and else INT4_32.
Tensor integer_tensor(const IntegerMatrix &matrix, BandCache &cache);

} // namespace backplane
