// Lets a loaded model take images.
#pragma once

#include "model.hpp"

namespace backplane {

// Gives the model the tower in that projector file or, if the path is empty, its own if it has one.
// A projector that cannot be used is an error. The model's own tower then gets a notice instead,
// since the model still serves for text. `max_tokens` bounds the tokens of an image where the
// family lets it, and 0 leaves the model's bound.
void attach_tower(Model &model, const std::filesystem::path &projector = {},
                  const LoadOptions &options = {}, uint32_t max_tokens = 0);

} // namespace backplane
