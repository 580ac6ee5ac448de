#include "header_reader.hpp"

#include <algorithm>

#include "file_error.hpp"

namespace backplane {

void HeaderReader::require(uint64_t count, uint64_t bytes_each) const {
    if (count > (file_.size() - position_) / bytes_each) {
        throw FileError(path(),
                        "the file is incomplete or damaged: it has {} bytes, and its header goes "
                        "on beyond them; download it again",
                        file_.size());
    }
    if (count > (max_header_bytes - (position_ - start_)) / bytes_each) {
        throw FileError(path(),
                        "the header exceeds the limit of {} MiB, so the file is probably damaged; "
                        "download it again",
                        max_header_bytes >> 20);
    }
}

std::string_view HeaderReader::bytes(uint64_t count) {
    constexpr uint64_t read_ahead = 64 << 10;
    require(count, 1);
    if (position_ + count > buffer_position_ + buffer_.size()) {
        buffer_.resize(std::min(std::max(count, read_ahead), file_.size() - position_));
        file_.read(position_, std::as_writable_bytes(std::span(buffer_)));
        buffer_position_ = position_;
    }
    const std::string_view result(buffer_.data() + (position_ - buffer_position_), count);
    position_ += count;
    return result;
}

} // namespace backplane
