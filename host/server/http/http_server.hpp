// HTTP/1.1, and nothing of what it carries. One thread serves every connection.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "http_message.hpp"

namespace backplane::server {

constexpr const char *too_many_bodies = "the server holds too many large requests; try again later";

struct HttpLimits {
    // A connection may be silent for this long between requests, and a client may leave its
    // response unread for as long. Proxies drop idle connections after 60 s, and should be first.
    std::chrono::milliseconds idle_time{75'000};

    // The headers must arrive within this time, and so must the body, which gets a second more for
    // every `min_body_rate` bytes.
    std::chrono::milliseconds request_time{30'000};
    size_t min_body_rate = 8 << 10;

    size_t connections = 16'384;
    size_t held_body_bytes = size_t{1} << 30; // of all requests under way
};

// Sends the response to one request. Any thread may use it for as long as the server exists, and
// no call waits. What is sent to a client that has left is dropped.
class HttpResponder {
public:
    virtual ~HttpResponder() = default;

    // The response's own headers take the place of those that the server would write.
    virtual void send(HttpResponse response) = 0;

    // These send a response piece by piece. The body of `response` is the first piece.
    virtual void begin_stream(HttpResponse response) = 0;
    virtual void write(std::string text) = 0;
    virtual void end_stream(std::string text) = 0;

    // Closes the connection, for a response that cannot be completed.
    virtual void abort() = 0;

    // Counts what unpacking has added to the body towards `held_body_bytes`, for as long as this
    // object lives. Returns false if there is no room, and the request is then to be refused.
    virtual bool hold_unpacked(size_t bytes) = 0;
};

// Hears what becomes of one request. The server's thread calls it, so it must not wait.
class HttpExchange {
public:
    virtual ~HttpExchange() = default;

    // The headers have arrived. Returns false if it has responded, and the body is not to be read.
    virtual bool on_headers() = 0;

    virtual void on_body(std::string body) = 0;

    // The request is malformed, too large or too slow, and is to be answered with this status. It
    // may come in place of either call above.
    virtual void on_error(int status, const std::string &message) = 0;

    // The connection has ended before the response did.
    virtual void on_leave() = 0;
};

class HttpServer {
public:
    // The request has no body yet. If it is malformed, it may have no method or path either.
    using Handler =
        std::function<std::shared_ptr<HttpExchange>(HttpRequest, std::shared_ptr<HttpResponder>)>;

    // Takes the port, or with 0 any that is free. Clients wait until `start`.
    HttpServer(const std::string &host, uint16_t port, HttpLimits limits = {});
    ~HttpServer();

    HttpServer(const HttpServer &) = delete;
    HttpServer &operator=(const HttpServer &) = delete;

    std::string url() const;
    uint16_t port() const;

    // Returns the numeric address that the host name stood for.
    std::string address() const;

    // Starts the server's thread, and throws std::system_error if it cannot.
    void start(Handler handler);

    // Takes no more requests, gives the responses under way half a second, and closes every
    // connection. No handler or exchange is called after it returns.
    void stop();

private:
    class Listener;
    class Connection;
    class Responder;

    std::string host_;
    std::unique_ptr<Listener> listener_;
};

// Returns whether this is a numeric address of the loopback, such as 127.0.0.1 or ::1.
bool is_loopback_address(const std::string &address);

} // namespace backplane::server
