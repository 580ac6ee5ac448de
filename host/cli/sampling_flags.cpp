#include "sampling_flags.hpp"

namespace backplane {

SamplingFlags::SamplingFlags(CommandLine &line) {
    line.option("--temp,--temperature", "T", options_.temperature,
                "Temperature; 0 always takes the best token (default: 0.8)");
    line.option("--top-k", "N", options_.top_k,
                "Keep the N best tokens; 0 keeps all (default: 40)");
    line.option("--top-p", "P", options_.top_p,
                "Keep the best tokens up to this probability (default: 0.95)");
    line.option("--min-p", "P", options_.min_p,
                "Drop tokens less than P times as likely as the best (default: 0.05)");
    line.add({"--repeat-penalty", "X", "Penalty on recent tokens (default: 1, none)",
              [this](const std::string &text) {
                  options_.repeat_penalty = CommandLine::parse_value<float>(text);
                  if (options_.repeat_penalty <= 0) {
                      throw UsageError("the penalty must be above 0; 1 means none");
                  }
              }});
    line.add({"--repeat-last-n", "N", "How many tokens are recent; -1 for all (default: 64)",
              [this](const std::string &text) {
                  options_.repeat_window =
                      text == "-1" ? UINT32_MAX : CommandLine::parse_value<uint32_t>(text);
              }});
    line.option("-s,--seed", "N", seed_, "Seed for the random choices (default: -1, a new one)");
    line.flag("--ignore-eos", ignore_eos_, "Never choose a token that ends the text");
}

SamplingOptions SamplingFlags::options(const Tokenizer &tokenizer) const {
    SamplingOptions options = options_;
    options.seed = seed_ < 0 ? std::random_device()() : static_cast<uint32_t>(seed_);
    for (int32_t id = 0; ignore_eos_ && static_cast<size_t>(id) < tokenizer.size(); ++id) {
        if (tokenizer.ends_generation(id)) {
            options.banned.push_back(id);
        }
    }
    return options;
}

} // namespace backplane
