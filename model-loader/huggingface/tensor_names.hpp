// Gives a folder's tensors the names and layouts that they have in GGUF.
#pragma once

#include "architecture.hpp"

namespace backplane::huggingface {

enum class TensorUse {
    language,
    other_tower, // for images or sound
    none,        // a buffer, or a block that only drafts further tokens
};

TensorUse use_of(std::string_view name, const Architecture &architecture);

// Of tensors that are all the language model's.
void translate_tensors(Model &model, const Architecture &architecture);

} // namespace backplane::huggingface
