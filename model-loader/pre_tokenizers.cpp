#include "pre_tokenizers.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "file_error.hpp"

namespace backplane {

std::span<const PreTokenizer> known_pre_tokenizers() {
    static const std::vector<PreTokenizer> table = {
        {.names = {"gpt-2"}, .patterns = {gpt2_pattern}},
        {.names = {"llama-bpe", "llama3", "llama-v3"},
         .patterns = {R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|)"
                      R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"},
         .keeps_known_words = true,
         .adds_bos = true},
        {.names = {"qwen2"},
         .patterns = {R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
                      R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"}},
        {.names = {"smollm"}, .patterns = {digit_pattern, gpt2_pattern}},
    };
    return table;
}

const PreTokenizer &pre_tokenizer_named(std::string_view name) {
    std::vector<std::string_view> known;
    for (const PreTokenizer &entry : known_pre_tokenizers()) {
        if (std::ranges::find(entry.names, name) != entry.names.end()) {
            return entry;
        }
        known.push_back(entry.names.front());
    }
    throw std::runtime_error(
        fmt::format("the model's pre-tokenizer {} is not supported; those known are {}",
                    quoted_excerpt(name), fmt::join(known, ", ")));
}

} // namespace backplane
