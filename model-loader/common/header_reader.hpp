// Reads the fields of a header in order, and never past the end of the file.
#pragma once

#include <bit>
#include <cstring>
#include <string>
#include <string_view>

#include "file.hpp"

namespace backplane {

static_assert(std::endian::native == std::endian::little, "model files are little-endian");

// The largest vocabularies take some 15 MiB.
constexpr uint64_t max_header_bytes = uint64_t{256} << 20;

class HeaderReader {
public:
    // `start` lies within the file.
    explicit HeaderReader(const InputFile &file, uint64_t start = 0)
        : file_(file), start_(start), position_(start), buffer_position_(start) {}

    const std::filesystem::path &path() const { return file_.path(); }
    uint64_t position() const { return position_; }

    // Call it on any count from the file before allocating or looping by that count.
    void require(uint64_t count, uint64_t bytes_each) const;

    // The view lasts until the next call.
    std::string_view bytes(uint64_t count);

    template <class Number>
    Number number() {
        Number value{};
        std::memcpy(&value, bytes(sizeof value).data(), sizeof value);
        return value;
    }

private:
    const InputFile &file_;
    uint64_t start_;
    uint64_t position_;
    uint64_t buffer_position_;
    std::string buffer_;
};

} // namespace backplane
