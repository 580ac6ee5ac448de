#include "terminal.hpp"

#include <atomic>
#include <clocale>
#include <csignal>
#include <cstdlib>

#include <histedit.h>
#include <poll.h>
#include <unistd.h>

#include "process.hpp"

namespace backplane {
namespace {

std::atomic<bool> interrupted = false;

} // namespace

void catch_ending_signals(void (*handler)(int signal)) {
    for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
        if (std::signal(number, handler) == SIG_IGN) {
            std::signal(number, SIG_IGN); // as under nohup
        }
    }
    std::signal(SIGXFSZ, SIG_IGN);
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

namespace {

// A terminal in bracketed-paste mode puts a paste between two escape sequences. This runs after the
// first, and puts the text into the line, so that its line breaks do not end the message.
unsigned char insert_paste(EditLine *editor, wint_t /*key*/) {
    constexpr std::wstring_view paste_end = L"\033[201~";
    std::wstring text;
    wchar_t line_break = 0; // the character before, if it began one
    for (wchar_t next = 0; !text.ends_with(paste_end) && el_wgetc(editor, &next) == 1;) {
        const bool breaks = next == L'\r' || next == L'\n';
        const bool ends_pair = breaks && line_break != 0 && line_break != next;
        line_break = breaks && !ends_pair ? next : 0;
        if (!ends_pair && next != 0) {
            text += breaks ? L'\n' : next;
        }
    }
    text.resize(text.size() - (text.ends_with(paste_end) ? paste_end.size() : 0));
    el_winsertstr(editor, text.c_str());
    return CC_REFRESH;
}

class Libedit : public LineEditor {
public:
    Libedit() {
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
        el_wset(editor_.get(), EL_ADDFN, L"insert-paste", L"Insert a paste", insert_paste);
        el_set(editor_.get(), EL_BIND, "\\e[200~", "insert-paste", nullptr);
        el_source(editor_.get(), nullptr); // ~/.editrc
    }

    std::optional<std::string> read(bool continues) override {
        using Prompt = const char *(*)(EditLine *);
        const Prompt first = [](EditLine *) { return "> "; };
        const Prompt further = [](EditLine *) { return ". "; };
        el_set(editor_.get(), EL_PROMPT, continues ? further : first);
        if (!continues) {
            std::fputc('\n', screen_);
        }

        const InterruptWatch watch(true);
        // Left to itself, libedit shows the prompt first, and a Ctrl-D typed in between is garbled.
        el_set(editor_.get(), EL_PREP_TERM, 1);
        int length = 0;
        mark_pastes(true);
        const char *text = el_gets(editor_.get(), &length);
        mark_pastes(false);
        if (!text) {
            if (watch.was_interrupted()) {
                throw Abandoned();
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

    bool has_more_input() override {
        pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
        return poll(&input, 1, 0) == 1 && input.revents == POLLIN;
    }

private:
    void mark_pastes(bool is_on) const {
        if (const char *kind = std::getenv("TERM"); kind && std::string_view(kind) != "dumb") {
            std::fputs(is_on ? "\033[?2004h" : "\033[?2004l", screen_);
            std::fflush(screen_);
        }
    }

    static constexpr int remembered_lines = 1000;

    std::FILE *screen_ = is_terminal(results()) ? results() : stderr;
    std::unique_ptr<History, decltype(&history_end)> history_{history_init(), history_end};
    std::unique_ptr<EditLine, decltype(&el_end)> editor_{nullptr, el_end};
};

} // namespace

std::unique_ptr<LineEditor> make_line_editor() {
    return std::make_unique<Libedit>();
}

} // namespace backplane
