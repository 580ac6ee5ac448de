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

// Monitors and the page ask for these all the time.
bool is_routine(std::string_view path) {
    constexpr std::string_view paths[] = {health_path, metrics_path, "/", "/api/ps", "/devices"};
    return std::ranges::count(paths, path) != 0 || path.starts_with("/page/");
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
        client_->is_routine = is_routine(request_.path);
        find_route(api.own_routes_);
        is_own_route_ = route_ != nullptr;
        find_route(api.protocol_routes_);
    }

    // A request that is refused here costs nothing for its body.
    bool on_headers() override {
        try {
            api_.access_.check_host(request_);
            if (const auto origin = request_.header("origin")) {
                api_.access_.check_origin(request_, *origin);
                client_->headers = {{"Access-Control-Allow-Origin", *origin}, {"Vary", "Origin"}};
                if (request_.method == "OPTIONS") {
                    client_->respond(preflight_response());
                    return false;
                }
            }
            if (!route_ || route_->needs_key) {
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
        waiting_.body = std::move(body);
        if (is_own_route_) {
            guarded([this] { client_->respond(*route_->answer(plain_call(request_))); });
        } else if (needs_model() && api_.models_.only_model()) {
            guarded([this] { acquire({*api_.models_.only_model()}); });
        } else {
            api_.readers_.post([self = shared_from_this()] { self->find_model(); });
        }
    }

    void on_error(int status, const std::string &message) override {
        client_->refuse({status, message});
    }

    // A request that still waits for a reader or a model gives its memory up now.
    void on_leave() override {
        has_left_ = true;
        api_.models_.cancel(take().ticket);
        client_->leave();
    }

private:
    // What a request holds while it waits. Its members end in the reverse of this order.
    struct Waiting {
        std::optional<std::string> body; // absent once a reader has it, or the client has left
        ModelPool::Ticket ticket = 0;
        ModelPool::Lease model;
        std::unique_ptr<RequestQueue::Expectation> expectation;
    };

    bool needs_model() const { return route_->handle || route_->embed; }

    PlainCall plain_call(const HttpRequest &request) const {
        return {request, api_.models_, std::string_view(request.path).substr(route_->path.size()),
                scope_};
    }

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

    template <class Work>
    void guarded(Work work) {
        try {
            work();
        } catch (const std::exception &) {
            take();
            client_->refuse(ApiError::from(std::current_exception()));
        }
    }

    Waiting take() {
        const std::lock_guard lock(mutex_);
        return std::exchange(waiting_, {});
    }

    // Gives the request its body, for as long as a reader works on it.
    HttpRequest with_body(std::string body) {
        restore_memory_reserve();
        if (api_.is_stopping_) {
            std::rethrow_exception(api_.models_.status().closed);
        }
        HttpRequest request = request_;
        request.body = std::move(body);
        if (const size_t sent = request.body.size();
            sent > 0 && !std::exchange(is_unpacked_, true)) {
            unpack_body(request);
            client_->hold_unpacked(std::max(request.body.size(), sent) - sent);
        }
        return request;
    }

    // Runs on a reader, which does not wait while the model is loaded.
    void find_model() {
        guarded([this] {
            Waiting waiting = take();
            if (!waiting.body) {
                return;
            }
            HttpRequest request = with_body(std::move(*waiting.body));
            if (auto response =
                    route_->answer ? route_->answer(plain_call(request)) : std::nullopt) {
                client_->respond(std::move(*response));
                return;
            }
            const ModelChoice choice = choose_model(request, api_.models_);
            {
                const std::lock_guard lock(mutex_);
                if (has_left_) {
                    return;
                }
                waiting_.body = std::move(request.body);
            }
            acquire(choice);
        });
    }

    void acquire(const ModelChoice &choice) {
        const ModelPool::Ticket ticket =
            api_.models_.acquire(choice.offer, choice.keep_alive,
                                 std::bind_front(&Exchange::on_model, shared_from_this()));
        const std::lock_guard lock(mutex_);
        waiting_.ticket = ticket;
    }

    void on_model(const ModelPool::Lease &model, const std::exception_ptr &error) {
        guarded([&] {
            if (error) {
                std::rethrow_exception(error);
            }
            const std::lock_guard lock(mutex_);
            if (!waiting_.body) {
                return;
            }
            waiting_.model = model;
            if (model->generator) {
                waiting_.expectation = std::make_unique<RequestQueue::Expectation>(
                    model->generator->loaded.queue(), max_wait_for_reader);
            }
            api_.readers_.post([self = shared_from_this()] { self->read(); });
        });
    }

    void read() {
        Waiting waiting = take();
        if (waiting.body) {
            guarded([&] { handle(with_body(std::move(*waiting.body)), waiting.model); });
        }
    }

    void handle(const HttpRequest &request, const ModelPool::Lease &model) {
        if (model->generator && !route_->handle) {
            throw ApiError(400,
                           fmt::format("{} generates text; name an embedding model, or start a "
                                       "server for this one with --embeddings",
                                       model->generator->name),
                           "model");
        }
        if (model->embedder && !route_->embed) {
            throw ApiError(400,
                           fmt::format("{} only embeds or ranks texts; name a model that generates",
                                       model->embedder->name),
                           "model");
        }
        // Images are read with the prompt, so the request's own copy of the settings has its scope.
        // The writer of the reply refers to that copy, which therefore ends with the lease.
        struct Scoped {
            ModelPool::Lease model;
            std::optional<ServedModel> generator;
        };
        const auto scoped = std::make_shared<Scoped>(Scoped{model, model->generator});
        if (scoped->generator) {
            scoped->generator->default_chat_options.cache_scope = scope_;
        }
        Reply reply = scoped->generator ? route_->handle({plain_call(request), *scoped->generator})
                                        : route_->embed({plain_call(request), *model->embedder});
        if (Generation *generation = std::get_if<Generation>(&reply)) {
            for (Request &each : generation->requests) {
                each.cache_scope = scope_;
                if (!model->generator->splits_reasoning) {
                    keep_reasoning_in_answer(each);
                }
            }
            api_.completions_.start(ModelPool::Lease(scoped, model.get()), std::move(*generation),
                                    client_);
        } else if (const Deferred *deferred = std::get_if<Deferred>(&reply)) {
            defer(*deferred, model);
        } else {
            client_->respond(std::get<HttpResponse>(std::move(reply)));
        }
    }

    // The model may be gone once the work has dropped `done`, so the way to cancel lives in that.
    void defer(const Deferred &deferred, const ModelPool::Lease &model) {
        struct Work {
            ModelPool::Lease model;
            std::function<void()> cancel;
        };
        const auto work = std::make_shared<Work>(Work{model, {}});
        work->cancel = deferred.start(
            [self = shared_from_this(), work](std::function<HttpResponse()> respond) {
                self->api_.readers_.post([self, work, respond = std::move(respond)] {
                    self->guarded([&] { self->client_->respond(respond()); });
                });
            });
        client_->when_left([under_way = std::weak_ptr(work)] {
            if (const auto held = under_way.lock(); held && held->cancel) {
                held->cancel();
            }
        });
    }

    Api &api_;
    const HttpRequest request_; // without its body
    const std::shared_ptr<Client> client_;
    const Route *route_ = nullptr;
    bool is_own_route_ = false;
    std::vector<std::string_view> methods_; // that the path takes
    std::string scope_;
    bool is_unpacked_ = false;
    std::atomic<bool> has_left_ = false;

    std::mutex mutex_; // guards what follows, once another thread knows of the request
    Waiting waiting_;
};

Api::Api(HttpServer &http, ModelPool &models, Access access, std::vector<Route> routes,
         std::function<void(const QueueClosed &)> on_failure)
    : http_(http), models_(models), access_(std::move(access)), protocol_routes_(std::move(routes)),
      own_routes_(own_routes()), completions_(metrics_, writer_count()), readers_(reader_count()) {
    try {
        models_.start([this] { completions_.write_events(); }, std::move(on_failure));
        http_.start([this](HttpRequest request, std::shared_ptr<HttpResponder> responder) {
            return std::make_shared<Exchange>(*this, std::move(request), std::move(responder));
        });
    } catch (...) {
        stop();
        throw;
    }
}

void Api::stop() {
    models_.close();
    is_stopping_ = true;
    completions_.fail_all(models_.status().closed);
    http_.stop();
    models_.stop();
}

std::vector<Route> Api::own_routes() {
    const auto metrics = [this](const PlainCall &) {
        return HttpResponse{.body = metrics_.page(models_.status()),
                            .content_type = "text/plain; version=0.0.4; charset=utf-8"};
    };
    const auto check_health = [this](const PlainCall &call) { return health(call.http); };
    return {{.method = "GET", .path = health_path, .answer = check_health, .needs_key = false},
            {.method = "GET", .path = metrics_path, .answer = metrics}};
}

HttpResponse Api::health(const HttpRequest &request) const {
    const std::exception_ptr closed = models_.status().closed;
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
