#include "sampling_flags.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "sampling_values.hpp"
#include "words.hpp"

namespace backplane {
namespace {

// As in llama.cpp, a temperature below 0 is greedy too.
float parse_temperature(const std::string &text) {
    return std::max(0.0f, CommandLine::parse_value<float>(text));
}

uint32_t parse_window(const std::string &text) {
    return text == "-1" ? UINT32_MAX : CommandLine::parse_value<uint32_t>(text);
}

uint32_t parse_top_k(const std::string &text) {
    return static_cast<uint32_t>(std::max(0, CommandLine::parse_value<int32_t>(text)));
}

} // namespace

SamplingFlags::SamplingFlags(CommandLine &line, const EscapeFlags &escapes) : escapes_(escapes) {
    line.option("-n,--n-predict", "N", max_tokens_,
                "The most tokens of an answer (default: -1, until the text or the context ends)");
    line.option("-r,--reverse-prompt,--stop", "TEXT", stops_,
                "End the answer just before this text (repeatable)");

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
              sets(&SamplingOptions::top_k, parse_top_k)});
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
    line.add({"--presence-penalty", "X", "Taken from each token that the answer has (default: 0)",
              sets(&SamplingOptions::presence_penalty, parse_float)});
    line.add({"--frequency-penalty", "X", "Taken for each time that it has it (default: 0)",
              sets(&SamplingOptions::frequency_penalty, parse_float)});
    const auto run_only = [this](const std::string &letters) {
        const auto apply = [letters](SamplingOptions &options) { keep_samplers(letters, options); };
        try {
            SamplingOptions tried;
            apply(tried);
        } catch (const std::invalid_argument &error) {
            throw UsageError(fmt::format("it {}", error.what()));
        }
        overrides_.emplace_back(apply);
    };
    line.add({"--samplers", "LIST",
              "Those to run, of penalties;top_k;top_p;min_p;temperature and in that order",
              [run_only](std::string text) {
                  std::ranges::replace(text, ',', ';');
                  run_only(sampler_letters(split_list(text, ';')));
              }});
    line.add({"--sampler-seq", "LETTERS", "The same by their letters: ekpmt", run_only});
    line.add({"-l,--logit-bias", "TOKEN+BIAS",
              "Add to a token's logit, as in 15043+1 or 15043-inf (repeatable)",
              [this](const std::string &text) { add_bias(text); }});
    line.option("-s,--seed", "N", seed_, "Seed for the random choices (default: -1, a new one)");
    line.flag("--ignore-eos", ignore_eos_, "Never choose a token that ends the text");
}

void SamplingFlags::add_bias(const std::string &text) {
    const size_t sign = text.find_first_of("+-");
    if (sign == 0 || sign == std::string::npos) {
        throw UsageError("'" + text + "' is not a token's id, a sign and a number");
    }
    const std::string number = text.substr(text[sign] == '+' ? sign + 1 : sign);
    biases_[CommandLine::parse_value<uint32_t>(text.substr(0, sign))] =
        lower_case(number) == "-inf" ? -INFINITY : CommandLine::parse_value<float>(number);
}

Request SamplingFlags::request_for(const Model &model) const {
    Request request{.max_tokens = max_tokens_ < 0 ? SIZE_MAX : static_cast<size_t>(max_tokens_),
                    .sampling = recommended_sampling(model.metadata),
                    .draws_seed = seed_ < 0,
                    .ignores_end_tokens = ignore_eos_};
    request.sampling.seed = static_cast<uint32_t>(seed_);
    for (const auto &apply : overrides_) {
        apply(request.sampling);
    }
    for (const std::string &stop : stops_) {
        request.reply.stops.push_back(escapes_.apply(stop));
    }
    std::map<int32_t, float> biases;
    for (const auto &[token, bias] : biases_) {
        if (const size_t count = model.metadata.get_strings("tokenizer.ggml.tokens").size();
            token >= count) {
            throw UsageError(
                fmt::format("-l: there is no token {}; ids go from 0 to {}", token, count - 1));
        }
        if (std::isinf(bias)) {
            request.sampling.banned.push_back(static_cast<int32_t>(token));
        } else {
            biases[static_cast<int32_t>(token)] = bias;
        }
    }
    request.sampling.biases = biases;
    return request;
}

} // namespace backplane
