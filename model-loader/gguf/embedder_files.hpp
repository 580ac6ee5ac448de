// Holds what is known of the GGUF files of embedders and rerankers beyond what they say.
#pragma once

#include "model.hpp"

namespace backplane {

// Gives such a file the tensor names and the keys that the rest of the program knows. Any other
// file stays as it is.
void repair_embedder(Model &model);

} // namespace backplane
