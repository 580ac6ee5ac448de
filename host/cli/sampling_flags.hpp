// The options that steer the choice of tokens.
#pragma once

#include "command_line.hpp"
#include "sampler.hpp"
#include "tokenizer.hpp"

namespace backplane {

class SamplingFlags {
public:
    explicit SamplingFlags(CommandLine &line);
    SamplingFlags(const SamplingFlags &) = delete;
    SamplingFlags &operator=(const SamplingFlags &) = delete;

    // With a new seed each time, unless one was given.
    SamplingOptions options(const Tokenizer &tokenizer) const;

private:
    SamplingOptions options_;
    int64_t seed_ = -1;
    bool ignore_eos_ = false;
};

} // namespace backplane
