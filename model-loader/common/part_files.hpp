// What the formats that come in several files have in common.
#pragma once

#include <memory>

#include "file.hpp"
#include "file_error.hpp"
#include "model.hpp"

namespace backplane {

// Opens model.files[index], and names it if it is missing.
std::shared_ptr<const InputFile> open_part(const Model &model, size_t index,
                                           const LoadOptions &options);

FileError foreign_part(const Model &model, const std::filesystem::path &part,
                       std::string_view cause);

} // namespace backplane
