// The options that steer the choice of tokens, and say where an answer ends.
#pragma once

#include "command_line.hpp"
#include "model.hpp"
#include "prompt_options.hpp"
#include "request.hpp"

namespace backplane {

class SamplingFlags {
public:
    SamplingFlags(CommandLine &line, const EscapeFlags &escapes);
    SamplingFlags(const SamplingFlags &) = delete;
    SamplingFlags &operator=(const SamplingFlags &) = delete;

    // Returns a request that samples as the flags say, and otherwise as the model recommends.
    Request request_for(const Model &model) const;

private:
    void add_bias(const std::string &text);

    std::vector<std::function<void(SamplingOptions &)>> overrides_; // one for each flag given
    std::map<uint32_t, float> biases_;
    const EscapeFlags &escapes_;
    std::vector<std::string> stops_;
    int64_t max_tokens_ = -1;
    int64_t seed_ = -1;
    bool ignore_eos_ = false;
};

} // namespace backplane
