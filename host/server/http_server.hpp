// HTTP, and nothing of what it carries.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace backplane::server {

constexpr size_t max_body_bytes = 16 << 20;

struct HttpRequest {
    std::string method;
    std::string path;
    std::function<std::optional<std::string>(const char *name)> header;

    // Throws an ApiError for a body that is too large or breaks off.
    std::function<std::string()> read_body;

    // This is always false with older versions of cpp-httplib, which tell that only of a stream.
    std::function<bool()> has_left;
};

// Most versions of cpp-httplib decode %XX and %uXXXX in the value of a header. Returns what those
// make of `value`.
std::string as_received_in_header(std::string_view value);

struct HttpStream {
    std::function<bool(std::string_view text)> write; // false if the client has left
    std::function<bool()> has_left;
};

struct HttpResponse {
    std::string body;
    int status = 200;
    std::string content_type = "application/json; charset=utf-8";
    std::map<std::string, std::string> headers;
    std::function<void(const HttpStream &)> stream; // in place of the body
};

class HttpServer {
public:
    using Handler = std::function<HttpResponse(const HttpRequest &)>; // does not throw

    // Takes the port, or with 0 any that is free. Clients wait until `start`.
    HttpServer(const std::string &host, uint16_t port);
    ~HttpServer();

    HttpServer(const HttpServer &) = delete;
    HttpServer &operator=(const HttpServer &) = delete;

    std::string url() const;

    // Returns the numeric address that the host name stood for.
    std::string address() const;

    // Returns at once. Each connection has one of the threads for as long as it lasts.
    void start(Handler handler, size_t threads);

    // Returns once every handler has.
    void stop();

private:
    struct State;
    std::unique_ptr<State> state_;
};

} // namespace backplane::server
