// Makes stored pixels the picture that a person sees.
#include "decoder.hpp"

namespace backplane::decoder {
namespace {

uint8_t scaled_level(int level, int share) {
    return static_cast<uint8_t>((level * share + 127) / 255);
}

void write_rgb(const uint8_t *in, Channels channels, uint8_t *out) {
    for (int color = 0; color < 3; ++color) {
        const int level = in[color];
        out[color] = channels == Channels::rgb    ? level
                     : channels == Channels::rgba ? 255 - scaled_level(255 - level, in[3])
                     : channels == Channels::cmyk ? scaled_level(255 - level, 255 - in[3])
                                                  : scaled_level(level, in[3]);
    }
}

} // namespace

// Exif data is a TIFF header and a table of entries of 12 bytes, in either order of bytes.
Orientation orientation_in(std::string_view exif) {
    constexpr uint32_t orientation_tag = 0x112;
    if (constexpr std::string_view opening("Exif\0\0", 6); exif.starts_with(opening)) {
        exif.remove_prefix(opening.size());
    }
    const auto number = [&](size_t offset, size_t length) {
        uint32_t value = 0;
        for (size_t i = 0; i < length && offset + length <= exif.size(); ++i) {
            const char byte = exif[offset + (exif.starts_with("II") ? length - 1 - i : i)];
            value = value << 8 | static_cast<uint8_t>(byte);
        }
        return value;
    };
    const size_t table = number(4, 4);
    for (size_t entry = 0; entry < number(table, 2); ++entry) {
        if (const size_t start = table + 2 + 12 * entry; number(start, 2) == orientation_tag) {
            const uint32_t code = number(start + 8, 2);
            return {.mirrors_columns = code == 2 || code == 3 || code == 7 || code == 8,
                    .mirrors_rows = code == 3 || code == 4 || code == 6 || code == 7,
                    .transposes = code >= 5 && code <= 8};
        }
    }
    return {};
}

Pixels as_shown(const StoredPixels &stored, Orientation orientation) {
    const auto [width, height] = stored.size;
    Pixels result{orientation.shown(stored.size), std::vector<uint8_t>(3 * stored.size.area())};
    uint8_t *out = result.rgb.data();
    const size_t pixel_bytes = stored.pixel_bytes();
    for (size_t y = 0; y < height; ++y) {
        const uint8_t *row = stored.row(orientation.mirrors_rows ? height - 1 - y : y);
        for (size_t x = 0; x < width; ++x) {
            write_rgb(row + pixel_bytes * (orientation.mirrors_columns ? width - 1 - x : x),
                      stored.channels,
                      out + 3 * (orientation.transposes ? x * height + y : y * width + x));
        }
    }
    return result;
}

} // namespace backplane::decoder
