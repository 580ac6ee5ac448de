// A picture in memory, and the ways to cut and scale it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace backplane {

struct ImageSize {
    uint32_t width = 0;
    uint32_t height = 0;

    size_t area() const { return size_t{width} * height; }
    bool operator==(const ImageSize &) const = default;
};

struct Pixels {
    ImageSize size;
    std::vector<uint8_t> rgb; // [height, width, 3]
};

// The numbers are those of `resample` in a processor's configuration.
enum class Filter : uint32_t { lanczos = 1, bilinear = 2, bicubic = 3 };

// The filter widens as the picture shrinks, so that every pixel counts. Rows are scaled before
// columns and both results are rounded, as in the processors that models were trained with.
Pixels scaled(const Pixels &source, ImageSize size, Filter filter);

Pixels cropped(const Pixels &source, uint32_t left, uint32_t top, ImageSize size);

// An image, or a part of one, that a tower turns into one run of a prompt's tokens.
struct ImageTile {
    std::string digest; // is the same only for the same pixels
    ImageSize tokens;

    // The pixels may be made only now, since a cached tile never needs them.
    std::function<const Pixels &()> pixels;
};

} // namespace backplane
