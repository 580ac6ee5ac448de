#include "api.hpp"

#include <ctime>

#include <fmt/core.h>

#include "json.hpp"
#include "log.hpp"
#include "reply.hpp"

namespace backplane::server {
namespace {

constexpr std::string_view one_model_path = "/v1/models/";

// This is nginx's status for a client that has left. It shows only in the log and the metrics.
constexpr int client_has_left = 499;

HttpResponse error_response(const ApiError &error) {
    HttpResponse response{.body = error_body(error), .status = error.status()};
    if (error.status() == 401) {
        response.headers["WWW-Authenticate"] = "Bearer";
    } else if (error.status() == 429) {
        response.headers["Retry-After"] = "1";
    }
    return response;
}

HttpResponse preflight_response(const HttpRequest &request) {
    return {.status = 204,
            .headers = {{"Access-Control-Allow-Methods", "GET, POST"},
                        {"Access-Control-Allow-Headers",
                         request.header("Access-Control-Request-Headers").value_or("*")},
                        {"Access-Control-Max-Age", "600"}}};
}

void stream_events(Completion &completion, const ServedModel &model, const HttpStream &stream) {
    try {
        Reply reply(completion.request(), model);
        while (const auto progress = completion.next(stream.has_left)) {
            if (!stream.write(reply.events(*progress)) || progress->is_done) {
                return;
            }
        }
    } catch (const std::exception &) {
        stream.write(error_event(ApiError::from(std::current_exception())));
    }
}

bool read_flag(Field &body, const char *key, bool fallback) {
    const auto field = body.find(key);
    return field ? field->boolean() : fallback;
}

} // namespace

Api::Api(ServedModel model, Access access)
    : model_(std::move(model)), access_(std::move(access)), start_time_(std::time(nullptr)) {}

HttpResponse Api::answer(const HttpRequest &request) {
    HttpResponse response;
    std::optional<std::string> allowed_origin;
    try {
        access_.check_host(request);
        if (const auto origin = request.header("Origin")) {
            access_.check_origin(*origin);
            allowed_origin = origin;
        }
        response = allowed_origin && request.method == "OPTIONS" ? preflight_response(request)
                                                                 : route(request);
    } catch (const std::exception &) {
        response = error_response(ApiError::from(std::current_exception()));
    }
    if (allowed_origin) {
        response.headers["Access-Control-Allow-Origin"] = *allowed_origin;
        response.headers["Vary"] = "Origin";
    }
    metrics_.count_response(response.status);
    log_verbose(fmt::format("{} {} {}", request.method, to_text(request.path), response.status));
    return response;
}

HttpResponse Api::route(const HttpRequest &request) {
    struct Route {
        std::string_view method;
        std::string_view path;
        HttpResponse (Api::*handler)(const HttpRequest &);
    };
    static constexpr Route routes[] = {
        {"POST", "/v1/chat/completions", &Api::chat_completions},
        {"POST", "/v1/completions", &Api::completions},
        {"GET", "/v1/models", &Api::models},
        {"GET", one_model_path, &Api::models},
        {"POST", "/tokenize", &Api::tokenize},
        {"POST", "/detokenize", &Api::detokenize},
        {"GET", "/health", &Api::health},
        {"GET", "/devices", &Api::devices},
        {"GET", "/metrics", &Api::metrics},
    };

    if (request.path != "/health") {
        access_.check_key(request);
    }
    const std::string_view path =
        request.path.starts_with(one_model_path) ? one_model_path : request.path;
    const Route *found = std::ranges::find(routes, path, &Route::path);
    if (found == std::end(routes)) {
        throw ApiError(404, fmt::format("there is no route {}; a client's base URL ends in /v1",
                                        request.path));
    }
    if ((request.method == "HEAD" ? "GET" : request.method) != found->method) {
        HttpResponse response = error_response(
            {405, fmt::format("{} takes {}, not {}", path, found->method, request.method)});
        response.headers["Allow"] = found->method;
        return response;
    }
    return (this->*found->handler)(request);
}

HttpResponse Api::chat_completions(const HttpRequest &request) {
    return complete(Dialect::chat, request);
}

HttpResponse Api::completions(const HttpRequest &request) {
    return complete(Dialect::text, request);
}

HttpResponse Api::complete(Dialect dialect, const HttpRequest &request) {
    CompletionRequest asked = read_completion_request(dialect, request.read_body(), model_);
    asked.common.cache_scope = access_.check_key(request);
    const auto completion = std::make_shared<Completion>(std::move(asked), model_.loaded);
    if (completion->request().stream) {
        return {.content_type = "text/event-stream",
                .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}},
                .stream = [this, completion](const HttpStream &stream) {
                    stream_events(*completion, model_, stream);
                }};
    }
    const auto progress = completion->next(request.has_left);
    if (!progress) {
        throw ApiError(client_has_left, "the client has left");
    }
    return {Reply(completion->request(), model_).whole(*progress)};
}

HttpResponse Api::models(const HttpRequest &request) {
    const Json model = {{"id", model_.name},
                        {"object", "model"},
                        {"created", start_time_},
                        {"owned_by", "backplane"},
                        {"max_model_len", model_.context()}};
    if (request.path.starts_with(one_model_path)) {
        return {to_text(model)};
    }
    return {to_text({{"object", "list"}, {"data", Json::array({model})}})};
}

HttpResponse Api::tokenize(const HttpRequest &request) {
    const Json document = parse_body(request.read_body());
    Field body(document);
    body.find("model");
    const Field content = body.require("content");
    const bool adds_special = read_flag(body, "add_special", false);
    const Tokenizer::EncodeOptions options{.add_bos = adds_special,
                                           .parse_special = read_flag(body, "parse_special", true),
                                           .add_eos = adds_special};
    const bool with_pieces = read_flag(body, "with_pieces", false);
    body.refuse_other_members();

    const std::vector<int32_t> ids = model_.tokenizer().encode(content.text(), options);
    if (ids.size() > max_values) {
        content.refuse(fmt::format("has more than {} tokens; give it in parts", max_values));
    }
    std::string list;
    for (const int32_t id : ids) {
        list += list.empty() ? "" : ",";
        list += with_pieces ? to_text({{"id", id}, {"piece", model_.tokenizer().spelling(id)}})
                            : std::to_string(id);
    }
    return {fmt::format(R"({{"tokens":[{}]}})", list)};
}

HttpResponse Api::detokenize(const HttpRequest &request) {
    const Json document = parse_body(request.read_body());
    Field body(document);
    body.find("model");
    const Field tokens = body.require("tokens");
    body.refuse_other_members();

    std::string content;
    for (const int32_t id : tokens.tokens(model_.vocabulary_size())) {
        content += model_.tokenizer().spelling(id);
    }
    return {to_text({{"content", content}})};
}

HttpResponse Api::health(const HttpRequest &request) {
    const auto closed = model_.loaded.queue().status().closed;
    if (!closed) {
        return {to_text({{"status", "ok"}})};
    }
    // The cause may name the model's file, which is not for callers without a key.
    const ApiError failure = ApiError::from(closed);
    try {
        access_.check_key(request);
    } catch (const ApiError &) {
        return error_response({failure.status(),
                               "the server cannot answer; send an API key to learn why", "",
                               failure.code()});
    }
    return error_response(failure);
}

HttpResponse Api::devices(const HttpRequest & /*request*/) {
    return {model_.devices};
}

HttpResponse Api::metrics(const HttpRequest & /*request*/) {
    return {.body = metrics_.page(model_.loaded.queue().status()),
            .content_type = "text/plain; version=0.0.4; charset=utf-8"};
}

} // namespace backplane::server
