#include "terminal.hpp"

#include <iostream>

#include "saved_text.hpp"

namespace backplane {

MessageReader::MessageReader() : editor_(is_terminal(stdin) ? make_line_editor() : nullptr) {}

std::optional<std::string> MessageReader::read_line(bool continues) {
    if (editor_) {
        return editor_->read(continues);
    }
    std::string line;
    if (!std::getline(std::cin, line)) {
        return std::nullopt;
    }
    require_utf8(line, "standard input");
    return clean_saved_text(line);
}

std::optional<std::string> MessageReader::read() {
    std::string message;
    const auto is_blank = [&] { return message.find_first_not_of(" \t\n") == std::string::npos; };
    while (true) {
        try {
            const std::optional<std::string> line =
                has_ended_ ? std::nullopt : read_line(!message.empty());
            if (!line) {
                has_ended_ = true;
                return is_blank() ? std::nullopt : std::optional(message);
            }
            message += *line;
        } catch (const LineEditor::Abandoned &) {
            message.clear();
        }
        if (editor_ && !is_blank() && editor_->has_more_input()) {
            message += '\n';
        } else if (message.ends_with('\\')) {
            message.back() = '\n';
        } else if (is_blank()) {
            message.clear();
        } else {
            return message;
        }
    }
}

} // namespace backplane
