// Decodes PNG, JPEG and WebP files. A helper program does it, so that no other command loads those
// libraries, and no file can crash the process that holds the model.
#pragma once

#include <string_view>

#include "pixels.hpp"

namespace backplane {

constexpr size_t max_image_bytes = size_t{64} << 20;
constexpr size_t max_image_pixels = size_t{1} << 27;

// Returns the picture as a person sees it: upright, in RGB, and over white where it is transparent.
// It is scaled to what `choose_size` returns for its own size, which is asked before any pixel is
// decoded.
//
// Throws std::invalid_argument for a file that cannot be used, with the end of a sentence about
// it, and std::runtime_error if the helper cannot be started.
Pixels decode_image(std::string_view file, Filter filter,
                    const std::function<ImageSize(ImageSize own)> &choose_size);

// The helper asks for each piece of the file with "more", and gets "bytes" or, at the end, "done".
// It answers "size" with the width and height, gets "scale" with both and the filter, and sends
// "bytes" of pixels. It may send "error" with a text instead of any of these.
constexpr size_t image_piece_bytes = 24 << 10;

} // namespace backplane
