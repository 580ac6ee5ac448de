// Reads one ggml, ggmf or ggjt file: LLaMA's sizes, a vocabulary, then tensors until the file ends.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "file.hpp"
#include "file_error.hpp"
#include "metadata.hpp"
#include "model.hpp"
#include "old_blocks.hpp"

namespace backplane::legacy {

// Describes the whole model, even if the file is only one part of it.
struct Header {
    Container container = Container::ggml;
    uint32_t token_count = 0;
    uint32_t width = 0;
    uint32_t hidden_multiple = 0;
    uint32_t head_count = 0;
    uint32_t layer_count = 0;
    StringList tokens;         // as the text that they print
    std::vector<float> scores; // zeros where the file has none

    bool operator==(const Header &) const = default;
};

struct Part {
    Header header;
    std::vector<Tensor> tensors; // in today's layouts, with the file's names
};

Part read_part(const std::shared_ptr<const InputFile> &file);

// Other programs wrote other models under the same magic, so the two cannot be told apart.
FileError not_llama(const std::filesystem::path &path, const std::string &cause);

// Sets GGUF's tokenizer.* keys.
void translate_vocabulary(const Header &header, Metadata &metadata);

} // namespace backplane::legacy
