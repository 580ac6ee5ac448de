// An architecture writes a model's forward pass, and returns the logits of the selected tokens.
#pragma once

#include "model_graph.hpp"

namespace backplane {

using Architecture = ValueId (*)(ModelBuilder &g);

// By GGUF's name for it. Throws for one that is unknown.
Architecture find_architecture(std::string_view name);

ValueId gpt2(ModelBuilder &g);
ValueId llama(ModelBuilder &g);

} // namespace backplane
