#include "client.hpp"

#include <fmt/core.h>

#include "file_error.hpp"
#include "log.hpp"

namespace backplane::server {
namespace {

constexpr size_t max_waiting_lines = 8192;

// This is nginx's status for a client that has left. It shows only in the log and the metrics.
constexpr int client_has_left = 499;

std::string logged_word(const std::string &text) {
    return text.empty() ? "-" : printable(text);
}

// The message of an error may quote the request, so the log has only its code.
std::string_view logged_code(const ApiError &error) {
    return error.code().empty() && error.status() >= 500 ? std::string_view("server_error")
                                                         : error.code();
}

} // namespace

void RequestLog::write(std::string line) {
    if (waiting_ >= max_waiting_lines) {
        ++dropped_;
        return;
    }
    ++waiting_;
    thread_.post([this, line = std::move(line)] {
        log_info(line);
        if (--waiting_ == 0 && dropped_ != 0) {
            log_warning(fmt::format("{} requests were not logged, since standard error was not "
                                    "read in time",
                                    dropped_.exchange(0)));
        }
    });
}

Client::Client(const HttpRequest &request, std::shared_ptr<HttpResponder> responder,
               Metrics &metrics, RequestLog &log)
    : responder_(std::move(responder)), metrics_(metrics), log_(log),
      subject_(fmt::format("{} {} {}", request.client, logged_word(request.method),
                           logged_word(request.path))) {}

void Client::report(const RequestTotals &totals) {
    const std::lock_guard lock(mutex_);
    totals_ = totals;
}

void Client::hold_unpacked(size_t bytes) {
    if (!responder_->hold_unpacked(bytes)) {
        throw ApiError(429, too_many_bodies);
    }
}

void Client::respond(HttpResponse response) {
    send(std::move(response), "");
}

void Client::refuse(const ApiError &error) {
    HttpResponse response{.body = write_error(error), .status = error.status()};
    if (error.status() == 401) {
        response.headers["WWW-Authenticate"] = "Bearer";
    } else if (error.status() == 429) {
        response.headers["Retry-After"] = "1";
    }
    send(std::move(response), logged_code(error));
}

void Client::begin_stream(const std::string &content_type, std::string text) {
    HttpResponse response{std::move(text), 200, content_type, headers};
    response.headers.insert({{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}});
    const std::lock_guard lock(mutex_);
    if (!has_ended_) {
        set_status(response.status);
        responder_->begin_stream(std::move(response));
    }
}

void Client::write(std::string text) {
    if (!text.empty()) {
        responder_->write(std::move(text));
    }
}

void Client::end_stream(std::string text, const ApiError *error) {
    const std::lock_guard lock(mutex_);
    if (!has_ended_) {
        responder_->end_stream(std::move(text));
        end(error ? logged_code(*error) : "");
    }
}

void Client::abort() {
    responder_->abort();
}

void Client::when_left(std::function<void()> function) {
    std::unique_lock lock(mutex_);
    if (has_left_) {
        lock.unlock();
        function();
    } else if (!has_ended_) {
        when_left_ = std::move(function);
    }
}

void Client::leave() {
    const std::lock_guard lock(mutex_);
    if (has_ended_) {
        return;
    }
    has_left_ = true;
    if (when_left_) {
        when_left_();
    }
    if (status_ == 0) {
        set_status(client_has_left);
    }
    end("client_left");
}

void Client::send(HttpResponse response, std::string_view error) {
    response.headers.insert(headers.begin(), headers.end());
    const std::lock_guard lock(mutex_);
    if (!has_ended_) {
        set_status(response.status);
        responder_->send(std::move(response));
        end(error);
    }
}

void Client::set_status(int status) {
    status_ = status;
    metrics_.count_response(status);
}

void Client::end(std::string_view error) {
    has_ended_ = true;
    when_left_ = nullptr;
    if (is_routine && status_ == 200 && !is_verbose()) {
        return;
    }
    std::string line = fmt::format("{} {} seconds={:.3f}", subject_, status_,
                                   std::chrono::duration<double>(Clock::now() - arrival_).count());
    if (totals_) {
        line += fmt::format(" prompt={} cached={} generated={}", totals_->prompt_tokens,
                            totals_->cached_tokens, totals_->generated_tokens);
        if (totals_->first_token_seconds) {
            line += fmt::format(" first_token={:.3f}", *totals_->first_token_seconds);
        }
    }
    log_.write(error.empty() ? std::move(line) : fmt::format("{} error={}", line, error));
}

} // namespace backplane::server
