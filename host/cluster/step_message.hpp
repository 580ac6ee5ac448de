// A step as it travels from rank to rank, without its activations.
#pragma once

#include <span>
#include <vector>

#include "sequences.hpp"

namespace backplane::cluster {

// The step's counts and arrays, the rows that are wanted of each of the model's outputs, and the
// pages to copy before it runs.
std::vector<uint32_t> pack_step(const bp_step &step, size_t page_table_count,
                                std::span<const PageCopy> copies);

struct UnpackedStep {
    bp_step step; // points into the words, and has no inputs or outputs
    std::vector<PageCopy> copies;
};

UnpackedStep unpack_step(std::span<const uint32_t> words, size_t page_table_count);

// The logits, and their top k.
constexpr size_t model_output_count = 2;

} // namespace backplane::cluster
