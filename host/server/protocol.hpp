// What a protocol gives the server. A protocol turns bytes into requests and events into bytes: it
// has no socket or thread, and never waits.
#pragma once

#include <memory>
#include <variant>

#include "api_error.hpp"
#include "http_message.hpp"
#include "model_pool.hpp"

namespace backplane::server {

// A request that has passed the access checks, with its whole body.
struct PlainCall {
    const HttpRequest &http; // lasts only until the handler returns
    ModelPool &models;
    std::string_view rest; // of the path, after a route's path that ends in a slash
    std::string scope;     // is the same for all requests with one API key, and for no others
};

// The server has loaded the model that these name, and keeps it until the response has ended.
struct Call : PlainCall {
    const ServedModel &model;
};
struct EmbeddingCall : PlainCall {
    const ServedEmbedder &model;
};

struct ModelChoice {
    OfferedModel offer;
    std::optional<ModelPool::Seconds> keep_alive;
};

// Reads `model` and `keep_alive` in the body, unless the pool has only one model.
ModelChoice choose_model(const HttpRequest &request, const ModelPool &models);

// Writes the body of a response by appending to `out`. One thread at a time calls it: `open`, then
// `write` for each event, and then `close`, or `fail` at any point. A stream sends what each call
// has appended; any other response is sent whole after `close`.
class ReplyWriter {
public:
    virtual ~ReplyWriter() = default;

    virtual void open(std::string & /*out*/) {}

    // Answers are numbered as LoadedModel::submit numbers them. Each ends with a Finished that has
    // no error, since an error ends the whole response.
    virtual void write(size_t answer, Event event, std::string &out) = 0;

    // Every answer has finished.
    virtual void close(std::string &out) = 0;

    // Ends a stream with this error. Any other response gets the route's `write_error` instead.
    virtual void fail(const ApiError &error, std::string &out) = 0;
};

// Text for the server to generate. It sets the cache scope of each request from the API key.
struct Generation {
    std::vector<Request> requests;
    size_t answers_each = 1;
    bool stream = false; // sends the body piece by piece, and not as one JSON document
    std::string content_type = "text/event-stream"; // of a stream
    std::unique_ptr<ReplyWriter> writer;
};

// A response that waits for work on another thread.
struct Deferred {
    // Any thread may call this, once. A reader then runs `respond`, which may throw.
    using Done = std::function<void(std::function<HttpResponse()> respond)>;

    // Queues the work, and returns a function that cancels it, or an empty one. Work that is
    // cancelled need not call `done`, but must drop it soon, since it keeps the model loaded.
    std::function<std::function<void()>(Done done)> start;
};

using Reply = std::variant<HttpResponse, Generation, Deferred>;

// Returns the error in OpenAI's form, which also serves for the server's own routes.
std::string error_body(const ApiError &error);

struct Route {
    std::string_view method;
    std::string_view path; // one that ends in a slash matches every path that begins with it

    // Serves a request for a model that generates. Several threads call each handler at once. It
    // refuses a request with an ApiError, or with std::invalid_argument for status 400.
    std::function<Reply(const Call &call)> handle;

    // Writes every error of this route but those in a stream, also a refused key or body.
    std::string (*write_error)(const ApiError &error) = error_body;

    // Serves a request for a model that embeds or ranks.
    std::function<Reply(const EmbeddingCall &call)> embed{};

    // Serves a request without loading a model. A route that has one of the other handlers too may
    // return nothing, and so leave the request to that. A server of one model goes straight there.
    std::function<std::optional<HttpResponse>(const PlainCall &call)> answer{};

    bool needs_key = true;
};

// Returns the routes of all protocols. The server calls it once, keeps the routes for longer than
// any writer, and adds /health and /metrics.
std::vector<Route> protocol_routes();

} // namespace backplane::server
