// The way back to the client of one request. Every response leaves through it, and is counted and
// logged there.
#pragma once

#include <atomic>
#include <chrono>

#include "http_server.hpp"
#include "metrics.hpp"
#include "protocol.hpp"
#include "worker_pool.hpp"

namespace backplane::server {

// Writes lines on a thread of its own, so that a standard error that nobody reads stops no request.
class RequestLog {
public:
    // Drops the line if too many are waiting, and says later how many were dropped.
    void write(std::string line);

private:
    std::atomic<size_t> waiting_ = 0;
    std::atomic<size_t> dropped_ = 0;
    WorkerPool thread_{1};
};

// What a request has cost so far.
struct RequestTotals {
    size_t prompt_tokens = 0;
    size_t cached_tokens = 0;
    size_t generated_tokens = 0;
    std::optional<double> first_token_seconds;
};

// Any thread may use it. Once the response has ended or the client has left, calls do nothing.
class Client {
public:
    using Clock = std::chrono::steady_clock;

    Client(const HttpRequest &request, std::shared_ptr<HttpResponder> responder, Metrics &metrics,
           RequestLog &log);

    // These are set before any other thread gets the client.
    std::map<std::string, std::string> headers; // which its response has, whatever that is
    std::string (*write_error)(const ApiError &) = error_body;
    bool is_routine = false; // logs a success only with --verbose

    Clock::time_point arrival() const { return arrival_; }
    void report(const RequestTotals &totals);

    // Counts what unpacking has added to the body. Throws an ApiError if there is no room for it.
    void hold_unpacked(size_t bytes);

    void respond(HttpResponse response);
    void refuse(const ApiError &error);

    void begin_stream(const std::string &content_type, std::string text);
    void write(std::string text);
    void end_stream(std::string text, const ApiError *error = nullptr);

    // Closes the connection, where not even an error could be written.
    void abort();

    // Calls the function when the client leaves before its response has ended, or now if it has.
    // The function may not use the client.
    void when_left(std::function<void()> function);
    void leave();

private:
    void send(HttpResponse response, std::string_view error);
    void set_status(int status);
    void end(std::string_view error);

    const std::shared_ptr<HttpResponder> responder_;
    Metrics &metrics_;
    RequestLog &log_;
    const std::string subject_; // the address, the method and the path
    const Clock::time_point arrival_ = Clock::now();

    std::mutex mutex_; // guards what follows
    int status_ = 0;   // once the response has begun
    bool has_ended_ = false;
    bool has_left_ = false;
    std::function<void()> when_left_;
    std::optional<RequestTotals> totals_;
};

} // namespace backplane::server
