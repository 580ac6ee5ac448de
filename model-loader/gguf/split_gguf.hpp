// A GGUF model in several files, named PREFIX-00001-of-00003.gguf and so on.
#pragma once

#include "model.hpp"

namespace backplane {

// Given any one part, returns the whole model. One that is not split is returned as it is.
Model with_other_parts(Model named, const LoadOptions &options);

} // namespace backplane
