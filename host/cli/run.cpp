// host run: continues a text.
#include <algorithm>

#include <fmt/core.h>

#include "commands.hpp"
#include "console.hpp"
#include "continuation.hpp"
#include "engine_flags.hpp"
#include "llama_options.hpp"
#include "loaded_model.hpp"
#include "log.hpp"
#include "process.hpp"
#include "prompt_options.hpp"
#include "stopwatch.hpp"

namespace backplane {
namespace {

// A model that was tuned for chat often ends a raw text at once.
void suggest_chat(const OpenedModel &opened, const Continuation &answer) {
    const auto is_blank = [&](int32_t token) {
        return opened.tokenizer().piece(token).find_first_not_of(" \n") == std::string::npos;
    };
    if (answer.reason == FinishReason::end_token && std::ranges::all_of(answer.tokens, is_blank) &&
        opened.model().metadata.contains("tokenizer.chat_template")) {
        log_info("the model wrote nothing; it expects a conversation, so try `backplane chat`");
    }
}

} // namespace

void run_command(CommandLine &line) {
    EngineFlags flags(line);
    PromptOptions prompt_options(line);
    ContinuationFlags wanted(line, prompt_options.escapes);
    bool hides_prompt = false;
    line.flag("--no-display-prompt", hides_prompt, "Print only the text that the model adds");
    add_llama_options(line);

    // llama-cli and `ollama run` hold a conversation when they are given no text.
    const bool has_text = line.has("--prompt") || line.has("--file");
    const bool has_model = line.has("--model") || line.has("--hf-repo");
    const std::string chat_option = find_chat_option(line);
    if (!line.has("--no-conversation") &&
        (!chat_option.empty() ||
         (!has_text && (line.has("[MODEL]") || (has_model && is_terminal(stdin)))))) {
        throw OtherCommand{"chat", line.arguments()};
    }
    line.parse();
    if (!chat_option.empty()) {
        log_warning(chat_option + " is for conversations, and does nothing with -no-cnv");
    }
    const bool streams = !flags.common.json;

    Stopwatch stopwatch;
    std::string text = prompt_options.read();
    const OpenedModel opened(flags.model.load());
    Request request = wanted.request_for(opened);
    request.prompt = opened.raw_prompt(std::move(text));
    request.reply.echoes_prompt = streams && !hides_prompt;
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
    suggest_chat(opened, answer);
    if (finished.reason == FinishReason::context_full) {
        log_warning(fmt::format("stopped, since the context of {} tokens is full",
                                running.engine().context()));
    }
    running.finish();
}

} // namespace backplane
