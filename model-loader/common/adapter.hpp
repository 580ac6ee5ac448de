// A LoRA adapter (Hu et al., 2021), which adds a product of two thin matrices to some of a model's.
#pragma once

#include <map>

#include "model.hpp"

namespace backplane {

// The matrix W becomes W + factor * B A. Rows and columns are in the order of W's.
struct LowRankUpdate {
    Tensor a; // [columns of W, rank]
    Tensor b; // [rank, rows of W]
    float factor = 1;

    uint32_t rank() const { return static_cast<uint32_t>(b.shape[0]); }
};

struct Adapter {
    std::filesystem::path path;
    std::string name;
    float scale = 1;                              // unless a request gives another
    std::map<std::string, LowRankUpdate> updates; // by the name of the model's tensor
};

} // namespace backplane
