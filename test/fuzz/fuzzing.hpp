// What the fuzzers of model files share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "model.hpp"
#include "test_files.hpp"
#include "tokenizer.hpp"

namespace backplane::test {

inline std::string_view text_of(const uint8_t *data, size_t size) {
    return {reinterpret_cast<const char *>(data), size};
}

// It lasts as long as the fuzzer.
inline const TemporaryDirectory &scratch() {
    static const TemporaryDirectory directory;
    return directory;
}

// A model may be refused with a message. Once it has opened, all its tensors must be readable.
inline void open_and_use(const std::filesystem::path &path) {
    Model model;
    try {
        model = load_model(path);
    } catch (const std::runtime_error &) {
        return;
    }
    for (const Tensor &tensor : model.tensors) {
        std::vector<std::byte> bytes(tensor.byte_count());
        tensor.read(0, bytes);
        if (tensor.mapping && !std::equal(bytes.begin(), bytes.end(), tensor.mapping)) {
            throw std::logic_error("a tensor's mapping differs from what it reads");
        }
    }
    try {
        const Tokenizer tokenizer(model.metadata);
        const std::string_view text = "<s> Ab, ab  12 e\u0301\u4e2d\xff\r\n</s> <end> a";
        for (const int32_t id : tokenizer.encode(text, {.parse_special = true})) {
            tokenizer.spelling(id);
        }
    } catch (const std::runtime_error &) {
        return;
    }
}

} // namespace backplane::test
