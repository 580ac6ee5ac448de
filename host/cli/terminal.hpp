// The user's side of a chat: all its operating-system calls, and those of libedit.
#pragma once

#include <cstdio>
#include <memory>
#include <optional>
#include <string>

namespace backplane {

bool is_terminal(std::FILE *stream);

// While it lives, Ctrl-C is noted and does not end the program.
class InterruptWatch {
public:
    // With `breaks_reads`, a read that waits for input fails too.
    explicit InterruptWatch(bool breaks_reads = false);
    ~InterruptWatch();
    InterruptWatch(const InterruptWatch &) = delete;
    InterruptWatch &operator=(const InterruptWatch &) = delete;

    bool was_interrupted() const;

private:
    void (*previous_)(int);
};

// Reads standard input, with editing and history if it is a terminal.
class MessageReader {
public:
    MessageReader();
    ~MessageReader();

    bool is_interactive() const { return editor_ != nullptr; }

    // The next line that is not blank, with those that a final backslash joins to it. Nothing at
    // the end of the input. Ctrl-C at a terminal starts the message again.
    std::optional<std::string> read();

private:
    class Editor;

    std::optional<std::string> read_line(bool continues);

    std::unique_ptr<Editor> editor_;
};

} // namespace backplane
