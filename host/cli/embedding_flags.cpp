#include "embedding_flags.hpp"

#include "log.hpp"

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

void add_embedding_flags(CommandLine &line, EmbeddingChoice &choice) {
    line.flag("--embedding,--embeddings", choice.embeds,
              "Embed with a language model; an embedding model needs no flag");
    line.add({"--pooling", "TYPE", "mean, cls, last or rank (default: as the model's files say)",
              [&](const std::string &text) { choice.pooling = parse_pooling(text); }});
    line.add({"--rerank,--reranking", "", "Rank with a language model, as --pooling rank does",
              [&](const std::string &) { choice.pooling = Pooling::rank; }});
    line.add({"--embd-normalize", "N",
              "2 scales each vector to length 1, and -1 does not (default: the model's choice)",
              [&](const std::string &text) {
                  if (text != "2" && text != "-1") {
                      throw UsageError("it takes 2, for the Euclidean norm, or -1 for none");
                  }
                  choice.normalizes = text == "2";
              }});
}

RunningEmbedder::RunningEmbedder(const OpenedModel &opened, const EngineFlags &flags,
                                 const EmbeddingChoice &choice, const EngineOptions &options,
                                 std::vector<Device> devices)
    : profiler_(flags.profile), devices_(std::move(devices)), threads_(options.threads) {
    if (flags.cluster.rank || flags.locate_draft) {
        throw UsageError(
            "a model embeds in one process and without drafts; leave out --cluster and -md");
    }
    model_.emplace(opened, devices_, options, choice.pooling);
    flags.model.finish_loading(opened.model());
    log_info(model_->summary());
    if (choice.normalizes) {
        model_->set_normalizes(*choice.normalizes);
    }
    if (profiler_) {
        model_->start_profile(profiler_->profile());
    }
}

void RunningEmbedder::finish() {
    model_.reset();
    if (profiler_) {
        profiler_->report(devices_, threads_);
    }
}

} // namespace backplane
