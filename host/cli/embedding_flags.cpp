#include "embedding_flags.hpp"

namespace backplane {
namespace {

Pooling parse_pooling(const std::string &text) {
    constexpr std::pair<std::string_view, Pooling> names[] = {{"mean", Pooling::mean},
                                                              {"cls", Pooling::cls},
                                                              {"last", Pooling::last},
                                                              {"rank", Pooling::rank}};
    for (const auto &[name, pooling] : names) {
        if (text == name) {
            return pooling;
        }
    }
    throw UsageError("each text gets one vector or score, so it takes mean, cls, last or rank");
}

} // namespace

EmbeddingFlags::EmbeddingFlags(CommandLine &line) {
    line.flag("--embedding,--embeddings", embeds,
              "Embed with a language model; an embedding model needs no flag");
    line.add({"--pooling", "KIND", "mean, cls, last or rank (default: as the model's files say)",
              [this](const std::string &text) { pooling = parse_pooling(text); }});
    line.add({"--rerank,--reranking", "", "Rank with a language model, as --pooling rank does",
              [this](const std::string &) { pooling = Pooling::rank; }});
}

} // namespace backplane
