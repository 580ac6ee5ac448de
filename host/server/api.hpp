// The routes, and what each answers.
#pragma once

#include "access.hpp"
#include "completion_request.hpp"
#include "metrics.hpp"

namespace backplane::server {

class Api {
public:
    Api(ServedModel model, Access access);

    // Any number of threads may call it at once.
    HttpResponse answer(const HttpRequest &request);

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
};

} // namespace backplane::server
