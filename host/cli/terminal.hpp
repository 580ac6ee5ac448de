// The user at a terminal: Ctrl-C, and the messages of a chat.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "console.hpp"

namespace backplane {

// For work that must tidy up: the signals that would end the program go to `handler`, and a limit
// on the size of files is an error like any other.
void catch_ending_signals(void (*handler)(int signal));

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

// Reads from the terminal, with editing and history.
class LineEditor {
public:
    struct Abandoned {}; // thrown for Ctrl-C

    virtual ~LineEditor() = default;

    // Shows the prompt for a message's first line, or for a further one. Nothing at Ctrl-D.
    virtual std::optional<std::string> read(bool continues) = 0;

    // Returns whether more keys are waiting already, as after a line in the middle of a paste.
    virtual bool has_more_input() = 0;
};

std::unique_ptr<LineEditor> make_line_editor();

// Reads standard input, with editing and history if it is a terminal.
class MessageReader {
public:
    MessageReader();

    bool is_interactive() const { return editor_ != nullptr; }

    // The next line that is not blank, with those that a paste or a final backslash joins to it.
    // Nothing at the end of the input. Ctrl-C at a terminal starts the message again.
    std::optional<std::string> read();

private:
    std::optional<std::string> read_line(bool continues);

    std::unique_ptr<LineEditor> editor_;
    bool has_ended_ = false;
};

} // namespace backplane
