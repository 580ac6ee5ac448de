// Runs a program as if a person sat at its terminal.
#pragma once

#include <csignal>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <poll.h>
#include <pty.h>
#include <sys/wait.h>
#include <unistd.h>

namespace backplane::test {

class PseudoTerminal {
public:
    explicit PseudoTerminal(std::vector<std::string> command) {
        std::vector<char *> words;
        for (std::string &word : command) {
            words.push_back(word.data());
        }
        words.push_back(nullptr);
        const winsize size{.ws_row = 24, .ws_col = 200};
        child_ = forkpty(&descriptor_, nullptr, nullptr, &size);
        if (child_ == 0) {
            execvp(words[0], words.data());
            _exit(127);
        }
        if (child_ < 0) {
            throw std::runtime_error("cannot open a pseudo-terminal");
        }
    }

    ~PseudoTerminal() {
        if (child_ > 0) {
            kill(child_, SIGKILL);
            waitpid(child_, nullptr, 0);
        }
        close(descriptor_);
    }

    PseudoTerminal(const PseudoTerminal &) = delete;
    PseudoTerminal &operator=(const PseudoTerminal &) = delete;

    void type(const std::string &keys) const {
        if (write(descriptor_, keys.data(), keys.size()) != std::ssize(keys)) {
            throw std::runtime_error("cannot type");
        }
    }

    // Returns what is shown before `text` next appears.
    std::string read_until(const std::string &text) {
        while (shown_.find(text) == std::string::npos) {
            if (!read_more(patience_ms)) {
                throw std::runtime_error("'" + text + "' did not come after: " + shown_);
            }
        }
        std::string before = shown_.substr(0, shown_.find(text));
        shown_.erase(0, before.size() + text.size());
        return before;
    }

    // Waits until the program has gone into a read, where a signal reaches it for sure.
    void pause() {
        constexpr int quiet_ms = 200;
        while (read_more(quiet_ms)) {
        }
    }

    int exit_status() {
        while (read_more(patience_ms)) {
        }
        if (pollfd hang_up{.fd = descriptor_}; poll(&hang_up, 1, 0) != 1) {
            throw std::runtime_error("the program did not end after: " + shown_);
        }
        int status = 0;
        waitpid(std::exchange(child_, 0), &status, 0);
        return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }

private:
    static constexpr int patience_ms = 60'000;

    bool read_more(int timeout_ms) {
        pollfd wanted{.fd = descriptor_, .events = POLLIN};
        char bytes[4096];
        const ssize_t count =
            poll(&wanted, 1, timeout_ms) == 1 ? read(descriptor_, bytes, sizeof bytes) : 0;
        shown_.append(bytes, count > 0 ? static_cast<size_t>(count) : 0);
        return count > 0;
    }

    pid_t child_ = 0;
    int descriptor_ = -1;
    std::string shown_;
};

} // namespace backplane::test
