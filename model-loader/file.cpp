#include "file.hpp"

#include <algorithm>

namespace backplane {

std::string InputFile::read_text(uint64_t offset, size_t size) const {
    std::string text(size, '\0');
    read(offset, std::as_writable_bytes(std::span(text)));
    return text;
}

std::string InputFile::read_magic() const {
    return read_text(0, std::min<uint64_t>(size_, 4));
}

} // namespace backplane
