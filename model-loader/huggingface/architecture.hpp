// What it takes to put one of transformers' architectures into GGUF's terms.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "json_file.hpp"
#include "model.hpp"

namespace backplane::huggingface {

// Names leave out ".weight" and ".bias", and have * for the number of the layer.
struct TensorRule {
    std::string_view name;
    std::string_view gguf_name;
    std::function<Tensor(Tensor)> rearrange; // a matrix; empty if the two layouts agree
};

struct Architecture {
    std::string_view tensor_prefix; // which checkpoints have or lack, by the class that saved them
    std::vector<TensorRule> tensors;
    std::vector<std::string_view> buffers; // the endings of stored tensors that are not weights
    std::vector<Tensor> derived_tensors;
    bool ties_embeddings = false;
};

// Each adds its hyperparameters to `metadata`, and refuses the settings that it cannot honour.
Architecture translate_llama(const JsonNode &config, Metadata &metadata);
Architecture translate_gpt2(const JsonNode &config, Metadata &metadata);

} // namespace backplane::huggingface
