// A vocabulary from before GGUF, as GGUF's tokenizer.* keys.
#pragma once

#include "metadata.hpp"
#include "part.hpp"

namespace backplane::legacy {

void translate_vocabulary(const Header &header, Metadata &metadata);

} // namespace backplane::legacy
