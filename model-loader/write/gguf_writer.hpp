// Writes a GGUF version 3 file.
#pragma once

#include "file.hpp"
#include "model.hpp"

namespace backplane {

class GgufWriter {
public:
    // Writes the header. Of the tensors it takes only names, types and shapes.
    GgufWriter(const std::filesystem::path &path, const Metadata &metadata,
               std::span<const Tensor> tensors);

    // Writes part of a tensor's data. Parts may come in any order, and from several threads.
    void write(size_t tensor, uint64_t offset, std::span<const std::byte> data);

    // Gives the file its name. Until then, whatever has that name is left as it is.
    void commit() { file_.commit(); }

private:
    OutputFile file_;
    uint64_t data_start_ = 0;
    std::vector<uint64_t> offsets_; // of each tensor, from data_start_
};

} // namespace backplane
