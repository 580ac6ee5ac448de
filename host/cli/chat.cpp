// host chat: answers messages, in the model's chat template.
#include <fmt/core.h>

#include "commands.hpp"
#include "continuation.hpp"
#include "conversation.hpp"
#include "engine_flags.hpp"
#include "log.hpp"
#include "prompt_options.hpp"
#include "reasoning_splitter.hpp"
#include "sampling_flags.hpp"
#include "saved_text.hpp"
#include "scheduler.hpp"
#include "standard_output.hpp"
#include "template_flags.hpp"
#include "terminal.hpp"

namespace backplane {
namespace {

struct ChatFlags {
    explicit ChatFlags(CommandLine &line)
        : engine(line), question(line), sampling(line), continuation(line), chat_template(line) {
        line.option("-sys,--system-prompt", "TEXT", system, "The system's message");
        line.add({"-sysf,--system-prompt-file", "FILE", "A file that holds the system's message",
                  [this](const std::string &path) { system = clean_saved_text(read_all(path)); }});
    }

    EngineFlags engine;
    PromptOptions question;
    SamplingFlags sampling;
    ContinuationFlags continuation;
    TemplateFlags chat_template;
    std::optional<std::string> system;
};

// Collects a reply and, unless JSON is wanted, shows it: the reasoning on standard error.
class ReplyView {
public:
    explicit ReplyView(bool is_shown) : is_shown_(is_shown) {}

    const ChatMessage &message() const { return message_; }

    // Returns false when nobody reads the answer any more.
    bool add(const ReplyText &text) {
        message_.reasoning += text.reasoning;
        message_.content += text.answer;
        if (!is_shown_) {
            return true;
        }
        if (!text.reasoning.empty()) {
            fmt::print(stderr, fmt::runtime(is_terminal(stderr) ? faint : "{}"), text.reasoning);
            is_thinking_ = true;
        }
        if (!text.answer.empty()) {
            end_reasoning();
        }
        return show(text.answer);
    }

    void finish() {
        end_reasoning();
        if (is_shown_ && !show("\n")) {
            throw std::system_error(errno, std::generic_category(), "cannot write the answer");
        }
    }

private:
    static constexpr const char *faint = "\033[2m{}\033[0m";

    void end_reasoning() {
        if (std::exchange(is_thinking_, false)) {
            fmt::print(stderr, "\n\n");
        }
    }

    bool is_shown_;
    bool is_thinking_ = false;
    ChatMessage message_{.role = "assistant"};
};

class Chat {
public:
    Chat(const ChatFlags &flags, const Tokenizer &tokenizer, Engine &engine, double load_seconds)
        : flags_(flags), tokenizer_(tokenizer), engine_(engine), load_seconds_(load_seconds),
          scheduler_(engine, [&](int32_t token) { return tokenizer.ends_generation(token); }) {}

    // Returns the conversation with this turn. Throws std::invalid_argument if it cannot be put to
    // the model.
    Conversation answer(Conversation conversation, std::string question) {
        const InterruptWatch watch;
        conversation.add({"user", std::move(question)});
        size_t dropped_turns = 0;
        ChatPrompt prompt = fitting_prompt(conversation, 0, dropped_turns);

        Continuation continuation(prompt.tokens, flags_.continuation.logprobs);
        ReasoningSplitter splitter(tokenizer_, prompt.text);
        ReplyView view(!flags_.engine.common.json);
        GenerationRequest request{.prompt = prompt.tokens,
                                  .max_tokens = flags_.continuation.max_tokens,
                                  .sampling = flags_.sampling.options(tokenizer_),
                                  .candidates = flags_.continuation.logprobs};
        request.on_token = [&](int32_t token, const Prediction &prediction) {
            const bool ends = tokenizer_.ends_generation(token);
            continuation.add(token, prediction, ends);
            return !ends && view.add(splitter.push(token));
        };
        const auto is_cancelled = [&] { return watch.was_interrupted(); };
        Outcome outcome = scheduler_.generate(request, is_cancelled);

        // An answer that fills the context goes on after older turns have made room.
        const std::vector<int32_t> &written = continuation.tokens();
        while (true) {
            if (outcome.reason == StopReason::context_full) {
                prompt = fitting_prompt(conversation, written.size(), dropped_turns);
            }
            request.prompt = prompt.tokens;
            request.prompt.insert(request.prompt.end(), written.begin(), written.end());
            if (outcome.reason != StopReason::context_full ||
                request.prompt.size() > engine_.context()) {
                break;
            }
            request.max_tokens = flags_.continuation.max_tokens - written.size();
            const Outcome rest = scheduler_.generate(request, is_cancelled);
            outcome.reason = rest.reason;
            outcome.drafted_tokens += rest.drafted_tokens;
            outcome.accepted_tokens += rest.accepted_tokens;
        }
        view.add(splitter.finish());
        view.finish();

        report(continuation, view.message(), outcome, dropped_turns, watch.was_interrupted());
        conversation.add_answer(view.message(), std::move(request.prompt));
        return conversation;
    }

private:
    // What follows a dropped turn must be computed again, so half of the context is freed at once.
    ChatPrompt fitting_prompt(Conversation &conversation, size_t written, size_t &dropped) const {
        ChatPrompt prompt = conversation.prompt();
        if (prompt.tokens.size() + written <= engine_.context()) {
            return prompt;
        }
        const size_t half = engine_.context() / 2;
        dropped += conversation.shorten_to(half - std::min(half, written));
        return conversation.prompt();
    }

    void report(const Continuation &continuation, const ChatMessage &reply, const Outcome &outcome,
                size_t dropped_turns, bool was_interrupted) const {
        if (flags_.engine.common.json) {
            Json document =
                continuation.document(reply.content, outcome, engine_.device_ids(), load_seconds_);
            document["reasoning_content"] = reply.reasoning;
            document["cached_tokens"] = outcome.cached_tokens;
            document["dropped_turns"] = dropped_turns;
            if (was_interrupted && outcome.reason == StopReason::asked) {
                document["stop"] = "interrupted";
            }
            print_json(document);
            std::fflush(results());
        }
        log_verbose(continuation.speeds(outcome));
        if (dropped_turns > 0) {
            log_info(fmt::format("the context was full; oldest turns dropped: {}", dropped_turns));
        }
        if (outcome.reason == StopReason::context_full) {
            log_warning(fmt::format("stopped, since this turn alone fills the context of {} tokens",
                                    engine_.context()));
        }
    }

    const ChatFlags &flags_;
    const Tokenizer &tokenizer_;
    Engine &engine_;
    double load_seconds_;
    Scheduler scheduler_;
};

void converse(Chat &chat, const Conversation &start) {
    MessageReader reader;
    if (reader.is_interactive()) {
        log_info("Ctrl-C stops an answer, /clear starts anew, and Ctrl-D or /exit ends the chat.");
    }
    Conversation conversation = start;
    while (const std::optional<std::string> message = reader.read()) {
        if (!reader.is_interactive()) {
            conversation = chat.answer(conversation, *message);
        } else if (*message == "/exit") {
            break;
        } else if (*message == "/clear") {
            conversation = start;
        } else {
            try {
                conversation = chat.answer(conversation, *message);
            } catch (const std::invalid_argument &refusal) {
                log_error(refusal.what());
            }
        }
    }
}

} // namespace

void chat_command(CommandLine &line) {
    ChatFlags flags(line);
    line.parse();

    Stopwatch stopwatch;
    const std::string question = flags.question.is_given() ? flags.question.read_as_typed() : "";
    const Model model = flags.engine.model.load();
    const Tokenizer tokenizer(model.metadata);
    Conversation conversation(flags.chat_template.load(model.metadata, tokenizer), tokenizer,
                              flags.chat_template.options);
    if (flags.system) {
        conversation.add({"system", *flags.system});
    }

    EngineOptions &options = flags.engine.options;
    options.shares_cache = !flags.question.is_given();
    options.candidates =
        candidates_to_rank(flags.sampling.options(tokenizer), flags.continuation.logprobs);
    RunningModel running = flags.engine.start(model);
    {
        Chat chat(flags, tokenizer, running.engine(), stopwatch.lap());
        if (flags.question.is_given()) {
            chat.answer(conversation, question);
        } else {
            converse(chat, conversation);
        }
    }
    running.finish();
}

} // namespace backplane
