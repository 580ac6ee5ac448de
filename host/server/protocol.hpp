// What a protocol gives the server. A protocol turns bytes into requests and events into bytes: it
// has no socket or thread, and never waits.
#pragma once

#include <memory>
#include <variant>

#include "api_error.hpp"
#include "http_message.hpp"
#include "loaded_model.hpp"

namespace backplane::server {

// A model with the server's settings for it. Any thread may use it.
struct ServedModel {
    LoadedModel &loaded;
    std::string name;
    Request defaults; // its `max_tokens` is a limit that no request can raise
    ChatOptions default_chat_options;
    std::string devices;    // as JSON
    int64_t start_time = 0; // in seconds since 1970

    const Tokenizer &tokenizer() const { return loaded.opened().tokenizer(); }
    uint32_t context() const { return loaded.engine().context(); }
    uint32_t vocabulary_size() const { return loaded.engine().vocabulary_size(); }
};

// A request that has passed the access checks, with its whole body.
struct Call {
    const HttpRequest &http;  // lasts only until the handler returns
    const ServedModel &model; // outlives every writer
    std::string_view rest;    // of the path, after a route's path that ends in a slash
    std::string scope;        // is the same for all requests with one API key, and for no others
};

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

using Reply = std::variant<HttpResponse, Generation>;

// Returns the error in OpenAI's form, which also serves for the server's own routes.
std::string error_body(const ApiError &error);

struct Route {
    std::string_view method;
    std::string_view path; // one that ends in a slash matches every path that begins with it

    // Several threads call it at once. It refuses a request with an ApiError, or with
    // std::invalid_argument for status 400.
    std::function<Reply(const Call &call)> handle;

    // Writes every error of this route but those in a stream, also a refused key or body.
    std::string (*write_error)(const ApiError &error) = error_body;
};

// Returns the routes of all protocols. The server calls it once, keeps the routes for longer than
// any writer, and adds /health, /metrics and /devices.
std::vector<Route> protocol_routes();

} // namespace backplane::server
