// The options that steer the choice of tokens.
#pragma once

#include "command_line.hpp"
#include "model.hpp"
#include "request.hpp"

namespace backplane {

class SamplingFlags {
public:
    explicit SamplingFlags(CommandLine &line);
    SamplingFlags(const SamplingFlags &) = delete;
    SamplingFlags &operator=(const SamplingFlags &) = delete;

    // Returns a request that samples as the flags say, and otherwise as the model recommends.
    Request request_for(const Model &model) const;

private:
    std::vector<std::function<void(SamplingOptions &)>> overrides_; // one for each flag given
    int64_t seed_ = -1;
    bool ignore_eos_ = false;
};

} // namespace backplane
