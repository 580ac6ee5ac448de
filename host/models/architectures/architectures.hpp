// An architecture writes a model's forward pass, and returns the logits of the selected tokens.
#pragma once

#include "model_builder.hpp"

namespace backplane {

using Architecture = ValueId (*)(ModelBuilder &g);

// By GGUF's name for it. Throws for one that is unknown.
Architecture find_architecture(std::string_view name);

ValueId gemma2(ModelBuilder &g);
ValueId gemma3(ModelBuilder &g);
ValueId gemma4(ModelBuilder &g);
ValueId gpt2(ModelBuilder &g);
ValueId gpt_oss(ModelBuilder &g);
ValueId llama(ModelBuilder &g);
ValueId phi3(ModelBuilder &g);
ValueId qwen2(ModelBuilder &g);
ValueId qwen3(ModelBuilder &g);
ValueId qwen35(ModelBuilder &g);
ValueId smollm3(ModelBuilder &g);

} // namespace backplane
