// Embedders and rerankers of random weights, as sentence-transformers would save them.
#pragma once

#include <filesystem>

#include <nlohmann/json.hpp>

namespace backplane::test {

// A description is an element of cases.json, which says what its members mean. The same description
// gives the same bytes on every machine.
void write_seeded_encoder(const nlohmann::json &description, const std::filesystem::path &folder);

} // namespace backplane::test
