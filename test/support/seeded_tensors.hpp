// The tensors that transformers expects for a config.json, each with a range for random values
// that keeps the model's activations near 1 and gives every part of it a say in the result.
#pragma once

#include <string>
#include <vector>

#include "json_file.hpp"

namespace backplane::test {

struct SeededTensor {
    std::string name;
    std::vector<uint64_t> shape; // in PyTorch's order
    double center;
    double spread;         // values are uniform, this far to either side
    bool is_bytes = false; // or BF16
};

// With `with_draft_head` in the config, they include a head for multi-token prediction.
std::vector<SeededTensor> seeded_tensors(const JsonNode &config);

} // namespace backplane::test
