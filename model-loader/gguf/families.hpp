// Holds what is known of each family of models beyond what its GGUF files say: the other names that
// converters have used, the values of keys that files leave out or get wrong, and the keys for
// which no value can be assumed.
#pragma once

#include "model.hpp"

namespace backplane {

// Gives a GGUF file's architecture, tensors and tokenizer the names and forms that the rest of the
// program knows. A file that has them already stays as it is.
void repair_gguf(Model &model);

// Returns the keys that start with the name of the model's architecture, completed with what its
// family implies. Throws std::invalid_argument, with the end of a sentence about the model, if one
// is missing that could only be guessed.
Metadata architecture_keys(const Model &model);

// Returns whether the special tokens swallow the white space after them, although no key says so.
bool markers_swallow_spaces(const Metadata &metadata);

} // namespace backplane
