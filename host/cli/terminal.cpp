#include "terminal.hpp"

#include <atomic>
#include <clocale>
#include <csignal>
#include <iostream>

#include <histedit.h>
#include <unistd.h>

#include "saved_text.hpp"
#include "standard_output.hpp"

namespace backplane {
namespace {

std::atomic<bool> interrupted = false;

struct LineAbandoned {};

} // namespace

bool is_terminal(std::FILE *stream) {
    return isatty(fileno(stream)) != 0;
}

InterruptWatch::InterruptWatch(bool breaks_reads) {
    interrupted = false;
    struct sigaction action{};
    struct sigaction previous{};
    action.sa_handler = [](int) { interrupted = true; };
    action.sa_flags = breaks_reads ? 0 : SA_RESTART;
    sigaction(SIGINT, &action, &previous);
    previous_ = previous.sa_handler;
}

InterruptWatch::~InterruptWatch() {
    std::signal(SIGINT, previous_);
}

bool InterruptWatch::was_interrupted() const {
    return interrupted;
}

class MessageReader::Editor {
public:
    Editor() {
        // Models read UTF-8, and in the locale "C" libedit drops all but ASCII.
        std::setlocale(LC_CTYPE, "C.UTF-8");
        editor_.reset(el_init("backplane", stdin, screen_, stderr));
        if (!editor_ || !history_) {
            throw std::bad_alloc();
        }
        HistEvent event;
        history(history_.get(), &event, H_SETSIZE, remembered_lines);
        history(history_.get(), &event, H_SETUNIQUE, 1);
        el_set(editor_.get(), EL_HIST, history, history_.get());
        el_set(editor_.get(), EL_EDITOR, "emacs");
        el_set(editor_.get(), EL_SIGNAL, 1);
        el_set(editor_.get(), EL_BIND, "^R", "em-inc-search-prev", nullptr);
        el_set(editor_.get(), EL_BIND, "^W", "ed-delete-prev-word", nullptr);
        el_set(editor_.get(), EL_BIND, "\\e[3~", "ed-delete-next-char", nullptr);
        el_source(editor_.get(), nullptr); // ~/.editrc
    }

    std::optional<std::string> read(bool continues) {
        using Prompt = const char *(*)(EditLine *);
        const Prompt first = [](EditLine *) { return "> "; };
        const Prompt further = [](EditLine *) { return ". "; };
        el_set(editor_.get(), EL_PROMPT, continues ? further : first);
        if (!continues) {
            std::fputc('\n', screen_);
        }

        const InterruptWatch watch(true);
        int length = 0;
        const char *text = el_gets(editor_.get(), &length);
        if (!text) {
            if (watch.was_interrupted()) {
                throw LineAbandoned();
            }
            std::fputc('\n', screen_);
            return std::nullopt;
        }
        std::string line = text;
        if (line.ends_with('\n')) {
            line.pop_back();
        }
        if (HistEvent event; !line.empty()) {
            history(history_.get(), &event, H_ENTER, line.c_str());
        }
        return line;
    }

private:
    static constexpr int remembered_lines = 1000;

    std::FILE *screen_ = is_terminal(results()) ? results() : stderr;
    std::unique_ptr<History, decltype(&history_end)> history_{history_init(), history_end};
    std::unique_ptr<EditLine, decltype(&el_end)> editor_{nullptr, el_end};
};

MessageReader::MessageReader()
    : editor_(is_terminal(stdin) ? std::make_unique<Editor>() : nullptr) {}

MessageReader::~MessageReader() = default;

std::optional<std::string> MessageReader::read_line(bool continues) {
    if (editor_) {
        return editor_->read(continues);
    }
    std::string line;
    if (!std::getline(std::cin, line)) {
        return std::nullopt;
    }
    return clean_saved_text(line);
}

std::optional<std::string> MessageReader::read() {
    std::string message;
    const auto is_blank = [&] { return message.find_first_not_of(" \t\n") == std::string::npos; };
    while (true) {
        try {
            const std::optional<std::string> line = read_line(!message.empty());
            if (!line) {
                return is_blank() ? std::nullopt : std::optional(message);
            }
            message += *line;
        } catch (const LineAbandoned &) {
            message.clear();
        }
        if (message.ends_with('\\')) {
            message.back() = '\n';
        } else if (is_blank()) {
            message.clear();
        } else {
            return message;
        }
    }
}

} // namespace backplane
