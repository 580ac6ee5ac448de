// What `run` and `chat` keep of a generated text, and how they report it.
#pragma once

#include "command_line.hpp"
#include "generation.hpp"
#include "json_output.hpp"
#include "stopwatch.hpp"

namespace backplane {

struct ContinuationFlags {
    explicit ContinuationFlags(CommandLine &line);
    ContinuationFlags(const ContinuationFlags &) = delete;
    ContinuationFlags &operator=(const ContinuationFlags &) = delete;

    size_t max_tokens = SIZE_MAX;
    uint32_t logprobs = 0;
};

// Its clock starts when it is made.
class Continuation {
public:
    Continuation(std::vector<int32_t> prompt, uint32_t logprobs)
        : prompt_(std::move(prompt)), logprob_count_(logprobs) {}

    // A token that ends the text counts only for the timings.
    void add(int32_t token, const Prediction &prediction, bool ends_text);

    bool has_started() const { return steps_ > 0; }
    const std::vector<int32_t> &tokens() const { return tokens_; }

    std::string speeds(const Outcome &outcome) const; // one line
    Json document(const std::string &text, const Outcome &outcome,
                  const std::vector<std::string> &devices, double load_seconds) const;

private:
    double prompt_rate(const Outcome &outcome) const;
    double generation_rate() const;

    std::vector<int32_t> prompt_;
    uint32_t logprob_count_;
    std::vector<int32_t> tokens_;
    Json logprobs_ = Json::array();
    Stopwatch stopwatch_;
    double prompt_seconds_ = 0;     // until the first token
    double generation_seconds_ = 0; // from the first token on
    size_t steps_ = 0;
};

// Writes to standard output at once. Returns false when nobody reads it any more.
bool show(std::string_view text);

} // namespace backplane
