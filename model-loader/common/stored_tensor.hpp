// Ties a tensor to the bytes of a file, once its shape and place have been checked.
#pragma once

#include <memory>

#include "file.hpp"
#include "model.hpp"

namespace backplane {

constexpr size_t max_tensor_count = size_t{1} << 20;
constexpr size_t max_tensor_rank = 4;

// Checks that the type is one that the backends run.
void check_tensor_runs(const Tensor &tensor, const std::filesystem::path &path);

// Checks that rows are whole blocks and that the size is sane. Only then may byte_count() be
// trusted.
void check_tensor_form(const Tensor &tensor, const std::filesystem::path &path);

// Checks that the file is as long as its header says.
void check_file_is_whole(const InputFile &file, uint64_t expected_size);

// Gives the tensor its `read` and its `mapping`.
void attach_tensor(Tensor &tensor, const std::shared_ptr<const InputFile> &file, uint64_t start);

} // namespace backplane
