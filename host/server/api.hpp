// Takes each request through the access checks to its route, and runs the server's threads.
#pragma once

#include "access.hpp"
#include "completion.hpp"

namespace backplane::server {

class Api {
public:
    // Serves the routes, and /health and /metrics, until it is destroyed. It starts and stops the
    // pool. `on_failure` is called on a scheduler's thread if its model fails, once every request
    // has got the error.
    // Throws std::system_error if a thread cannot start.
    Api(HttpServer &http, ModelPool &models, Access access, std::vector<Route> routes,
        std::function<void(const QueueClosed &)> on_failure = {});

    // Ends the answers under way with an error at once, and then waits for the step in progress.
    ~Api() { stop(); }

    Api(const Api &) = delete;
    Api &operator=(const Api &) = delete;

private:
    class Exchange;

    std::vector<Route> own_routes();
    HttpResponse health(const HttpRequest &request) const;
    void stop();

    HttpServer &http_;
    ModelPool &models_;
    const Access access_;
    const std::vector<Route> protocol_routes_;
    const std::vector<Route> own_routes_; // which are quick, and so run on the server's thread
    std::atomic<bool> is_stopping_ = false;

    // Each of these uses those before it.
    Metrics metrics_;
    RequestLog log_;
    Completions completions_;
    WorkerPool readers_; // which parse requests and tokenize their prompts
};

} // namespace backplane::server
