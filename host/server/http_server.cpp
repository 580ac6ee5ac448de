// The only file that includes cpp-httplib, and that touches a socket.
#include "http_server.hpp"

#include <cerrno>
#include <charconv>
#include <future>
#include <system_error>

#include <fmt/core.h>
#include <httplib.h>

#include "reply.hpp"
#include "utf8.hpp"

namespace backplane::server {
namespace {

// Most clients send all of a body before they read the answer, which they would lose if the
// connection were closed on them. So what we do not want is still read, up to this size.
constexpr size_t max_drained_bytes = 8 * max_body_bytes;

uint64_t declared_length(const httplib::Request &request) {
    const std::string text = request.get_header_value("Content-Length");
    uint64_t length = 0;
    const auto result = std::from_chars(text.data(), text.data() + text.size(), length);
    return result.ec == std::errc::result_out_of_range ? UINT64_MAX : length;
}

ApiError too_large() {
    return {413, fmt::format("the body is larger than the limit of {} MiB", max_body_bytes >> 20)};
}

// Counts the bytes as they come, since they may be chunked or compressed.
class Body {
public:
    Body(const httplib::Request &request, const httplib::ContentReader *reader)
        : request_(request), reader_(reader) {}

    std::string read() {
        if (request_.is_multipart_form_data()) {
            throw ApiError(400, "the body must be JSON, not a multipart form");
        }
        std::string text;
        const bool is_whole = consume([&](const char *data, size_t size) {
            if (size_ <= max_body_bytes) {
                text.append(data, size);
            }
        });
        if (std::max(size_, declared_length(request_)) > max_body_bytes) {
            throw too_large();
        }
        if (!is_whole) {
            throw ApiError(400, "the body broke off, or its encoding is damaged");
        }
        return text;
    }

    void drain() {
        consume([](const char *, size_t) {});
    }

private:
    bool consume(const std::function<void(const char *, size_t)> &take) {
        const httplib::ContentReader *reader = std::exchange(reader_, nullptr);
        const uint64_t length = declared_length(request_);
        if (!reader || length > max_drained_bytes ||
            (length == 0 && !request_.has_header("Transfer-Encoding"))) {
            return true;
        }
        const auto receive = [&](const char *data, size_t size) {
            size_ += size;
            take(data, size);
            return size_ <= max_drained_bytes;
        };
        if (request_.is_multipart_form_data()) {
            return (*reader)([](const auto & /*part*/) { return true; }, receive);
        }
        return (*reader)(receive);
    }

    const httplib::Request &request_;
    const httplib::ContentReader *reader_; // null if there is nothing more to read
    uint64_t size_ = 0;
};

template <class Request>
bool has_left(const Request &request) {
    if constexpr (requires { request.is_connection_closed(); }) {
        return request.is_connection_closed();
    }
    return false;
}

void send(HttpResponse from, httplib::Response &to) {
    to.status = from.status;
    for (const auto &[name, value] : from.headers) {
        to.set_header(name, value);
    }
    if (!from.stream) {
        to.set_content(from.body, from.content_type);
        return;
    }
    to.set_chunked_content_provider(
        from.content_type, [stream = std::move(from.stream)](size_t, httplib::DataSink &sink) {
            // To the library, an empty write is the end.
            stream({.write =
                        [&](std::string_view text) {
                            return text.empty() || sink.write(text.data(), text.size());
                        },
                    .has_left = [&] { return !sink.is_writable(); }});
            sink.done();
            return true;
        });
}

void answer(const HttpServer::Handler &handler, const httplib::Request &request,
            const httplib::ContentReader *reader, httplib::Response &response) {
    Body body(request, reader);
    const auto header = [&](const char *name) {
        const auto found = request.headers.find(name);
        return found == request.headers.end() ? std::nullopt : std::optional(found->second);
    };
    HttpResponse result = handler({.method = request.method,
                                   .path = request.path,
                                   .header = header,
                                   .read_body = [&] { return body.read(); },
                                   .has_left = [&] { return has_left(request); }});
    body.drain();
    send(std::move(result), response);
}

// Gives a body to the errors with which the library refuses a request by itself.
void explain_error(const httplib::Request & /*request*/, httplib::Response &response) {
    if (response.body.empty()) {
        const ApiError error = response.status == 413
                                   ? too_large()
                                   : ApiError(response.status, "the HTTP request is malformed, or "
                                                               "its URL or a header is too long");
        send({.body = error_body(error), .status = response.status}, response);
    }
}

} // namespace

std::string as_received_in_header(std::string_view value) {
    std::string decoded;
    while (!value.empty()) {
        const bool is_wide = value.starts_with("%u");
        const size_t length = is_wide ? 6 : 3;
        const char *end = value.data() + std::min(length, value.size());
        uint16_t code = 0;
        const bool is_escape = value.front() == '%' && value.size() >= length &&
                               std::from_chars(end - (is_wide ? 4 : 2), end, code, 16).ptr == end;
        if (is_escape && is_wide) {
            append_character(code, decoded);
        } else {
            decoded += is_escape ? static_cast<char>(code) : value.front();
        }
        value.remove_prefix(is_escape ? length : 1);
    }
    return decoded;
}

struct HttpServer::State {
    httplib::Server server;
    socket_t listener = INVALID_SOCKET;
    std::string host;
    int port = 0;
    std::future<bool> listening;
};

HttpServer::HttpServer(const std::string &host, uint16_t port) : state_(std::make_unique<State>()) {
    httplib::Server &server = state_->server;
    server.set_tcp_nodelay(true);

    // The library's own choice, SO_REUSEPORT, would let two servers share a port unnoticed.
    socket_t &listener = state_->listener;
    server.set_socket_options([&listener](socket_t socket) {
        const int yes = 1;
        ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
        listener = socket;
    });
    state_->host = host;
    state_->port = port == 0 ? server.bind_to_any_port(host) : port;
    if (port == 0 ? state_->port < 0 : !server.bind_to_port(host, port)) {
        const std::string cause = listener == INVALID_SOCKET
                                      ? "there is no such address"
                                      : std::generic_category().message(errno);
        throw std::runtime_error(fmt::format(
            "cannot listen on {} port {}: {}; choose another --host or --port", host, port, cause));
    }

    // The library's backlog of 5 would hold a burst of clients up for seconds.
    ::listen(listener, SOMAXCONN);
}

HttpServer::~HttpServer() {
    stop();
}

std::string HttpServer::url() const {
    const std::string &host = state_->host;
    const bool is_ipv6 = host.find(':') != std::string::npos;
    return fmt::format("http://{}:{}", is_ipv6 ? "[" + host + "]" : host, state_->port);
}

std::string HttpServer::address() const {
    sockaddr_storage storage{};
    auto *address = reinterpret_cast<sockaddr *>(&storage);
    socklen_t size = sizeof storage;
    char text[NI_MAXHOST] = "";
    ::getsockname(state_->listener, address, &size);
    ::getnameinfo(address, size, text, sizeof text, nullptr, 0, NI_NUMERICHOST);
    return text;
}

void HttpServer::start(Handler handler, size_t threads) {
    using httplib::Request;
    using httplib::Response;
    using Routing = httplib::Server::HandlerResponse;
    httplib::Server &server = state_->server;
    server.new_task_queue = [threads] { return new httplib::ThreadPool(threads); };

    // An idle connection would hold a thread, wake it a hundred times a second, and delay a stop.
    server.set_keep_alive_max_count(1);

    server.set_pre_routing_handler([handler](const Request &request, Response &response) {
        const_cast<Request &>(request).ranges.clear(); // every answer is sent whole
        if (request.method == "POST") {
            return Routing::Unhandled;
        }
        answer(handler, request, nullptr, response);
        return Routing::Handled;
    });
    server.Post("[^]*", [handler = std::move(handler)](const Request &request, Response &response,
                                                       const httplib::ContentReader &reader) {
        answer(handler, request, &reader, response);
    });
    server.set_expect_100_continue_handler([](const Request &request, Response &response) {
        if (declared_length(request) <= max_body_bytes) {
            return 100;
        }
        return response.status = 413;
    });
    server.set_error_handler(httplib::Server::Handler(explain_error));

    // Until it runs, the library would not hear a stop.
    state_->listening = std::async(std::launch::async, [&] { return server.listen_after_bind(); });
    while (!server.is_running() &&
           state_->listening.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
    }
}

void HttpServer::stop() {
    if (state_->listening.valid()) {
        state_->server.stop();
        std::exchange(state_->listening, {}).wait();
    }
}

} // namespace backplane::server
