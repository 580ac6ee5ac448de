#include "sampling_flags.hpp"

#include <algorithm>

#include "sampling_values.hpp"

namespace backplane {
namespace {

// As in llama.cpp, a temperature below 0 is greedy too.
float parse_temperature(const std::string &text) {
    return std::max(0.0f, CommandLine::parse_value<float>(text));
}

uint32_t parse_window(const std::string &text) {
    return text == "-1" ? UINT32_MAX : CommandLine::parse_value<uint32_t>(text);
}

} // namespace

SamplingFlags::SamplingFlags(CommandLine &line) {
    // Makes the handler of a flag that sets `member` to what `parse` returns.
    const auto sets = [this](auto member, auto parse) {
        return [this, member, parse](const std::string &text) {
            SamplingOptions tried;
            const auto value = tried.*member = parse(text);
            try {
                check_sampling(tried);
            } catch (const std::invalid_argument &error) {
                throw UsageError(error.what());
            }
            overrides_.emplace_back([=](SamplingOptions &options) { options.*member = value; });
        };
    };
    const auto parse_float = &CommandLine::parse_value<float>;
    line.add({"--temp,--temperature", "T",
              "Temperature; 0 always takes the best token (default: the model's, else 0.8)",
              sets(&SamplingOptions::temperature, parse_temperature)});
    line.add({"--top-k", "N", "Keep the N best tokens; 0 keeps all (default: the model's, else 40)",
              sets(&SamplingOptions::top_k, &CommandLine::parse_value<uint32_t>)});
    line.add({"--top-p", "P",
              "Keep the best tokens up to this probability (default: the model's, else 0.95)",
              sets(&SamplingOptions::top_p, parse_float)});
    line.add(
        {"--min-p", "P",
         "Drop tokens less than P times as likely as the best (default: the model's, else 0.05)",
         sets(&SamplingOptions::min_p, parse_float)});
    line.add({"--repeat-penalty", "X",
              "Penalty on recent tokens; 1 is none (default: the model's, else 1)",
              sets(&SamplingOptions::repeat_penalty, parse_float)});
    line.add({"--repeat-last-n", "N",
              "How many tokens are recent; -1 for all (default: the model's, else 64)",
              sets(&SamplingOptions::repeat_window, parse_window)});
    line.option("-s,--seed", "N", seed_, "Seed for the random choices (default: -1, a new one)");
    line.flag("--ignore-eos", ignore_eos_, "Never choose a token that ends the text");
}

Request SamplingFlags::request_for(const Model &model) const {
    Request request{.sampling = recommended_sampling(model.metadata),
                    .draws_seed = seed_ < 0,
                    .ignores_end_tokens = ignore_eos_};
    request.sampling.seed = static_cast<uint32_t>(seed_);
    for (const auto &apply : overrides_) {
        apply(request.sampling);
    }
    return request;
}

} // namespace backplane
