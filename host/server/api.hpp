// The routes, and what each answers.
#pragma once

#include "access.hpp"
#include "completion_request.hpp"
#include "metrics.hpp"

namespace backplane::server {

class Api {
public:
    // `capacity` is as for SchedulerThread.
    Api(Engine &engine, ServedModel model, Access access, size_t capacity);

    // From any number of threads.
    HttpResponse answer(const HttpRequest &request);

    // Ends the completions that are under way, and refuses new ones.
    void stop() { scheduler_.stop(); }

private:
    HttpResponse route(const HttpRequest &request);

    HttpResponse chat_completions(const HttpRequest &request);
    HttpResponse completions(const HttpRequest &request);
    HttpResponse models(const HttpRequest &request);
    HttpResponse tokenize(const HttpRequest &request);
    HttpResponse detokenize(const HttpRequest &request);
    HttpResponse health(const HttpRequest &request);
    HttpResponse devices(const HttpRequest &request);
    HttpResponse metrics(const HttpRequest &request);

    HttpResponse complete(Dialect dialect, const HttpRequest &request);

    const ServedModel model_;
    const Access access_;
    const int64_t start_time_;
    Metrics metrics_;
    SchedulerThread scheduler_;
};

} // namespace backplane::server
