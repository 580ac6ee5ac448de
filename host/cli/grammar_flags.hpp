// The schema or grammar that the answers of `run` and `chat` must follow.
#pragma once

#include "command_line.hpp"
#include "opened_model.hpp"

namespace backplane {

class GrammarFlags {
public:
    explicit GrammarFlags(CommandLine &line);
    GrammarFlags(const GrammarFlags &) = delete;
    GrammarFlags &operator=(const GrammarFlags &) = delete;

    // Gives the request its grammar, if there is one. A mistake in it shows here, before any
    // weights are loaded.
    void apply(const OpenedModel &model, Request &request) const;

private:
    void set(GrammarSource::Kind kind, std::string text, std::string origin);

    std::optional<GrammarSource> source_;
    std::string origin_; // the flag or the file
};

} // namespace backplane
