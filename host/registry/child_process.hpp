// A process that does what might kill or hang ours, and tells us how it goes over a channel of its
// own. No signal handler is needed, and it is gone, with all that it started, once we are.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace backplane {

// A word that says what it is, then any fields. None may hold a NUL.
using Message = std::vector<std::string>;

using Deadline = std::chrono::steady_clock::time_point;
Deadline deadline_in(double seconds);

// The child's side. Making it ties the process's life to its parent's.
class Parent {
public:
    Parent();

    void send(const Message &message) const;
    Message receive() const; // empty if the parent is gone
};

struct Ending {
    bool timed_out = false;
    int signal = 0;
    std::optional<int> status; // unknown if the program that embeds us reaps every child
    std::string last_words;    // the last line that it printed

    // Completes "it ...", as in "crashed with SIGSEGV (a bad address)".
    std::string text() const;
};

class ChildProcess {
public:
    // Runs a program, and keeps what it prints to itself. Both throw std::system_error.
    ChildProcess(const std::filesystem::path &program, std::vector<std::string> arguments);

    // Runs a function in a copy of this process, which must have no other thread and no driver.
    // All that the copy prints goes to standard error.
    explicit ChildProcess(const std::function<void(const Parent &)> &work);

    ~ChildProcess() { finish(); }
    ChildProcess(const ChildProcess &) = delete;
    ChildProcess &operator=(const ChildProcess &) = delete;

    // Empty once the child has ended, or the time is up.
    Message receive(Deadline deadline);
    void send(const Message &message) const;

    // Kills whatever is left.
    const Ending &finish();

private:
    class Descriptor {
    public:
        Descriptor() = default;
        ~Descriptor() { reset(); }
        Descriptor(const Descriptor &) = delete;
        Descriptor &operator=(const Descriptor &) = delete;

        void reset(int number = -1);
        int get() const { return number_; }

    private:
        int number_ = -1;
    };

    enum class Link { channel, pipe };

    static void connect(Descriptor &ours, Descriptor &theirs, Link link);
    bool has_ended() const;
    void read_output();

    int id_ = 0;
    Descriptor channel_;
    Descriptor output_;
    std::string output_tail_;
    Ending ending_;
};

} // namespace backplane
