#include "image_file.hpp"

#include <optional>
#include <stdexcept>
#include <system_error>

#include <fmt/core.h>

#include "child_process.hpp"
#include "installation.hpp"

namespace backplane {
namespace {

constexpr double max_decoding_seconds = 60;

std::unique_ptr<ChildProcess> start_decoder() {
    const std::filesystem::path program = helper_path("decode-image");
    try {
        return std::make_unique<ChildProcess>(program, std::vector<std::string>());
    } catch (const std::system_error &error) {
        throw std::runtime_error(
            fmt::format("cannot start {}, which decodes images: {}; install Backplane whole, from "
                        "a build with libjpeg, libpng and libwebp",
                        program.string(), error.code().message()));
    }
}

} // namespace

Pixels decode_image(std::string_view file, Filter filter,
                    const std::function<ImageSize(ImageSize)> &choose_size) {
    if (file.size() > max_image_bytes) {
        throw std::invalid_argument(fmt::format(
            "it has too many bytes: the limit is {} MiB; save it smaller", max_image_bytes >> 20));
    }
    const std::unique_ptr<ChildProcess> decoder = start_decoder();
    const Deadline deadline = deadline_in(max_decoding_seconds);
    const auto number = [](const std::string &text) {
        return static_cast<uint32_t>(std::stoul(text));
    };
    Pixels pixels;
    while (pixels.rgb.empty() || pixels.rgb.size() < 3 * pixels.size.area()) {
        const Message message = decoder->receive(deadline);
        if (message.empty()) {
            const Ending &ending = decoder->finish();
            throw std::invalid_argument(
                ending.timed_out
                    ? fmt::format("decoding it took over {} s; save it smaller",
                                  max_decoding_seconds)
                    : fmt::format("its decoder {}; save it again as PNG or JPEG", ending.text()));
        }
        if (message[0] == "more") {
            const std::string piece(file.substr(0, image_piece_bytes));
            file.remove_prefix(piece.size());
            decoder->send({piece.empty() ? "done" : "bytes", piece});
        } else if (message[0] == "size") {
            pixels.size = choose_size({number(message.at(1)), number(message.at(2))});
            pixels.rgb.reserve(3 * pixels.size.area());
            decoder->send({"scale", std::to_string(pixels.size.width),
                           std::to_string(pixels.size.height),
                           std::to_string(static_cast<uint32_t>(filter))});
        } else if (message[0] == "bytes") {
            const auto *bytes = reinterpret_cast<const uint8_t *>(message.at(1).data());
            pixels.rgb.insert(pixels.rgb.end(), bytes, bytes + message[1].size());
        } else {
            throw std::invalid_argument(message.at(1));
        }
    }
    return pixels;
}

} // namespace backplane
