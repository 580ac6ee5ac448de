// What `run` and `chat` ask for, and how they report the text that they get.
#pragma once

#include "grammar_flags.hpp"
#include "json_output.hpp"
#include "sampling_flags.hpp"

namespace backplane {

class ContinuationFlags {
public:
    ContinuationFlags(CommandLine &line, const EscapeFlags &escapes);

    // Returns the request that the flags describe, which still lacks its prompt.
    Request request_for(const OpenedModel &model) const;

private:
    SamplingFlags sampling_;
    GrammarFlags grammar_;
    uint32_t logprobs_ = 0;
};

// Collects the events of one answer.
struct Continuation {
    void add(const Token &token);
    void finish(const Finished &finished);

    // Returns one line for the log.
    std::string speeds() const;

    Json document(const std::vector<std::string> &devices, double load_seconds) const;

    std::vector<int32_t> prompt;
    bool has_logprobs = false;
    std::vector<int32_t> tokens{};
    Json logprobs = Json::array();
    ReplyText text{};
    FinishReason reason{};
    Usage usage{};
};

} // namespace backplane
