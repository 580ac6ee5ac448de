#include "encoder_cases.hpp"

#include <cmath>

namespace backplane::test {
namespace {

// A vector's error counts against its own size. The seeded heads give logits of about 1.
double row_error(std::span<const float> row, const std::vector<double> &expected, bool is_logit) {
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
        error += std::pow((i < row.size() ? row[i] : 0) - expected[i], 2);
        size += std::pow(expected[i], 2);
    }
    return std::sqrt(error / (is_logit ? std::max(size, 1.0) : size));
}

} // namespace

EncoderCases::EncoderCases(const std::filesystem::path &folder)
    : folder_(folder), cases_(nlohmann::json::parse(read_file(folder / "cases.json"))) {}

std::vector<std::string> EncoderCases::names() const {
    std::vector<std::string> all;
    for (const auto &entry : cases_.at("cases").items()) {
        all.push_back(entry.key());
    }
    return all;
}

nlohmann::json EncoderCases::description(const std::string &name) const {
    for (const char *group : {"cases", "shapes", "parts"}) {
        if (cases_.at(group).contains(name)) {
            const nlohmann::json &own = cases_[group][name];
            nlohmann::json joined =
                own.contains("like") ? description(own["like"]) : nlohmann::json();
            joined.merge_patch(own);
            return joined;
        }
    }
    throw std::invalid_argument("cases.json has no case or shape named " + name);
}

std::filesystem::path EncoderCases::write(const std::string &name) const {
    std::filesystem::path folder = scratch_.path() / name;
    if (!std::filesystem::exists(folder)) { // Windows cannot replace a file that is in use.
        write_seeded_encoder(description(name), folder);
    }
    return folder;
}

EmbeddingRequest EncoderCases::request(const EmbeddingModel &model) const {
    EmbeddingRequest result{.truncates = true};
    for (const nlohmann::json &text : cases_.at("texts")) {
        result.texts.emplace_back(std::string_view(text.get_ref<const std::string &>()));
    }
    if (model.is_reranker()) {
        result.query = cases_.at("query").get_ref<const std::string &>();
    }
    return result;
}

double EncoderCases::error_of(const std::string &name, EmbeddingModel &model, bool together) const {
    const nlohmann::json recorded =
        nlohmann::json::parse(read_file(folder_ / "recorded.json")).at(name);
    const EmbeddingRequest all = request(model);
    const size_t at_once = together ? all.texts.size() : 1;
    double worst = 0;
    size_t tokens = 0;
    for (size_t first = 0; first < all.texts.size(); first += at_once) {
        EmbeddingRequest part = all;
        const auto texts = std::span(all.texts).subspan(first, at_once);
        part.texts.assign(texts.begin(), texts.end());
        const Embeddings result = model.embed(part);
        tokens += result.tokens;
        for (size_t text = 0; text < at_once; ++text) {
            worst =
                std::max(worst, row_error(result.row(text), recorded.at("rows").at(first + text),
                                          model.is_reranker()));
        }
    }
    return tokens == recorded.at("tokens") && model.dimensions() == recorded.at("dimensions")
               ? worst
               : INFINITY;
}

} // namespace backplane::test
