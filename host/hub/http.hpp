// HTTP requests, over one connection where the server allows.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "environment.hpp"

namespace backplane::hub {

struct Request {
    std::string url;
    uint64_t from = 0; // the first byte wanted
    // Takes the body of a successful answer in pieces, and may throw. Without it, HEAD is sent.
    std::function<void(std::string_view bytes)> receive;
};

struct Response {
    long status = 0;            // 0 if there was no answer
    std::string failure;        // empty if all went well
    bool refused_range = false; // the server sends only whole files
    // By names in lower case. Those of a redirect stay until a later answer has the same.
    std::map<std::string, std::string> headers;

    std::string header(const std::string &name) const {
        const auto found = headers.find(name);
        return found == headers.end() ? "" : found->second;
    }
};

class Http {
public:
    explicit Http(const Environment &environment);

    // Follows redirects. The token goes only to the scheme, host and port of the request's URL.
    Response send(const Request &request);

    // Percent-encodes all but the slashes.
    std::string escape_path(std::string_view path) const;

private:
    std::unique_ptr<void, void (*)(void *)> curl_;
};

} // namespace backplane::hub
