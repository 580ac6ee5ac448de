// The parts of the helper program decode-image, which decodes one file and ends.
#pragma once

#include <memory>
#include <string_view>

#include "pixels.hpp"

namespace backplane::decoder {

// Tells the parent why the file cannot be used, and ends the program. The C libraries' handlers of
// errors may not return, so they call this too.
[[noreturn]] void refuse(const std::string &reason);

enum class Channels { rgb, rgba, cmyk, inverted_cmyk };

// Pixels as the file has them. The memory is touched only as far as they are decoded.
struct StoredPixels {
    StoredPixels(ImageSize stored_size, Channels stored_channels)
        : size(stored_size), channels(stored_channels),
          bytes(std::make_unique_for_overwrite<uint8_t[]>(size.area() * pixel_bytes())) {}

    size_t pixel_bytes() const { return channels == Channels::rgb ? 3 : 4; }
    uint8_t *row(size_t y) const { return &bytes[y * size.width * pixel_bytes()]; }

    ImageSize size;
    Channels channels;
    std::unique_ptr<uint8_t[]> bytes;
};

// Gets what the header says, before any pixel is decoded. `exif` may be empty.
using OnHeader = std::function<void(ImageSize size, std::string_view exif)>;

StoredPixels read_file(std::string_view file, const OnHeader &on_header);

// Says how stored pixels are turned to be shown: mirrored first, and then transposed.
struct Orientation {
    bool mirrors_columns = false;
    bool mirrors_rows = false;
    bool transposes = false;

    ImageSize shown(ImageSize size) const {
        return transposes ? ImageSize{size.height, size.width} : size;
    }
};

// Data that is damaged, or says nothing of it, leaves the picture as it is.
Orientation orientation_in(std::string_view exif);

Pixels as_shown(const StoredPixels &stored, Orientation orientation);

} // namespace backplane::decoder
