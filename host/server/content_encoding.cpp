#include "content_encoding.hpp"

#include <array>
#include <memory>

#include <fmt/core.h>
#include <zlib.h>

#include "api_error.hpp"
#include "words.hpp"

namespace backplane::server {

void unpack_body(HttpRequest &request) {
    const std::string encoding = lower_case(request.header("content-encoding").value_or(""));
    if (encoding.empty() || encoding == "identity") {
        return;
    }
    if (encoding != "gzip" && encoding != "deflate") {
        throw ApiError(415, fmt::format("the Content-Encoding '{:.40}' is not supported; send the "
                                        "body as it is, or with gzip",
                                        encoding));
    }

    z_stream stream{.next_in = reinterpret_cast<Bytef *>(request.body.data()),
                    .avail_in = static_cast<uInt>(request.body.size())};
    constexpr int either_header = 32; // zlib then reads gzip's header or its own
    if (inflateInit2(&stream, MAX_WBITS + either_header) != Z_OK) {
        throw std::bad_alloc();
    }
    const std::unique_ptr<z_stream, decltype(&inflateEnd)> closer(&stream, inflateEnd);

    std::string body;
    std::array<char, 16 << 10> piece;
    for (int status = Z_OK; status != Z_STREAM_END;) {
        stream.next_out = reinterpret_cast<Bytef *>(piece.data());
        stream.avail_out = piece.size();
        status = inflate(&stream, Z_NO_FLUSH);
        if (status != Z_OK && status != Z_STREAM_END) {
            throw ApiError(400, fmt::format("the body is not whole {} data, as its "
                                            "Content-Encoding says",
                                            encoding));
        }
        body.append(piece.data(), piece.size() - stream.avail_out);
        if (body.size() > max_body_bytes) {
            throw ApiError(413, fmt::format("the unpacked body is larger than the limit of {} MiB",
                                            max_body_bytes >> 20));
        }
    }
    request.body = std::move(body);
}

} // namespace backplane::server
