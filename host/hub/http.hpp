// HTTP requests, over one connection where the server allows.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "environment.hpp"

namespace backplane::hub {

struct Response {
    enum class Cause {
        none,
        status,        // The server or a proxy answered with an error.
        no_server,     // No connection could be made.
        broken,        // The connection broke or stalled.
        certificate,   // The server's certificate is not trusted.
        wrong_content, // The answer is not what was asked for.
        other,
    };

    long status = 0; // 0 if there was no answer
    Cause cause = Cause::none;
    std::string failure;             // the cause in words, or empty if all went well
    std::optional<long> retry_after; // the seconds that the server asks us to wait
    // By names in lower case. A redirect's ETag and X-Linked-* stay until a later answer has them.
    std::map<std::string, std::string> headers;

    std::string header(const std::string &name) const {
        const auto found = headers.find(name);
        return found == headers.end() ? "" : found->second;
    }
    std::optional<uint64_t> number_header(const std::string &name) const;
};

struct Request {
    std::string url;
    std::optional<long> timeout; // the seconds of silence after which to give up
    uint64_t from = 0;           // the first byte wanted, which the server is free to ignore
    // Takes the body of a successful answer in pieces, with the status and headers. It may throw.
    // Without it, HEAD is sent.
    std::function<void(const Response &response, std::string_view bytes)> receive;
};

class Http {
public:
    explicit Http(const Environment &environment);

    // Follows redirects. The token goes only to the scheme, host and port of the request's URL.
    Response send(const Request &request);

    // Percent-encodes all but the slashes.
    std::string escape_path(std::string_view path) const;

    // Returns HOST:PORT of the proxy that stands before the endpoint, or "" if there is none.
    const std::string &proxy() const { return proxy_; }

private:
    std::string proxy_;
    std::unique_ptr<void, void (*)(void *)> curl_;
};

} // namespace backplane::hub
