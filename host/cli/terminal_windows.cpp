#include "terminal.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>

#include "backplane/win32.hpp"
#include "process.hpp"

namespace backplane {
namespace {

std::atomic<bool> interrupted = false;

BOOL WINAPI note_interrupt(DWORD event) {
    if (event == CTRL_C_EVENT) {
        interrupted = true;
    }
    return event == CTRL_C_EVENT;
}

// The console itself edits a line, and keeps the history.
class ConsoleEditor : public LineEditor {
public:
    std::optional<std::string> read(bool continues) override {
        std::fputs(continues ? ". " : "\n> ", screen_);
        std::fflush(screen_);

        const InterruptWatch watch;
        std::wstring line;
        while (!line.ends_with(L'\n') && line.find_first_of(ending_keys) == std::wstring::npos) {
            const std::wstring piece = read_piece();
            if (piece.empty()) {
                return after_broken_read(watch);
            }
            line += piece;
        }
        if (line.find_first_of(ending_keys) != std::wstring::npos) {
            std::fputc('\n', screen_);
            return std::nullopt;
        }
        return win32::to_utf8(line.erase(line.find_last_not_of(L"\r\n") + 1));
    }

    bool has_more_input() override {
        std::array<INPUT_RECORD, 8> events{};
        DWORD count = 0;
        PeekConsoleInputW(GetStdHandle(STD_INPUT_HANDLE), events.data(), events.size(), &count);
        return std::any_of(events.begin(), events.begin() + count, [](const INPUT_RECORD &event) {
            return event.EventType == KEY_EVENT && event.Event.KeyEvent.bKeyDown;
        });
    }

private:
    static constexpr const wchar_t *ending_keys = L"\x04\x1a"; // Ctrl-D and Ctrl-Z

    static std::wstring read_piece() {
        CONSOLE_READCONSOLE_CONTROL control{.nLength = sizeof control,
                                            .dwCtrlWakeupMask = 1U << ending_keys[0]};
        std::wstring piece(longest_line, L'\0');
        DWORD count = 0;
        ReadConsoleW(GetStdHandle(STD_INPUT_HANDLE), piece.data(), longest_line, &count, &control);
        return piece.erase(count);
    }

    // Ctrl-C breaks the read before its handler has run, which it does on a thread of its own.
    std::nullopt_t after_broken_read(const InterruptWatch &watch) const {
        constexpr int max_pauses = 100;
        for (int pause = 0; pause < max_pauses && !watch.was_interrupted(); ++pause) {
            Sleep(10);
        }
        if (watch.was_interrupted()) {
            throw Abandoned();
        }
        std::fputc('\n', screen_);
        return std::nullopt;
    }

    static constexpr DWORD longest_line = 16384; // the console takes no more keys than fit

    std::FILE *screen_ = is_terminal(results()) ? results() : stderr;
};

} // namespace

void catch_ending_signals(void (*handler)(int signal)) {
    std::signal(SIGINT, handler);
    std::signal(SIGBREAK, handler);
}

// Ctrl-C always breaks a read from the console.
InterruptWatch::InterruptWatch(bool /*breaks_reads*/) : previous_(nullptr) {
    interrupted = false;
    SetConsoleCtrlHandler(note_interrupt, TRUE);
}

InterruptWatch::~InterruptWatch() {
    SetConsoleCtrlHandler(note_interrupt, FALSE);
}

bool InterruptWatch::was_interrupted() const {
    return interrupted;
}

std::unique_ptr<LineEditor> make_line_editor() {
    return std::make_unique<ConsoleEditor>();
}

} // namespace backplane
