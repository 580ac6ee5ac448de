// A Llama of random weights, for tests that compare one way of running a model with another.
#pragma once

#include "model.hpp"

namespace backplane::test {

// It has 4 layers of 120 KiB, whose caches each take 128 bytes a token. Its tokens are <unk>, <s>,
// </s>, the space and the letters from a to z, and none of them is declared to end a text.
Model tiny_model(uint32_t context = 256);

void write_gguf(const Model &model, const std::filesystem::path &path);

} // namespace backplane::test
