// host run: continues a text.
#include <fmt/core.h>

#include "commands.hpp"
#include "continuation.hpp"
#include "engine_flags.hpp"
#include "log.hpp"
#include "prompt_options.hpp"
#include "sampling_flags.hpp"
#include "scheduler.hpp"
#include "utf8_stream.hpp"

namespace backplane {
namespace {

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

} // namespace

void run_command(CommandLine &line) {
    EngineFlags flags(line);
    PromptOptions prompt_options(line);
    SamplingFlags sampling(line);
    ContinuationFlags wanted(line);
    line.parse();

    Stopwatch stopwatch;
    const std::string prompt_text = prompt_options.read();
    const Model model = flags.model.load();
    const Tokenizer tokenizer(model.metadata);
    GenerationRequest request{.prompt = encode_prompt(tokenizer, prompt_text),
                              .max_tokens = wanted.max_tokens,
                              .sampling = sampling.options(tokenizer),
                              .candidates = wanted.logprobs};
    flags.options.candidates = candidates_to_rank(request.sampling, wanted.logprobs);
    RunningModel running = flags.start(model);
    const double load_seconds = stopwatch.lap();

    const bool streams = !flags.common.json;
    Continuation continuation(request.prompt, wanted.logprobs);
    std::string text;
    Utf8Stream stream;
    request.on_token = [&](int32_t token, const Prediction &prediction) {
        const bool ends = tokenizer.ends_generation(token);
        const std::string piece = ends ? "" : tokenizer.piece(token);
        const std::string shown = continuation.has_started() ? piece : prompt_text + piece;
        continuation.add(token, prediction, ends);
        text += piece;
        return (!streams || show(stream.push(shown))) && !ends;
    };
    const Outcome outcome = Scheduler(running.engine()).generate(std::move(request));

    if (streams) {
        show((continuation.has_started() ? stream.finish() : prompt_text) + "\n");
        log_info(continuation.speeds(outcome));
    } else {
        print_json(
            continuation.document(text, outcome, running.engine().device_ids(), load_seconds));
    }
    if (outcome.reason == StopReason::context_full) {
        log_warning(fmt::format("stopped, since the context of {} tokens is full",
                                running.engine().context()));
    }
    running.finish();
}

} // namespace backplane
