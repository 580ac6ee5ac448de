// host run: continues a text.
#include <cstdio>

#include <fmt/core.h>

#include "commands.hpp"
#include "engine_flags.hpp"
#include "generation.hpp"
#include "json_output.hpp"
#include "log.hpp"
#include "prompt_options.hpp"
#include "sampling_flags.hpp"
#include "stopwatch.hpp"
#include "utf8_stream.hpp"

namespace backplane {
namespace {

struct Continuation {
    std::vector<int32_t> tokens;
    std::string text;
    Json logprobs = Json::array();
    double prompt_seconds = 0;     // until the first token
    double generation_seconds = 0; // from the first token on
    size_t decode_steps = 0;
};

// Returns false once nobody reads it any more.
bool show(std::string_view text) {
    return std::fwrite(text.data(), 1, text.size(), stdout) == text.size() &&
           std::fflush(stdout) == 0;
}

std::vector<int32_t> encode_prompt(const Tokenizer &tokenizer, const std::string &text) {
    std::vector<int32_t> tokens = tokenizer.encode(text, {.parse_special = true});
    if (tokens.empty()) {
        if (!tokenizer.bos()) {
            throw UsageError("the prompt is empty, and the model has no token to begin with");
        }
        tokens.push_back(*tokenizer.bos());
    }
    return tokens;
}

Json best_tokens(const Prediction &prediction, size_t count) {
    Json list = Json::array();
    for (const Candidate &candidate : prediction.candidates(count)) {
        list.push_back(
            {{"id", candidate.id}, {"logprob", prediction.log_probability(candidate.logit)}});
    }
    return list;
}

double rate(size_t count, double seconds) {
    return seconds > 0 ? static_cast<double>(count) / seconds : 0;
}

} // namespace

void run_command(CommandLine &line) {
    EngineFlags flags(line);
    PromptOptions prompt_options(line);
    SamplingFlags sampling(line);
    int64_t max_tokens = -1;
    uint32_t logprobs = 0;
    line.option("-n,--n-predict", "N", max_tokens,
                "Tokens to generate (default: -1, until the text or the context ends)");
    line.option("--logprobs", "K", logprobs, "With --json, the K best tokens of each step");
    line.parse();

    Stopwatch stopwatch;
    const std::string prompt_text = prompt_options.read();
    const Model model = flags.model.load();
    const Tokenizer tokenizer(model.metadata);
    const std::vector<int32_t> prompt = encode_prompt(tokenizer, prompt_text);
    Sampler sampler = sampling.make_sampler(tokenizer);

    const size_t needed = std::max<size_t>(sampler.candidates_needed(), logprobs);
    flags.options.candidates = needed <= BP_MAX_TOP_K ? needed : 1;
    RunningModel running = flags.start(model);
    const double load_seconds = stopwatch.lap();

    const bool streams = !flags.common.json;
    Continuation result;
    Utf8Stream stream;
    bool started = false;
    const StopReason reason =
        generate(running.engine(), sampler,
                 {.prompt = prompt,
                  .max_tokens = max_tokens < 0 ? SIZE_MAX : static_cast<size_t>(max_tokens),
                  .logits = needed <= BP_MAX_TOP_K ? Logits::best_only : Logits::all},
                 [&](int32_t token, const Prediction &prediction) {
                     std::string shown;
                     if (std::exchange(started, true)) {
                         ++result.decode_steps;
                     } else {
                         result.prompt_seconds = stopwatch.lap();
                         shown = prompt_text;
                     }
                     const bool ends = tokenizer.ends_generation(token);
                     if (!ends) {
                         const std::string piece = tokenizer.piece(token);
                         result.tokens.push_back(token);
                         result.text += piece;
                         shown += piece;
                         if (logprobs > 0) {
                             result.logprobs.push_back(best_tokens(prediction, logprobs));
                         }
                     }
                     return (!streams || show(stream.push(shown))) && !ends;
                 });
    result.generation_seconds = stopwatch.lap();

    const double prompt_rate = rate(prompt.size(), result.prompt_seconds);
    const double generation_rate = rate(result.decode_steps, result.generation_seconds);
    if (streams) {
        show((started ? stream.finish() : prompt_text) + "\n");
        log_info(fmt::format("{} tokens of prompt at {:.1f} a second, {} generated at {:.1f}",
                             prompt.size(), prompt_rate, result.tokens.size(), generation_rate));
    } else {
        constexpr const char *reason_names[] = {"end", "length", "context"};
        Json document{{"prompt_tokens", prompt},
                      {"tokens", result.tokens},
                      {"text", result.text},
                      {"stop", reason_names[static_cast<int>(reason)]},
                      {"devices", running.engine().device_ids()},
                      {"timings",
                       {{"load_ms", 1000 * load_seconds},
                        {"prompt_ms", 1000 * result.prompt_seconds},
                        {"prompt_per_second", prompt_rate},
                        {"predicted_ms", 1000 * result.generation_seconds},
                        {"predicted_per_second", generation_rate}}}};
        if (logprobs > 0) {
            document["logprobs"] = std::move(result.logprobs);
        }
        print_json(document);
    }
    if (reason == StopReason::context_full) {
        log_warning(fmt::format("stopped, since the context of {} tokens is full",
                                running.engine().context()));
    }
    running.finish();
}

} // namespace backplane
