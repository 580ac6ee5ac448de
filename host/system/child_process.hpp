// Runs a process that does what might kill or hang ours, and tells us how it goes over a channel of
// its own. No signal handler is needed, and it is gone, with all that it started, once we are.
#pragma once

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace backplane {

// A message is a word that says what it is, and then any fields. They may hold any bytes.
using Message = std::vector<std::string>;

// A packet is the form in which a message travels, with a NUL after each field.
std::string packet_of(const Message &message);
Message message_in(std::string_view packet);

// Returns one argument, as it must be written in a command.
std::string shell_word(const std::string &word);

using Deadline = std::chrono::steady_clock::time_point;
Deadline deadline_in(double seconds);

// The child talks to its parent through this. Making it ties the child's life to the parent's.
class Parent {
public:
    Parent();

    void send(const Message &message) const;
    Message receive() const; // empty if the parent is gone
};

struct Ending {
    bool timed_out = false;
    std::string crash;         // the signal or the exception that ended it, if one did
    std::optional<int> status; // unknown if the program that embeds us reaps every child
    std::string last_words;    // the last line that it printed

    // Completes "it ...", as in "crashed with SIGSEGV (a bad address)".
    std::string text() const;
};

class ChildProcess {
public:
    // Runs a program, and keeps what it prints to itself unless `echo` is given. Both throw
    // std::system_error.
    ChildProcess(const std::filesystem::path &program, std::vector<std::string> arguments,
                 std::FILE *echo = nullptr);

    // Runs a function in a copy of this process, which must have no other thread and no driver.
    // All that the copy prints goes to standard error. Windows has no such copies.
    explicit ChildProcess(const std::function<void(const Parent &)> &work);

    ~ChildProcess();
    ChildProcess(const ChildProcess &) = delete;
    ChildProcess &operator=(const ChildProcess &) = delete;

    // Returns an empty message once the child has ended, or the time is up.
    Message receive(Deadline deadline);
    void send(const Message &message) const;

    // Kills whatever is left.
    const Ending &finish();

private:
    struct Process; // the system's handles

    void hear_output(std::string_view piece);
    void note_last_words();

    std::unique_ptr<Process> process_;
    std::FILE *echo_ = nullptr;
    std::string output_tail_;
    Ending ending_;
};

} // namespace backplane
