// What a list of models says of each.
#pragma once

#include "adapter.hpp"

namespace backplane {

struct ModelFacts {
    std::vector<std::pair<std::string, float>> adapters; // their names and scales
    std::string format;
    std::string family;       // GGUF's name of the architecture
    std::string quantization; // the type that most weights have
    uint64_t parameters = 0;
    uint64_t bytes = 0;   // of the weights
    uint32_t context = 0; // that it was trained for
    bool embeds = false;  // or ranks, and generates nothing
};

ModelFacts facts_of(const Model &model);

} // namespace backplane
