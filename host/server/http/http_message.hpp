// An HTTP request and its response, as plain data.
#pragma once

#include <map>
#include <optional>
#include <string>

namespace backplane::server {

constexpr size_t max_header_bytes = 32 << 10; // of the request line and all headers together
constexpr size_t max_body_bytes = 16 << 20;

struct HttpRequest {
    std::string method;
    std::string target;                         // as it was sent
    std::string path;                           // decoded, and without the query
    std::map<std::string, std::string> headers; // by their names in lower case
    std::string body;
    std::string client; // the numeric address that the request came from

    // `name` must be in lower case.
    std::optional<std::string> header(const std::string &name) const {
        const auto found = headers.find(name);
        return found == headers.end() ? std::nullopt : std::optional(found->second);
    }
};

struct HttpResponse {
    std::string body;
    int status = 200;
    std::string content_type = "application/json; charset=utf-8";
    std::map<std::string, std::string> headers;
};

} // namespace backplane::server
