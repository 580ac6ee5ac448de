// host run: continues a text.
#include <fmt/core.h>

#include "commands.hpp"
#include "console.hpp"
#include "continuation.hpp"
#include "engine_flags.hpp"
#include "loaded_model.hpp"
#include "log.hpp"
#include "process.hpp"
#include "prompt_options.hpp"
#include "stopwatch.hpp"

namespace backplane {

void run_command(CommandLine &line) {
    EngineFlags flags(line);
    PromptOptions prompt_options(line);
    ContinuationFlags wanted(line);
    line.parse();
    const bool streams = !flags.common.json;

    Stopwatch stopwatch;
    std::string text = prompt_options.read();
    const OpenedModel opened(flags.model.load());
    Request request = wanted.request_for(opened);
    request.prompt = opened.raw_prompt(std::move(text));
    request.reply.echoes_prompt = streams;
    if (request.prompt.tokens.empty()) {
        throw UsageError("the prompt is empty, and the model has no token to begin with");
    }
    flags.options.candidates = opened.candidates_for(request);
    RunningModel running = flags.start(opened.model());
    const double load_seconds = stopwatch.lap();

    Continuation answer{request.prompt.tokens, request.logprobs.has_value()};
    const Finished finished =
        LoadedModel(opened, running.engine()).generate(request, [&](const Token &token) {
            answer.add(token);
            return !streams || write_text(results(), token.text.answer);
        });
    answer.finish(finished);

    if (streams) {
        write_text(results(), finished.text.answer + "\n");
        log_info(answer.speeds());
    } else {
        print_json(answer.document(running.engine().device_ids(), load_seconds));
    }
    if (finished.reason == FinishReason::context_full) {
        log_warning(fmt::format("stopped, since the context of {} tokens is full",
                                running.engine().context()));
    }
    running.finish();
}

} // namespace backplane
