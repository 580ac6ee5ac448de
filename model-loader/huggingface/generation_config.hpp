// What a folder says about generating: the tokens that end a text, those that are never sampled,
// and the recommended sampling.
#pragma once

#include "json_file.hpp"
#include "metadata.hpp"

namespace backplane::huggingface {

// `metadata` must have the tokenizer's keys already.
void translate_generation_config(const std::filesystem::path &folder, const JsonNode &config,
                                 Metadata &metadata);

} // namespace backplane::huggingface
