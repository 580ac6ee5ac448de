// host chat: answers messages, in the model's chat template.
#include <fmt/core.h>

#include "commands.hpp"
#include "continuation.hpp"
#include "conversation.hpp"
#include "engine_flags.hpp"
#include "file.hpp"
#include "image_file.hpp"
#include "llama_options.hpp"
#include "loaded_model.hpp"
#include "log.hpp"
#include "process.hpp"
#include "prompt_options.hpp"
#include "saved_text.hpp"
#include "stopwatch.hpp"
#include "template_flags.hpp"
#include "terminal.hpp"
#include "words.hpp"

namespace backplane {
namespace {

// One byte beyond the limit is enough for the file to be refused.
ChatImage read_image(const std::string &path) {
    const InputFile file(path);
    const size_t size = std::min<uint64_t>(file.size(), max_image_bytes + 1);
    return {.file = std::make_shared<const std::string>(file.read_text(0, size)), .name = path};
}

struct ChatFlags {
    explicit ChatFlags(CommandLine &line)
        : engine(line), question(line), continuation(line, question.escapes), chat_template(line) {
        line.add({"-sys,--system-prompt", "TEXT", "The system's message",
                  [this](const std::string &text) {
                      require_utf8(text, "the text of -sys");
                      system = text;
                  }});
        line.add({"-sysf,--system-prompt-file", "FILE", "A file that holds the system's message",
                  [this](const std::string &path) { system = read_message_file(path); }});
        line.add({"--image", "FILE", "An image for the first message: PNG, JPEG or WebP",
                  [this](const std::string &list) {
                      std::error_code ignored;
                      const bool is_one = std::filesystem::exists(list, ignored);
                      for (const std::string &path :
                           is_one ? std::vector{list} : split_list(list, ',')) {
                          images.push_back(read_image(path));
                      }
                  }});
        line.flag("-cnv,--conversation,-i,--interactive,-if,--interactive-first", goes_on,
                  "Go on with the conversation after the answer to -p");
        line.flag("-st,--single-turn", is_single_turn, "End after the first answer");
        line.flag("--no-show-timings", hides_speeds, "Leave out the speed after each answer");
    }

    EngineFlags engine;
    PromptOptions question;
    ContinuationFlags continuation;
    TemplateFlags chat_template;
    std::optional<std::string> system;
    std::vector<ChatImage> images;
    bool goes_on = false;
    bool is_single_turn = false;
    bool hides_speeds = false;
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
    Chat(LoadedModel &model, Request request, const ChatFlags &flags, double load_seconds)
        : model_(model), context_(model.engine().context()), request_(std::move(request)),
          prints_json_(flags.engine.common.json),
          shows_speeds_(!prints_json_ && !flags.hides_speeds), load_seconds_(load_seconds) {}

    // Returns the conversation with this turn. Throws std::invalid_argument if it cannot be put to
    // the model.
    Conversation answer(Conversation conversation, ChatMessage question) {
        const InterruptWatch watch;
        conversation.add(std::move(question));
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
            if (std::fflush(results()) != 0 || std::ferror(results())) {
                throw std::system_error(errno, std::generic_category(), "cannot write the answer");
            }
        } else if (reply.reason == FinishReason::max_tokens) {
            log_info(fmt::format("[cut after {} tokens, as -n says]", request_.max_tokens));
        } else if (reply.reason == FinishReason::cancelled) {
            log_info("[cut by Ctrl-C]");
        }
        (shows_speeds_ ? log_info : log_verbose)(reply.speeds());
        if (dropped_turns > 0) {
            log_info(fmt::format("the context was full; oldest turns dropped: {}", dropped_turns));
        }
        if (reply.reason == FinishReason::context_full) {
            log_warning(
                fmt::format("cut, since this turn alone fills the context of {} tokens", context_));
        }
    }

    LoadedModel &model_;
    size_t context_;
    Request request_;
    bool prints_json_;
    bool shows_speeds_;
    double load_seconds_;
};

// Joins the parts of one message by an empty line.
std::string joined_text(const std::string &first, const std::string &second) {
    return first.empty() || second.empty() ? first + second : first + "\n\n" + second;
}

// The turns of one conversation, and the commands that a person at a terminal may type instead.
class Dialogue {
public:
    Dialogue(Chat &chat, const Conversation &start, std::vector<ChatImage> images)
        : chat_(chat), start_(start), before_last_(start), conversation_(start),
          images_(std::move(images)) {}

    void ask(const std::string &text) {
        ChatMessage question{.role = "user",
                             .content = joined_text(attached_, text),
                             .images = std::exchange(images_, {})};
        Conversation answered = chat_.answer(conversation_, question);
        before_last_ = std::exchange(conversation_, std::move(answered));
        last_question_ = std::move(question);
        attached_.clear();
    }

    void read_messages(bool is_single_turn) {
        MessageReader reader;
        if (reader.is_interactive()) {
            log_info("Ctrl-C stops an answer, /help lists the commands, and Ctrl-D ends the chat.");
        }
        while (!has_ended_ && !(is_single_turn && last_question_)) {
            const std::optional<std::string> message = reader.read();
            if (!message) {
                break;
            }
            try {
                if (!reader.is_interactive() || !run_slash_command(*message)) {
                    ask(*message);
                }
            } catch (const std::invalid_argument &refusal) {
                if (!reader.is_interactive()) {
                    throw;
                }
                log_error(refusal.what());
            }
        }
    }

private:
    struct SlashCommand {
        std::string_view name;
        std::string_view argument; // empty if it takes none
        void (Dialogue::*run)(const std::string &argument);
        const char *help;
    };

    static std::span<const SlashCommand> slash_commands() {
        static constexpr SlashCommand table[] = {
            {"/regen", "", &Dialogue::regenerate, "Answer the last message again"},
            {"/read", "FILE", &Dialogue::attach, "Put a file's text before the next message"},
            {"/image", "FILE", &Dialogue::attach_image, "Put an image before the next message"},
            {"/clear", "", &Dialogue::clear, "Start a new conversation"},
            {"/help", "", &Dialogue::show_help, "List these commands"},
            {"/bye", "", &Dialogue::end, "End the chat, as Ctrl-D does"},
            {"/exit", "", &Dialogue::end, "The same"},
        };
        return table;
    }

    // Returns false for a message, which may well begin with a path or a comment.
    bool run_slash_command(const std::string &message) {
        const std::string name = message.substr(0, message.find(' '));
        std::string argument = message.substr(name.size());
        argument.erase(argument.find_last_not_of(' ') + 1)
            .erase(0, argument.find_first_not_of(' '));
        for (const SlashCommand &command : slash_commands()) {
            if (command.name == name && message.find('\n') == std::string::npos) {
                if (command.argument.empty() != argument.empty()) {
                    throw std::invalid_argument(
                        fmt::format("{} takes {}", name,
                                    argument.empty() ? command.argument : "nothing after it"));
                }
                (this->*command.run)(argument);
                return true;
            }
        }
        if (message.starts_with('/') &&
            message.find_first_not_of("abcdefghijklmnopqrstuvwxyz?", 1) == std::string::npos) {
            throw std::invalid_argument(
                fmt::format("there is no command {}; /help lists the commands", message));
        }
        return false;
    }

    void regenerate(const std::string & /*argument*/) {
        if (!last_question_) {
            throw std::invalid_argument("there is no answer yet to write again");
        }
        conversation_ = chat_.answer(before_last_, *last_question_);
    }

    void attach(const std::string &path) {
        try {
            const std::string text = read_message_file(path);
            attached_ = joined_text(attached_, text);
            log_info(fmt::format("the next message begins with {} bytes of {}", text.size(), path));
        } catch (const std::runtime_error &error) {
            throw std::invalid_argument(error.what());
        }
    }

    // A terminal puts quotes around the path of a file that is dragged into it.
    void attach_image(const std::string &path) {
        const bool is_quoted =
            path.size() > 2 && path.front() == path.back() && (path[0] == '\'' || path[0] == '"');
        try {
            const ChatImage image = read_image(is_quoted ? path.substr(1, path.size() - 2) : path);
            Conversation trial = start_;
            trial.add({.role = "user", .images = {image}});
            const size_t tiles = trial.prompt().images.tiles.size();
            images_.push_back(image);
            log_info(fmt::format("the next message begins with {}{}", image.name,
                                 tiles > 1 ? fmt::format(", in {} tiles", tiles) : ""));
        } catch (const std::runtime_error &error) {
            throw std::invalid_argument(error.what());
        }
    }

    void clear(const std::string & /*argument*/) {
        conversation_ = start_;
        last_question_.reset();
        images_.clear();
        attached_.clear();
    }

    void show_help(const std::string & /*argument*/) {
        for (const SlashCommand &command : slash_commands()) {
            log_info(fmt::format(
                "  {:<12} {}", fmt::format("{} {}", command.name, command.argument), command.help));
        }
        log_info("A paste is one message, and a backslash at the end of a line continues it.");
    }

    void end(const std::string & /*argument*/) { has_ended_ = true; }

    Chat &chat_;
    const Conversation start_;
    Conversation before_last_;
    Conversation conversation_;
    std::vector<ChatImage> images_; // for the next message
    std::optional<ChatMessage> last_question_;
    std::string attached_; // by /read, for the next message
    bool has_ended_ = false;
};

} // namespace

void chat_command(CommandLine &line) {
    ChatFlags flags(line);
    add_llama_options(line);
    if (line.has("--no-conversation")) {
        throw OtherCommand{"run", line.arguments()};
    }
    line.parse();

    Stopwatch stopwatch;
    const bool asks_once = flags.question.is_given() && (!flags.goes_on || flags.is_single_turn);
    std::string question = flags.question.is_given() ? flags.question.read_message() : "";
    const OpenedModel opened(flags.engine.model.load(), flags.chat_template.read_source());
    if (asks_once && !flags.question.names_file()) {
        question = joined_text(read_piped_message(), question);
    }
    Conversation conversation(opened.chat_template(), opened.tokenizer(),
                              flags.chat_template.options);
    if (flags.system) {
        conversation.add({"system", *flags.system});
    }

    Request request = flags.continuation.request_for(opened);
    request.reasoning_budget = flags.chat_template.reasoning_budget;
    request.reply.splits_reasoning = true;
    if (!flags.chat_template.splits_reasoning) {
        keep_reasoning_in_answer(request);
    }

    EngineOptions &options = flags.engine.options;
    options.shares_cache = !asks_once;
    options.candidates = opened.candidates_for(request);
    RunningModel running = flags.engine.start(opened.model());
    {
        LoadedModel loaded(opened, running.engine());
        Chat chat(loaded, std::move(request), flags, stopwatch.lap());
        Dialogue dialogue(chat, conversation, flags.images);
        if (flags.question.is_given()) {
            dialogue.ask(question);
        }
        if (!asks_once) {
            dialogue.read_messages(flags.is_single_turn);
        }
    }
    running.finish();
}

} // namespace backplane
