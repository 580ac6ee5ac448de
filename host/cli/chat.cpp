// host chat: answers messages, in the model's chat template.
#include <fmt/core.h>

#include "commands.hpp"
#include "continuation.hpp"
#include "conversation.hpp"
#include "engine_flags.hpp"
#include "loaded_model.hpp"
#include "log.hpp"
#include "process.hpp"
#include "prompt_options.hpp"
#include "saved_text.hpp"
#include "stopwatch.hpp"
#include "template_flags.hpp"
#include "terminal.hpp"

namespace backplane {
namespace {

struct ChatFlags {
    explicit ChatFlags(CommandLine &line)
        : engine(line), question(line), continuation(line), chat_template(line) {
        line.add({"-sys,--system-prompt", "TEXT", "The system's message",
                  [this](const std::string &text) {
                      require_utf8(text, "the text of -sys");
                      system = text;
                  }});
        line.add({"-sysf,--system-prompt-file", "FILE", "A file that holds the system's message",
                  [this](const std::string &path) { system = read_message_file(path); }});
    }

    EngineFlags engine;
    PromptOptions question;
    ContinuationFlags continuation;
    TemplateFlags chat_template;
    std::optional<std::string> system;
};

// Shows a reply as it arrives: the answer on standard output, and the reasoning on standard error.
class ReplyView {
public:
    // Returns false when nobody reads the answer any more.
    bool add(const ReplyText &text) {
        if (!text.reasoning.empty()) {
            const std::string faint = "\033[2m" + escape_controls(text.reasoning) + "\033[0m";
            fmt::print(stderr, "{}", is_terminal(stderr) ? faint : text.reasoning);
            is_thinking_ = true;
        }
        if (!text.answer.empty()) {
            end_reasoning();
        }
        return write_text(results(), text.answer);
    }

    void finish(const ReplyText &text) {
        add(text);
        end_reasoning();
        if (!write_text(results(), "\n")) {
            throw std::system_error(errno, std::generic_category(), "cannot write the answer");
        }
    }

private:
    void end_reasoning() {
        if (std::exchange(is_thinking_, false)) {
            fmt::print(stderr, "\n\n");
        }
    }

    bool is_thinking_ = false;
};

// Returns the end of an answer that took two requests, with the second one's work as generation.
Finished join_parts(const Finished &first, Finished second) {
    const Usage more = std::exchange(second.usage, first.usage);
    second.usage.generated_tokens += more.generated_tokens;
    second.usage.drafted_tokens += more.drafted_tokens;
    second.usage.accepted_tokens += more.accepted_tokens;
    second.usage.generation_seconds += more.prompt_seconds + more.generation_seconds;
    return second;
}

class Chat {
public:
    // Each answer is asked for as `request` says.
    Chat(LoadedModel &model, Request request, bool prints_json, double load_seconds)
        : model_(model), context_(model.engine().context()), request_(std::move(request)),
          prints_json_(prints_json), load_seconds_(load_seconds) {}

    // Returns the conversation with this turn. Throws std::invalid_argument if it cannot be put to
    // the model.
    Conversation answer(Conversation conversation, std::string question) {
        const InterruptWatch watch;
        conversation.add({"user", std::move(question)});
        size_t dropped_turns = 0;
        Request request = request_;
        request.prompt = fitting_prompt(conversation, 0, dropped_turns);

        Continuation reply{request.prompt.tokens, request.logprobs.has_value()};
        ReplyView view;
        const auto on_token = [&](const Token &token) {
            reply.add(token);
            return prints_json_ || view.add(token.text);
        };
        const auto is_cancelled = [&] { return watch.was_interrupted(); };
        Finished finished = model_.generate(request, on_token, is_cancelled);

        // An answer that fills the context goes on after older turns have made room.
        while (finished.reason == FinishReason::context_full) {
            request.prompt = fitting_prompt(conversation, reply.tokens.size(), dropped_turns);
            if (request.prompt.tokens.size() + reply.tokens.size() > context_) {
                break;
            }
            request.resumed = reply.tokens;
            request.max_tokens = request_.max_tokens - reply.tokens.size();
            finished = join_parts(finished, model_.generate(request, on_token, is_cancelled));
        }
        reply.finish(finished);
        if (!prints_json_) {
            view.finish(finished.text);
        }
        report(reply, dropped_turns);

        std::vector<int32_t> computed = std::move(request.prompt.tokens);
        computed.insert(computed.end(), reply.tokens.begin(), reply.tokens.end());
        conversation.add_answer({"assistant", reply.text.answer, reply.text.reasoning},
                                std::move(computed));
        return conversation;
    }

private:
    // What follows a dropped turn must be computed again, so half of the context is freed at once.
    TextPrompt fitting_prompt(Conversation &conversation, size_t written, size_t &dropped) const {
        TextPrompt prompt = conversation.prompt();
        if (prompt.tokens.size() + written <= context_) {
            return prompt;
        }
        const size_t half = context_ / 2;
        dropped += conversation.shorten_to(half - std::min(half, written));
        return conversation.prompt();
    }

    void report(const Continuation &reply, size_t dropped_turns) const {
        if (prints_json_) {
            Json document = reply.document(model_.engine().device_ids(), load_seconds_);
            document["reasoning_content"] = reply.text.reasoning;
            document["cached_tokens"] = reply.usage.cached_tokens;
            document["dropped_turns"] = dropped_turns;
            print_json(document);
            std::fflush(results());
        }
        log_verbose(reply.speeds());
        if (dropped_turns > 0) {
            log_info(fmt::format("the context was full; oldest turns dropped: {}", dropped_turns));
        }
        if (reply.reason == FinishReason::context_full) {
            log_warning(fmt::format("stopped, since this turn alone fills the context of {} tokens",
                                    context_));
        }
    }

    LoadedModel &model_;
    size_t context_;
    Request request_;
    bool prints_json_;
    double load_seconds_;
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
    const std::string question = flags.question.is_given() ? flags.question.read_message() : "";
    const OpenedModel opened(flags.engine.model.load(), flags.chat_template.read_file());
    Conversation conversation(opened.chat_template(), opened.tokenizer(),
                              flags.chat_template.options);
    if (flags.system) {
        conversation.add({"system", *flags.system});
    }

    Request request = flags.continuation.request_for(opened);
    request.reply.splits_reasoning = true;

    EngineOptions &options = flags.engine.options;
    options.shares_cache = !flags.question.is_given();
    options.candidates = opened.candidates_for(request);
    RunningModel running = flags.engine.start(opened.model());
    {
        LoadedModel loaded(opened, running.engine());
        Chat chat(loaded, std::move(request), flags.engine.common.json, stopwatch.lap());
        if (flags.question.is_given()) {
            chat.answer(conversation, question);
        } else {
            converse(chat, conversation);
        }
    }
    running.finish();
}

} // namespace backplane
