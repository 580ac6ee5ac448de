// The only file that includes Boost.Beast and Asio, and that touches a socket.
#include "http_server.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <charconv>
#include <list>
#include <sstream>
#include <thread>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <fmt/core.h>

namespace backplane::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;

constexpr unsigned http_1_1 = 11;
constexpr std::chrono::milliseconds time_to_stop(500);

// When there is no room for a new connection, an old one that has no whole request is closed. It
// gets this long to send one, which is also the pause between attempts if none can be closed.
constexpr std::chrono::milliseconds time_before_eviction(50);

// A body of up to this size is taken however much the others hold.
constexpr size_t small_body_bytes = 64 << 10;

std::string path_of(std::string_view target) {
    target = target.substr(0, target.find('?'));
    std::string path;
    while (!target.empty()) {
        uint8_t byte = 0;
        const bool is_escape =
            target.size() >= 3 && target.front() == '%' &&
            std::from_chars(target.data() + 1, target.data() + 3, byte, 16).ptr ==
                target.data() + 3;
        path += is_escape ? static_cast<char>(byte) : target.front();
        target.remove_prefix(is_escape ? 3 : 1);
    }
    return path;
}

HttpRequest plain_request(const http::request_header<> &header) {
    HttpRequest request{.method = std::string(header.method_string()),
                        .target = std::string(header.target())};
    request.path = path_of(request.target);
    for (const auto &field : header) {
        std::string name(field.name_string());
        std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
        const auto [entry, is_new] = request.headers.try_emplace(std::move(name));
        entry->second.append(is_new ? "" : ", ").append(field.value().data(), field.value().size());
    }
    return request;
}

} // namespace

// Counts the bodies of all requests under way. Any thread may use it.
struct HeldBodies {
    explicit HeldBodies(size_t max) : limit(max) {}

    // The body must have been counted already.
    bool has_room_for(size_t body_bytes) const {
        return body_bytes <= small_body_bytes || bytes <= limit;
    }

    const size_t limit;
    std::atomic<size_t> bytes = 0;
};

// Accepts connections, and owns them. All but `start` and `stop` runs on the server's thread.
class HttpServer::Listener {
public:
    using Connections = std::list<std::shared_ptr<Connection>>;

    Listener(const std::string &host, uint16_t port, HttpLimits given_limits);

    void start(Handler given_handler);
    void stop();
    void forget(Connections::iterator connection);

    asio::io_context context{1};
    const HttpLimits limits;
    tcp::endpoint endpoint;
    Handler handler;
    const std::shared_ptr<HeldBodies> held_bodies =
        std::make_shared<HeldBodies>(limits.held_body_bytes);
    bool is_stopping = false;

private:
    error_code listen(const tcp::endpoint &address);
    void run();
    void accept();
    void make_room();
    void check_deadlines();
    void begin_stop();

    // The function may close the connection that it is given.
    void for_each_connection(const std::function<void(Connection &)> &function);

    tcp::acceptor acceptor_{context};
    asio::steady_timer accept_timer_{context};
    asio::steady_timer deadline_timer_{context};
    Connections connections_;
    std::thread thread_;
};

// A read is pending for as long as the connection is open, so it sees at once a client that leaves.
class HttpServer::Connection : public std::enable_shared_from_this<Connection> {
public:
    Connection(Listener &listener, tcp::socket socket)
        : listener_(listener), socket_(std::move(socket)) {}

    void start(Listener::Connections::iterator place) {
        place_ = place;
        error_code ignored;
        socket_.set_option(tcp::no_delay(true), ignored);
        client_ = socket_.remote_endpoint(ignored).address().to_string();
        await_request();
        read();
    }

    // Runs the function, unless the connection is closed. What it throws, such as a failed
    // allocation, ends this connection and no other.
    template <class Function>
    void guarded(Function &&function) {
        try {
            if (socket_.is_open()) {
                function();
            }
        } catch (const std::exception &) {
            close();
        }
    }

    void close() {
        if (!socket_.is_open()) {
            return;
        }
        const auto self = shared_from_this();
        error_code ignored;
        socket_.close(ignored);
        hold_body_bytes(0);
        listener_.forget(place_);
        if (const auto exchange = std::exchange(exchange_, nullptr)) {
            exchange->on_leave();
        }
    }

    // Returns since when the connection has been waiting for its client's request, if it is.
    std::optional<Clock::time_point> waiting_since() const {
        return phase_ == Phase::responding ? std::nullopt : std::optional(phase_start_);
    }

    void check_deadline(Clock::time_point now) {
        const HttpLimits &limits = listener_.limits;
        const std::chrono::milliseconds extra(held_body_bytes_ * 1000 / limits.min_body_rate);
        const bool is_late = now > phase_start_ + limits.request_time + extra;
        if (phase_ == Phase::headers && is_late) {
            refuse(408, "the headers took too long to arrive; send the request again");
        } else if (phase_ == Phase::body && is_late) {
            refuse(408, "the body arrived too slowly; send the request again");
        } else if ((phase_ == Phase::closing && is_late) ||
                   (phase_ == Phase::idle && now > phase_start_ + limits.idle_time) ||
                   (!sending_.empty() && now > last_sent_ + limits.idle_time)) {
            close();
        }
    }

    // ---- What a Responder calls ----

    bool awaits_response(uint64_t request) const { return exchange_ && request == request_number_; }

    void begin_response(HttpResponse response, bool is_stream) {
        http::response_header<> header;
        header.result(static_cast<unsigned>(response.status));
        const bool has_body = response.status != 204;
        is_chunked_ = is_stream && version_ >= http_1_1;
        if (has_body) {
            header.set(http::field::content_type, response.content_type);
        }
        if (is_chunked_) {
            header.set(http::field::transfer_encoding, "chunked");
        } else if (has_body && !is_stream) {
            header.set(http::field::content_length, std::to_string(response.body.size()));
        }
        for (const auto &[name, value] : response.headers) {
            header.set(name, value);
        }
        keeps_alive_ = keeps_alive_ && is_stream == is_chunked_ && !listener_.is_stopping &&
                       header[http::field::connection] != "close";
        header.set(http::field::connection, keeps_alive_ ? "keep-alive" : "close");

        std::ostringstream text;
        text.exceptions(std::ios::badbit);
        text << header;
        unsent_ += text.str();
        add_to_response(response.body, !is_stream);
    }

    void add_to_response(std::string_view text, bool is_last) {
        if (!omits_body_ && is_chunked_) {
            if (!text.empty()) { // An empty chunk would end the body.
                unsent_.append(fmt::format("{:x}\r\n", text.size())).append(text).append("\r\n");
            }
            unsent_ += is_last ? "0\r\n\r\n" : "";
        } else if (!omits_body_) {
            unsent_ += text;
        }
        if (is_last) {
            exchange_.reset();
        }
        flush();
    }

private:
    enum class Phase { idle, headers, body, responding, closing };

    void enter(Phase phase) {
        phase_ = phase;
        phase_start_ = Clock::now();
    }

    // ---- Reading ----

    void await_request() {
        enter(Phase::idle);
        ++request_number_;
        header_bytes_ = 0;
        version_ = http_1_1;
        omits_body_ = false;
        parser_.emplace();
        parser_->header_limit(max_header_bytes);
        parser_->body_limit(UINT64_MAX); // `take_headers` and `take_body` check the size.
    }

    void read() {
        socket_.async_read_some(asio::buffer(buffer_),
                                [this, self = shared_from_this()](error_code error, size_t size) {
                                    guarded([&] { error ? close() : receive(size); });
                                });
    }

    void receive(size_t size) {
        // A client may send its next requests early. One that sends too much loses them.
        if (phase_ == Phase::responding && input_.size() > max_header_bytes) {
            keeps_alive_ = false;
        } else if (phase_ != Phase::closing) {
            input_.append(buffer_.data(), size);
            parse();
        }
        read();
    }

    void parse() {
        if (phase_ == Phase::idle) {
            input_.erase(0,
                         input_.find_first_not_of("\r\n")); // Some clients end a body with these.
            if (!input_.empty()) {
                enter(Phase::headers);
            }
        }
        while ((phase_ == Phase::headers || phase_ == Phase::body) && !input_.empty()) {
            error_code error;
            const size_t used = parser_->put(asio::buffer(input_), error);
            input_.erase(0, used);
            header_bytes_ += phase_ == Phase::headers ? used : 0;

            // Beast's own limit holds for each call, and not for the lines of a chunked body.
            const bool needs_more = error == http::error::need_more;
            const size_t line_bytes =
                (phase_ == Phase::headers ? header_bytes_ : 0) + (needs_more ? input_.size() : 0);
            if (error == http::error::header_limit || line_bytes > max_header_bytes) {
                refuse(431,
                       fmt::format("the URL and the headers are larger than the limit of {} KiB",
                                   max_header_bytes >> 10));
            } else if (needs_more) {
                return;
            } else if (error) {
                refuse(400, fmt::format("the HTTP request is malformed: {}", error.message()));
            } else if (phase_ == Phase::body) {
                take_body();
            } else if (parser_->is_header_done()) {
                take_headers();
            }
        }
    }

    void take_headers() {
        const http::request_header<> &header = parser_->get();
        version_ = header.version();
        omits_body_ = header.method() == http::verb::head;
        open_exchange(plain_request(header));
        if (header.count(http::field::transfer_encoding) != 0 && !parser_->chunked()) {
            refuse(400, "the only Transfer-Encoding that is supported is chunked");
        } else if (!exchange_->on_headers()) {
            await_response(parser_->is_done() && parser_->keep_alive());
        } else if (parser_->content_length().value_or(0) > max_body_bytes) {
            refuse_size();
        } else {
            if (version_ >= http_1_1 && !parser_->is_done() &&
                boost::beast::iequals(header[http::field::expect], "100-continue")) {
                unsent_ += "HTTP/1.1 100 Continue\r\n\r\n";
                flush();
            }
            enter(Phase::body);
            take_body();
        }
    }

    void take_body() {
        std::string &body = parser_->get().body();
        hold_body_bytes(body.size());
        if (body.size() > max_body_bytes) {
            refuse_size();
        } else if (!listener_.held_bodies->has_room_for(body.size())) {
            refuse(429, too_many_bodies);
        } else if (parser_->is_done()) {
            exchange_->on_body(std::move(body));
            await_response(parser_->keep_alive());
        }
    }

    void hold_body_bytes(size_t size) {
        // For a smaller size, the difference wraps around and so subtracts.
        listener_.held_bodies->bytes += size - std::exchange(held_body_bytes_, size);
    }

    void open_exchange(HttpRequest request);

    void refuse_size() {
        refuse(413,
               fmt::format("the body is larger than the limit of {} MiB", max_body_bytes >> 20));
    }

    void refuse(int status, const std::string &message) {
        if (!exchange_) {
            open_exchange({});
        }
        await_response(false);
        hold_body_bytes(0);
        exchange_->on_error(status, message);
    }

    void await_response(bool keeps_alive) {
        enter(Phase::responding);
        keeps_alive_ = keeps_alive;
        parser_.reset();
    }

    // ---- Writing ----

    // What is added while a write is under way goes out with the next, so a slow client costs few.
    void flush() {
        if (!sending_.empty()) {
            return;
        }
        if (!unsent_.empty()) {
            sending_.swap(unsent_);
            write_from(0);
        } else if (phase_ == Phase::responding && !exchange_) {
            end_response();
        }
    }

    void write_from(size_t offset) {
        last_sent_ = Clock::now();
        socket_.async_write_some(
            asio::buffer(sending_) + offset,
            [this, self = shared_from_this(), offset](error_code error, size_t size) {
                guarded([&] {
                    if (error) {
                        close();
                    } else if (offset + size < sending_.size()) {
                        write_from(offset + size);
                    } else {
                        sending_.clear();
                        flush();
                    }
                });
            });
    }

    void end_response() {
        hold_body_bytes(0);
        sending_.shrink_to_fit();
        unsent_.shrink_to_fit();
        if (listener_.is_stopping) {
            close();
        } else if (keeps_alive_) {
            await_request();
            parse();
        } else {
            // Most clients send all of a body before they read the response, which they would lose
            // if the connection were closed on them. So what still comes is read and dropped.
            enter(Phase::closing);
            error_code ignored;
            socket_.shutdown(tcp::socket::shutdown_send, ignored);
        }
    }

    Listener &listener_;
    Listener::Connections::iterator place_;
    tcp::socket socket_;
    std::string client_;
    Phase phase_ = Phase::idle;
    Clock::time_point phase_start_;

    std::array<char, 8 << 10> buffer_;
    std::string input_; // what was received and is not parsed yet
    std::optional<http::request_parser<http::string_body>> parser_;
    size_t header_bytes_ = 0;
    size_t held_body_bytes_ = 0;

    uint64_t request_number_ = 0;
    std::shared_ptr<HttpExchange> exchange_; // from the headers until the response is complete
    unsigned version_ = http_1_1;
    bool omits_body_ = false;
    bool keeps_alive_ = false;
    bool is_chunked_ = false;

    std::string sending_;
    std::string unsent_;
    Clock::time_point last_sent_;
};

// Carries each call to the server's thread.
class HttpServer::Responder : public HttpResponder {
public:
    Responder(asio::io_context &context, std::weak_ptr<Connection> connection, uint64_t request,
              std::shared_ptr<HeldBodies> held_bodies)
        : context_(context), connection_(std::move(connection)), request_(request),
          held_bodies_(std::move(held_bodies)) {}

    ~Responder() override { held_bodies_->bytes -= unpacked_bytes_; }

    Responder(const Responder &) = delete;
    Responder &operator=(const Responder &) = delete;

    bool hold_unpacked(size_t bytes) override {
        held_bodies_->bytes += bytes;
        return held_bodies_->has_room_for(unpacked_bytes_ += bytes);
    }

    void send(HttpResponse response) override { begin(std::move(response), false); }
    void begin_stream(HttpResponse response) override { begin(std::move(response), true); }
    void write(std::string text) override { add(std::move(text), false); }
    void end_stream(std::string text) override { add(std::move(text), true); }

    void abort() override {
        post([](Connection &connection) { connection.close(); });
    }

private:
    void begin(HttpResponse response, bool is_stream) {
        post([response = std::move(response), is_stream](Connection &connection) mutable {
            connection.begin_response(std::move(response), is_stream);
        });
    }

    void add(std::string text, bool is_last) {
        post([text = std::move(text), is_last](Connection &connection) {
            connection.add_to_response(text, is_last);
        });
    }

    template <class Function>
    void post(Function function) {
        asio::post(context_, [function = std::move(function), weak = connection_,
                              request = request_]() mutable {
            if (const auto connection = weak.lock();
                connection && connection->awaits_response(request)) {
                connection->guarded([&] { function(*connection); });
            }
        });
    }

    asio::io_context &context_;
    const std::weak_ptr<Connection> connection_;
    const uint64_t request_;
    const std::shared_ptr<HeldBodies> held_bodies_;
    std::atomic<size_t> unpacked_bytes_ = 0;
};

void HttpServer::Connection::open_exchange(HttpRequest request) {
    request.client = client_;
    exchange_ = listener_.handler(
        std::move(request), std::make_shared<Responder>(listener_.context, weak_from_this(),
                                                        request_number_, listener_.held_bodies));
}

// ---- Listener ----

HttpServer::Listener::Listener(const std::string &host, uint16_t port, HttpLimits given_limits)
    : limits(given_limits) {
    error_code error;
    const auto addresses = tcp::resolver(context).resolve(
        host, std::to_string(port), tcp::resolver::passive | tcp::resolver::numeric_service, error);
    std::string cause = "there is no such address";
    for (const auto &address : addresses) {
        error = listen(address.endpoint());
        if (!error) {
            return;
        }
        cause = error.message();
        if (error == asio::error::address_in_use) {
            break; // On another address of this name, two servers would share the port unnoticed.
        }
    }
    throw std::runtime_error(fmt::format(
        "cannot listen on {} port {}: {}; choose another --host or --port", host, port, cause));
}

error_code HttpServer::Listener::listen(const tcp::endpoint &address) {
    try {
        acceptor_ = tcp::acceptor(context, address.protocol());
#ifndef BOOST_ASIO_WINDOWS // There the option would let two servers share a port.
        acceptor_.set_option(tcp::acceptor::reuse_address(true));
#endif
        if (address.address().is_v6()) {
            acceptor_.set_option(asio::ip::v6_only(false));
        }
        acceptor_.bind(address);
        acceptor_.listen();
        acceptor_.non_blocking(true);
        endpoint = acceptor_.local_endpoint();
        return {};
    } catch (const boost::system::system_error &error) {
        return error.code();
    }
}

void HttpServer::Listener::start(Handler given_handler) {
    handler = std::move(given_handler);
    thread_ = std::thread([this] { run(); });
}

void HttpServer::Listener::stop() {
    if (thread_.joinable()) {
        asio::post(context, [this] { begin_stop(); });
        thread_.join();
    }
}

// A failed allocation outside any connection may have broken one of the two chains of handlers, so
// both are then begun anew.
void HttpServer::Listener::run() {
    for (;;) {
        try {
            if (!is_stopping) {
                acceptor_.cancel();
                accept_timer_.cancel();
                accept();
                check_deadlines();
            }
            context.run();
            return;
        } catch (const std::bad_alloc &) {
            std::this_thread::sleep_for(time_before_eviction);
        }
    }
}

void HttpServer::Listener::accept() {
    if (connections_.size() >= limits.connections) {
        make_room();
        return;
    }
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
        if (is_stopping || error == asio::error::operation_aborted) {
            return;
        }
        if (error) { // Most likely the process may open no more files.
            make_room();
            return;
        }
        // A burst is taken whole, since each turn of a busy server would otherwise admit only one.
        while (!error) {
            const auto connection = std::make_shared<Connection>(*this, std::move(socket));
            const auto place = connections_.insert(connections_.end(), connection);
            connection->guarded([&] { connection->start(place); });
            if (connections_.size() >= limits.connections) {
                break;
            }
            socket = acceptor_.accept(error);
        }
        accept();
    });
}

void HttpServer::Listener::make_room() {
    std::shared_ptr<Connection> oldest;
    Clock::time_point oldest_start = Clock::now() - time_before_eviction;
    for (const auto &connection : connections_) {
        if (const auto start = connection->waiting_since(); start && *start < oldest_start) {
            oldest = connection;
            oldest_start = *start;
        }
    }
    if (oldest) {
        oldest->close();
    }
    accept_timer_.expires_after(oldest ? Clock::duration(0) : time_before_eviction);
    accept_timer_.async_wait([this](error_code error) {
        if (!error && !is_stopping) {
            accept();
        }
    });
}

void HttpServer::Listener::check_deadlines() {
    const Clock::time_point now = Clock::now();
    for_each_connection([now](Connection &connection) { connection.check_deadline(now); });
    constexpr int checks_in_each_limit = 30;
    deadline_timer_.expires_after(std::min(limits.request_time, limits.idle_time) /
                                  checks_in_each_limit);
    deadline_timer_.async_wait([this](error_code error) {
        if (!error && !is_stopping) {
            check_deadlines();
        }
    });
}

// The server's thread ends when no socket or timer is left to wait for.
void HttpServer::Listener::begin_stop() {
    is_stopping = true;
    error_code ignored;
    acceptor_.close(ignored);
    accept_timer_.cancel();
    deadline_timer_.expires_after(connections_.empty() ? Clock::duration(0) : time_to_stop);
    deadline_timer_.async_wait([this](error_code) { for_each_connection(&Connection::close); });
    for_each_connection([](Connection &connection) {
        if (connection.waiting_since()) {
            connection.close();
        }
    });
}

void HttpServer::Listener::forget(Connections::iterator connection) {
    connections_.erase(connection);
    if (is_stopping && connections_.empty()) {
        deadline_timer_.cancel();
    }
}

void HttpServer::Listener::for_each_connection(const std::function<void(Connection &)> &function) {
    for (auto next = connections_.begin(); next != connections_.end();) {
        const std::shared_ptr<Connection> connection = *next++;
        connection->guarded([&] { function(*connection); });
    }
}

// ---- HttpServer ----

HttpServer::HttpServer(const std::string &host, uint16_t port, HttpLimits limits)
    : host_(host), listener_(std::make_unique<Listener>(host, port, limits)) {}

HttpServer::~HttpServer() {
    stop();
}

std::string HttpServer::url() const {
    const bool is_ipv6 = host_.find(':') != std::string::npos;
    return fmt::format("http://{}:{}", is_ipv6 ? "[" + host_ + "]" : host_, port());
}

uint16_t HttpServer::port() const {
    return listener_->endpoint.port();
}

std::string HttpServer::address() const {
    return listener_->endpoint.address().to_string();
}

void HttpServer::start(Handler handler) {
    listener_->start(std::move(handler));
}

void HttpServer::stop() {
    listener_->stop();
}

bool is_loopback_address(const std::string &address) {
    error_code error;
    const asio::ip::address parsed = asio::ip::make_address(address, error);
    if (!error && parsed.is_v6() && parsed.to_v6().is_v4_mapped()) {
        return asio::ip::make_address_v4(asio::ip::v4_mapped, parsed.to_v6()).is_loopback();
    }
    return !error && parsed.is_loopback();
}

} // namespace backplane::server
