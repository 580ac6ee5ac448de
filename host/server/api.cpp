#include "api.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "content_encoding.hpp"
#include "memory_reserve.hpp"

namespace backplane::server {
namespace {

constexpr std::string_view health_path = "/health";
constexpr std::string_view metrics_path = "/metrics";

// An idle model waits this long for requests that are still being read. It is about one step of a
// GPU, which is the most that starting without them can waste.
constexpr std::chrono::milliseconds max_wait_for_reader(4);

// There are several even on a small machine, so that one large request does not hold the others up.
size_t reader_count() {
    return std::clamp(std::thread::hardware_concurrency() / 2, 4u, 8u);
}

size_t writer_count() {
    return std::clamp(std::thread::hardware_concurrency() / 4, 2u, 4u);
}

bool has_path(const Route &route, std::string_view path) {
    const bool is_prefix = route.path.ends_with('/') && route.path != "/";
    return is_prefix ? path.starts_with(route.path) : path == route.path;
}

} // namespace

// One request, from its headers until its route has read it.
class Api::Exchange : public HttpExchange, public std::enable_shared_from_this<Exchange> {
public:
    Exchange(Api &api, HttpRequest request, std::shared_ptr<HttpResponder> responder)
        : api_(api), request_(std::move(request)),
          client_(
              std::make_shared<Client>(request_, std::move(responder), api.metrics_, api.log_)) {
        client_->is_routine = request_.path == health_path || request_.path == metrics_path;
        find_route(api.own_routes_);
        is_own_route_ = route_ != nullptr;
        find_route(api.protocol_routes_);
    }

    // A request that is refused here costs nothing for its body.
    bool on_headers() override {
        try {
            api_.access_.check_host(request_);
            if (const auto origin = request_.header("origin")) {
                api_.access_.check_origin(*origin);
                client_->headers = {{"Access-Control-Allow-Origin", *origin}, {"Vary", "Origin"}};
                if (request_.method == "OPTIONS") {
                    client_->respond(preflight_response());
                    return false;
                }
            }
            if (request_.path != health_path) {
                scope_ = api_.access_.check_key(request_);
            }
            check_route();
            return true;
        } catch (const std::exception &) {
            client_->refuse(ApiError::from(std::current_exception()));
            return false;
        }
    }

    void on_body(std::string body) override {
        if (is_own_route_) {
            handle(std::move(request_));
            return;
        }
        request_.body = std::move(body);
        expectation_.emplace(api_.model_.loaded.queue(), max_wait_for_reader);
        api_.readers_.post([self = shared_from_this()] { self->read(); });
    }

    void on_error(int status, const std::string &message) override {
        client_->refuse({status, message});
    }

    // A request that still waits for a reader gives its memory up now.
    void on_leave() override {
        if (!is_taken_.exchange(true)) {
            std::string().swap(request_.body);
            expectation_.reset();
        }
        client_->leave();
    }

private:
    void find_route(const std::vector<Route> &routes) {
        const std::string_view method =
            request_.method == "HEAD" ? std::string_view("GET") : request_.method;
        for (const Route &route : routes) {
            if (!route_ && has_path(route, request_.path)) {
                client_->write_error = route.write_error;
                methods_.push_back(route.method);
                route_ = route.method == method ? &route : nullptr;
            }
        }
    }

    void check_route() {
        if (methods_.empty()) {
            throw ApiError(404, fmt::format("there is no route {:.200}{}", request_.path, hint()));
        }
        if (!route_) {
            client_->headers["Allow"] = fmt::format("{}", fmt::join(methods_, ", "));
            throw ApiError(405, fmt::format("{:.200} takes {}, not {:.20}", request_.path,
                                            fmt::join(methods_, " or "), request_.method));
        }
        if (request_.header("content-type").value_or("").starts_with("multipart/")) {
            throw ApiError(400, "the body must be JSON, not a multipart form");
        }
    }

    // Clients differ in whether they add /v1 to the base URL that they are given.
    std::string_view hint() const {
        const auto exists = [this](const std::string &path) {
            return std::ranges::any_of(api_.protocol_routes_,
                                       [&](const Route &route) { return has_path(route, path); });
        };
        const std::string version = "/v1";
        if (exists(version + request_.path)) {
            return "; end this client's base URL with /v1";
        }
        if (request_.path.starts_with(version) && exists(request_.path.substr(version.size()))) {
            return "; leave /v1 out of this client's base URL";
        }
        return "";
    }

    HttpResponse preflight_response() const {
        return {.status = 204,
                .headers = {{"Access-Control-Allow-Methods", "GET, POST, DELETE"},
                            {"Access-Control-Allow-Headers",
                             request_.header("access-control-request-headers").value_or("*")},
                            {"Access-Control-Max-Age", "600"}}};
    }

    void read() {
        if (!is_taken_.exchange(true)) {
            restore_memory_reserve();
            handle(std::move(request_));
            expectation_.reset();
        }
    }

    void handle(HttpRequest request) {
        try {
            if (api_.is_stopping_ && !is_own_route_) {
                std::rethrow_exception(api_.model_.loaded.queue().status().closed);
            }
            if (const size_t sent = request.body.size(); sent > 0) {
                unpack_body(request);
                client_->hold_unpacked(std::max(request.body.size(), sent) - sent);
            }
            const std::string_view rest =
                std::string_view(request.path).substr(route_->path.size());
            Reply reply = route_->handle({request, api_.model_, rest, scope_});
            if (Generation *generation = std::get_if<Generation>(&reply)) {
                for (Request &each : generation->requests) {
                    each.cache_scope = scope_;
                }
                api_.completions_.start(std::move(*generation), client_);
            } else {
                client_->respond(std::get<HttpResponse>(std::move(reply)));
            }
        } catch (const std::exception &) {
            client_->refuse(ApiError::from(std::current_exception()));
        }
    }

    Api &api_;
    HttpRequest request_;
    const std::shared_ptr<Client> client_;
    const Route *route_ = nullptr;
    bool is_own_route_ = false;
    std::vector<std::string_view> methods_; // that the path takes
    std::string scope_;
    std::optional<RequestQueue::Expectation> expectation_;

    // Whoever sets this has the request and the expectation: a reader, or a client that leaves.
    std::atomic<bool> is_taken_ = false;
};

Api::Api(HttpServer &http, ServedModel model, Access access, std::vector<Route> routes,
         std::function<void(const QueueClosed &)> on_failure)
    : http_(http), model_(std::move(model)), access_(std::move(access)),
      protocol_routes_(std::move(routes)), own_routes_(own_routes()),
      completions_(model_.loaded, metrics_, writer_count()), readers_(reader_count()) {
    try {
        model_.loaded.queue().start_thread(
            [this] { completions_.write_events(); },
            [on_failure = std::move(on_failure)](const QueueClosed &closed) {
                if (closed.device_failure && on_failure) {
                    on_failure(closed);
                }
            });
        http_.start([this](HttpRequest request, std::shared_ptr<HttpResponder> responder) {
            return std::make_shared<Exchange>(*this, std::move(request), std::move(responder));
        });
    } catch (...) {
        stop();
        throw;
    }
}

void Api::stop() {
    RequestQueue &queue = model_.loaded.queue();
    queue.close();
    is_stopping_ = true;
    completions_.fail_all(queue.status().closed);
    http_.stop();
    queue.stop();
}

std::vector<Route> Api::own_routes() {
    const auto metrics = [this](const Call &) {
        return HttpResponse{.body = metrics_.page(model_.loaded.queue().status()),
                            .content_type = "text/plain; version=0.0.4; charset=utf-8"};
    };
    return {{"GET", health_path, [this](const Call &call) { return health(call.http); }},
            {"GET", metrics_path, metrics},
            {"GET", "/devices", [](const Call &call) { return HttpResponse{call.model.devices}; }}};
}

HttpResponse Api::health(const HttpRequest &request) const {
    const std::exception_ptr closed = model_.loaded.queue().status().closed;
    if (!closed) {
        return {R"({"status":"ok"})"};
    }
    // The cause may name the model's file, which is not for callers without a key.
    const ApiError failure = ApiError::from(closed);
    try {
        access_.check_key(request);
    } catch (const ApiError &) {
        throw ApiError(failure.status(), "the server cannot answer; send an API key to learn why",
                       "", failure.code());
    }
    throw ApiError(failure);
}

} // namespace backplane::server
