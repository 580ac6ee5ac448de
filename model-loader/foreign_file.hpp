// Recognizes what people commonly hold in the place of a model file.
#pragma once

#include "file.hpp"

namespace backplane {

// Throws, with the cause and the fix, if the file is empty, a web page, a Git LFS pointer, an
// archive or the like.
void refuse_foreign_file(const InputFile &file);

} // namespace backplane
