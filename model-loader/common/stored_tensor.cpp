#include "stored_tensor.hpp"

#include <fmt/format.h>

#include "file_error.hpp"

namespace backplane {
namespace {

bool has_sane_size(const std::vector<uint64_t> &shape) {
    // This is beyond any model, and small enough that sums of sizes and offsets cannot overflow.
    constexpr uint64_t max_elements = uint64_t{1} << 40;
    uint64_t elements = 1;
    for (const uint64_t extent : shape) {
        if (extent == 0 || extent > max_elements / elements) {
            return false;
        }
        elements *= extent;
    }
    return !shape.empty() && shape.size() <= max_tensor_rank;
}

} // namespace

void check_tensor_runs(const Tensor &tensor, const std::filesystem::path &path) {
    if (!bp_traits(tensor.type).name) {
        throw FileError(path,
                        "tensor {} has type {}, which is not supported; download the model as "
                        "Q4_K_M, or in another type that llama.cpp itself writes",
                        quoted_excerpt(tensor.name), tensor.type_name());
    }
}

void check_tensor_form(const Tensor &tensor, const std::filesystem::path &path) {
    const bp_type_traits traits = stored_traits(tensor.type);
    if (!has_sane_size(tensor.shape) || tensor.shape[0] % traits.block_length != 0) {
        throw FileError(path,
                        "the file is damaged: tensor {} of type {} cannot have the shape [{}]; "
                        "download it again",
                        quoted_excerpt(tensor.name), tensor.type_name(),
                        fmt::join(tensor.shape, ", "));
    }
}

void check_file_is_whole(const InputFile &file, uint64_t expected_size) {
    if (file.size() < expected_size) {
        throw FileError(file.path(),
                        "the file is incomplete: it has {} bytes of the {} that its header "
                        "describes; download it again",
                        file.size(), expected_size);
    }
}

void attach_tensor(Tensor &tensor, const std::shared_ptr<const InputFile> &file, uint64_t start) {
    const uint64_t size = tensor.byte_count();
    check_file_is_whole(*file, start + size);
    tensor.read = [file, start, size](uint64_t offset, std::span<std::byte> destination) {
        if (offset > size || destination.size() > size - offset) {
            throw FileError(file->path(), "a read goes beyond the end of a tensor");
        }
        file->read(start + offset, destination);
    };
    // Kernels read the numbers of a mapped tensor in place, so these must be aligned.
    const uint64_t alignment = tensor.type == BP_TYPE_F32 ? sizeof(float) : sizeof(bp_f16);
    if (file->mapping() && start % alignment == 0) {
        tensor.mapping = file->mapping() + start;
    }
}

} // namespace backplane
