// Turns the records in the headers of safetensors files into tensors.
#pragma once

#include "file.hpp"
#include "json_file.hpp"
#include "model.hpp"
#include "quantization.hpp"

namespace backplane {

struct Extent {
    uint64_t begin; // from the start of the data
    uint64_t end;
};

Extent extent_of(const JsonNode &record);

// Holds a tensor's record in the header of its shard.
struct Stored {
    JsonNode record;
    std::shared_ptr<const InputFile> file;
    uint64_t data_start = 0;

    const std::string &dtype() const { return record["dtype"].text(); }
    std::vector<uint64_t> shape() const; // the contiguous dimension first

    // Returns where in the file the tensor's bytes begin, of which there must be `size`.
    uint64_t start(uint64_t size) const;

    bp_type float_type() const; // throws for other dtypes
    Tensor as_tensor(bp_type type, std::vector<uint64_t> sides) const;
};

// A quantized matrix is stored as several tensors, perhaps in several shards. These become one.
std::vector<Tensor> describe_tensors(const std::vector<Stored> &all,
                                     const Quantization &quantization);

} // namespace backplane
