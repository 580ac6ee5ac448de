// The helper program decode-image. image_file.hpp has what it says to its parent.
#include <cstdlib>

#include <fmt/core.h>

#include "child_process.hpp"
#include "decoder.hpp"
#include "image_file.hpp"

namespace backplane::decoder {
namespace {

const Parent &parent() {
    static const Parent link;
    return link;
}

std::string receive_file() {
    std::string file;
    while (true) {
        parent().send({"more"});
        const Message piece = parent().receive();
        if (piece.size() != 2 || piece[0] != "bytes") {
            return file;
        }
        file += piece[1];
    }
}

void decode() {
    Orientation orientation;
    Message scaling;
    const auto on_header = [&](ImageSize size, std::string_view exif) {
        if (size.area() > max_image_pixels) {
            refuse(fmt::format("it is {} x {} pixels, and the limit is {} in all; scale it down",
                               size.width, size.height, max_image_pixels));
        }
        orientation = orientation_in(exif);
        const ImageSize shown = orientation.shown(size);
        parent().send({"size", std::to_string(shown.width), std::to_string(shown.height)});
        scaling = parent().receive();
    };
    const Pixels whole = [&] {
        const StoredPixels stored = read_file(receive_file(), on_header);
        return as_shown(stored, orientation);
    }();
    const auto number = [&](size_t field) {
        return static_cast<uint32_t>(std::stoul(scaling.at(field)));
    };
    const Pixels result = scaled(whole, {number(1), number(2)}, static_cast<Filter>(number(3)));
    const std::string_view bytes(reinterpret_cast<const char *>(result.rgb.data()),
                                 result.rgb.size());
    for (size_t sent = 0; sent < bytes.size(); sent += image_piece_bytes) {
        parent().send({"bytes", std::string(bytes.substr(sent, image_piece_bytes))});
    }
}

} // namespace

void refuse(const std::string &reason) {
    parent().send({"error", reason});
    std::_Exit(1);
}

} // namespace backplane::decoder

int main() {
    try {
        backplane::decoder::decode();
    } catch (const std::bad_alloc &) {
        backplane::decoder::refuse("there is too little memory to decode it; scale it down");
    } catch (const std::exception &error) {
        backplane::decoder::refuse(error.what());
    }
}
