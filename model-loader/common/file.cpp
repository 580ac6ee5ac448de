#include "file.hpp"

#include <algorithm>
#include <vector>

namespace backplane {
namespace {

// This points to the files that await their check while the thread is in read_together().
thread_local std::vector<const InputFile *> *unchecked_files = nullptr;

} // namespace

void InputFile::read_together(const std::function<void()> &reads) {
    if (unchecked_files) {
        return reads();
    }
    std::vector<const InputFile *> files;
    unchecked_files = &files;
    try {
        reads();
    } catch (...) {
        unchecked_files = nullptr;
        throw;
    }
    unchecked_files = nullptr;
    std::ranges::for_each(files, &InputFile::check_unchanged);
}

void InputFile::check_after_read() const {
    if (!unchecked_files) {
        check_unchanged();
    } else if (std::ranges::count(*unchecked_files, this) == 0) {
        unchecked_files->push_back(this);
    }
}

std::string InputFile::read_text(uint64_t offset, size_t size) const {
    std::string text(size, '\0');
    read(offset, std::as_writable_bytes(std::span(text)));
    return text;
}

std::string InputFile::read_magic() const {
    return read_text(0, std::min<uint64_t>(size_, 4));
}

} // namespace backplane
