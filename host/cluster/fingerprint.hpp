// Tells one model from another without reading it all.
#pragma once

#include "model.hpp"

namespace backplane::cluster {

// Of the numbers in its metadata, and of each tensor's name, type, shape and first row.
uint64_t fingerprint(const Model &model);

} // namespace backplane::cluster
