// The seeded encoders of cases.json, and what sentence-transformers answered for them.
#pragma once

#include "embedding_model.hpp"
#include "seeded_encoder.hpp"
#include "test_files.hpp"

namespace backplane::test {

class EncoderCases {
public:
    // Twice the tolerance of a float matmul, since the layers add theirs in squares.
    static constexpr double tolerance = 2 * BP_TOLERANCE_FLOAT_MATMUL;

    // The folder holds cases.json and recorded.json.
    explicit EncoderCases(const std::filesystem::path &folder);

    std::vector<std::string> names() const;

    // Returns the description of a case or a shape, joined with those that it is `like`.
    nlohmann::json description(const std::string &name) const;

    // Writes the case's folder, under its name, and returns its path.
    std::filesystem::path write(const std::string &name) const;

    // Asks for what was recorded. The request is valid for as long as this object is.
    EmbeddingRequest request(const EmbeddingModel &model) const;

    // Returns the largest error of any text, or infinity if the number of tokens differs. The texts
    // are sent in one request, or each in its own.
    double error_of(const std::string &name, EmbeddingModel &model, bool together) const;

private:
    std::filesystem::path folder_;
    nlohmann::json cases_;
    TemporaryDirectory scratch_;
};

} // namespace backplane::test
