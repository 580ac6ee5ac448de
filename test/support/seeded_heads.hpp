// Draft heads of random weights, and the small models that they draft for.
#pragma once

#include "model.hpp"

namespace backplane::test {

// Writes the folder "model" and, unless the head is in that folder, the file "head.gguf" beside it.
// The name is "mtp", "assistant", "eagle3" or "eagle3.1", then " for " and a case of cases.json.
void write_head_case(const std::string &name, const std::filesystem::path &folder);

// Returns a folder's model with its head as its last blocks, as a GGUF file has it.
Model with_head_inside(Model model);

} // namespace backplane::test
