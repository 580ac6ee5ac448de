#include "prompt_options.hpp"

#include <cerrno>
#include <fstream>
#include <system_error>

#include "saved_text.hpp"

namespace backplane {
namespace {

// A pipe has no size, so this reads in pieces.
std::string read_all(const std::filesystem::path &path) {
    std::ifstream file(path, std::ios::binary);
    std::string bytes;
    char piece[1 << 16];
    while (file) {
        file.read(piece, sizeof piece);
        bytes.append(piece, file.gcount());
    }
    if (!file.eof()) {
        throw std::system_error(errno, std::generic_category(), "cannot read " + path.string());
    }
    return bytes;
}

} // namespace

std::string read_message_file(const std::filesystem::path &path) {
    const std::string bytes = read_all(path);
    require_utf8(bytes, path.string());
    return clean_saved_text(bytes);
}

PromptOptions::PromptOptions(CommandLine &line) {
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
    return text_ ? *text_ : read_all(*file_);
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
