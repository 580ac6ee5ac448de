// Draft heads as the folders that their makers publish.
#pragma once

#include "model.hpp"

namespace backplane::test {

// Writes the head of a case of seeded_heads.hpp, which lies in `folder`, as the folder "head"
// there. The plain EAGLE-3 takes SpecForge's layout, and the other that of speculators.
void write_head_folder(const std::string &name, const std::filesystem::path &folder);

} // namespace backplane::test
