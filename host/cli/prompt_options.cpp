#include "prompt_options.hpp"

#include <cerrno>
#include <charconv>
#include <fstream>
#include <iostream>
#include <system_error>

#include "console.hpp"
#include "saved_text.hpp"

namespace backplane {
namespace {

// A pipe has no size, so this reads in pieces.
std::string read_all(std::istream &file, const std::string &name) {
    std::string bytes;
    char piece[1 << 16];
    while (file) {
        file.read(piece, sizeof piece);
        bytes.append(piece, file.gcount());
    }
    if (!file.eof()) {
        throw std::system_error(errno, std::generic_category(), "cannot read " + name);
    }
    return bytes;
}

std::string read_all(const std::filesystem::path &path) {
    std::ifstream file(path, std::ios::binary);
    return read_all(file, path.string());
}

} // namespace

std::string read_message_file(const std::filesystem::path &path) {
    const std::string bytes = read_all(path);
    require_utf8(bytes, path.string());
    return clean_saved_text(bytes);
}

std::string read_piped_message() {
    const std::string bytes = is_terminal(stdin) ? "" : read_all(std::cin, "standard input");
    require_utf8(bytes, "standard input");
    return clean_saved_text(bytes);
}

EscapeFlags::EscapeFlags(CommandLine &line) {
    line.add({.names = "-e,--escape",
              .help = "Read escapes such as \\n in the texts of -p and -r (default)",
              .handler = [](const std::string &) {},
              .opposite = "--no-escape"});
    line.add({.names = "--no-escape",
              .help = "Take their backslashes as they are",
              .handler = [this](const std::string &) { is_off_ = true; },
              .opposite = "--escape"});
}

std::string EscapeFlags::apply(const std::string &text) const {
    constexpr std::string_view letters = "nrt'\"\\";
    constexpr std::string_view meanings = "\n\r\t'\"\\";
    std::string result;
    for (size_t at = 0; at < text.size(); ++at) {
        const bool escapes = !is_off_ && text[at] == '\\' && at + 1 < text.size();
        const size_t letter = escapes ? letters.find(text[at + 1]) : std::string::npos;
        uint8_t byte = 0;
        if (letter != std::string::npos) {
            result += meanings[letter];
            ++at;
        } else if (escapes && text[at + 1] == 'x' && at + 3 < text.size() &&
                   std::from_chars(&text[at + 2], &text[at + 4], byte, 16).ptr == &text[at + 4]) {
            result += static_cast<char>(byte);
            at += 3;
        } else {
            result += text[at];
        }
    }
    return result;
}

PromptOptions::PromptOptions(CommandLine &line) : escapes(line) {
    line.option("-p,--prompt", "TEXT", text_, "The text");
    line.option("-f,--file", "FILE", file_, "A file that holds the text");
}

std::string PromptOptions::read() const {
    if (text_ && file_) {
        throw UsageError("-p and -f each give the text; use only one of them");
    }
    if (!is_given()) {
        throw UsageError("no text was given; give it with -p TEXT or -f FILE");
    }
    return text_ ? escapes.apply(*text_) : read_all(*file_);
}

std::string PromptOptions::read_message() const {
    if (file_ && !text_) {
        return read_message_file(*file_);
    }
    std::string text = read();
    require_utf8(text, "the text of -p");
    return text;
}

} // namespace backplane
