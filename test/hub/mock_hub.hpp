// Hugging Face in small, on loopback: a hub with the repository org/model, and the store on another
// port to which it redirects every download.
#pragma once

#include <deque>
#include <map>
#include <mutex>

#include <fmt/format.h>
#include <openssl/sha.h>

#include "http_server.hpp"

namespace backplane::test {

using server::HttpRequest;
using server::HttpResponse;
using HttpHandler = std::function<void(const HttpRequest &, HttpResponse &)>;
using HttpHeaders = std::map<std::string, std::string>;

// Answers GET and HEAD through the handler, one request at a time, and any other method with 400.
// A response with the header "Transfer-Encoding" is sent without its length.
class LoopbackServer {
public:
    explicit LoopbackServer(const HttpHandler &handler) {
        server_.start([handler](HttpRequest request, auto responder) {
            return std::make_shared<Exchange>(handler, std::move(request), std::move(responder));
        });
    }

    std::string url() const { return server_.url(); }

private:
    struct Exchange : server::HttpExchange {
        Exchange(HttpHandler given, HttpRequest asked, std::shared_ptr<server::HttpResponder> back)
            : handler(std::move(given)), request(std::move(asked)), responder(std::move(back)) {}

        bool on_headers() override {
            HttpResponse response{.content_type = "application/octet-stream"};
            if (request.method == "GET" || request.method == "HEAD") {
                handler(request, response);
            } else {
                response.status = 400;
            }
            if (response.headers.contains("Transfer-Encoding")) {
                responder->begin_stream(std::move(response));
                responder->end_stream("");
            } else {
                responder->send(std::move(response));
            }
            return false;
        }

        void on_body(std::string /*body*/) override {}
        void on_error(int status, const std::string &text) override {
            responder->send({text, status});
        }
        void on_leave() override {}

        HttpHandler handler;
        HttpRequest request;
        std::shared_ptr<server::HttpResponder> responder;
    };

    server::HttpServer server_{"127.0.0.1", 0};
};

class MockHub {
public:
    struct State {
        std::string commit = std::string(40, 'c');
        std::map<std::string, std::string> files;
        std::string forced_etag;
        uint64_t forced_size = 0;
        int forced_status = 0;
        size_t bytes_per_answer = SIZE_MAX; // after which the store hangs up
        bool serves_ranges = true;
        bool has_tree = false; // which comes in pages of two files
        bool has_siblings = true;
        // Every answer has these. The default spares the tests the waits between tries.
        HttpHeaders headers = {{"Retry-After", "0"}};

        // Each answers one request, in turn, in place of the hub or the store. One that is empty
        // lets its request pass. The store uses none up for HEAD.
        std::deque<HttpHandler> hub_faults;
        std::deque<HttpHandler> store_faults;

        std::vector<std::string> downloads; // "NAME", or "NAME bytes=3-"
        int hub_requests = 0;
        std::string hub_authorization;
        std::string store_authorization;
    };

    // Holds the lock until the end of the expression: hub.state()->commit = "d".
    struct LockedState {
        std::unique_lock<std::mutex> lock;
        State &state;
        State *operator->() const { return &state; }
    };
    LockedState state() { return {std::unique_lock(mutex_), state_}; }

    std::string url() const { return hub_.url(); }

    // Weights are in LFS and have a SHA-256. Other files have git's SHA-1.
    static std::string etag_of(const std::string &name, const std::string &contents) {
        const std::string hashed =
            is_in_lfs(name) ? contents
                            : fmt::format("blob {}{}{}", contents.size(), '\0', contents);
        std::vector<unsigned char> digest(is_in_lfs(name) ? 32 : 20);
        (is_in_lfs(name) ? SHA256 : SHA1)(reinterpret_cast<const unsigned char *>(hashed.data()),
                                          hashed.size(), digest.data());
        return fmt::format("{:02x}", fmt::join(digest, ""));
    }

    // Makes a fault that sends exactly this, whatever range was asked for.
    static HttpHandler answer(int status, const std::string &body = "",
                              const HttpHeaders &headers = {}) {
        return [=](const HttpRequest &, HttpResponse &response) {
            response.status = status;
            response.body = body;
            for (const auto &[name, value] : headers) {
                response.headers[name] = value;
            }
        };
    }

private:
    static bool is_in_lfs(const std::string &name) {
        return name.ends_with(".gguf") || name.ends_with(".safetensors");
    }

    static bool answer_with_fault(std::deque<HttpHandler> &faults, const HttpRequest &request,
                                  HttpResponse &response) {
        if (faults.empty()) {
            return false;
        }
        const HttpHandler fault = faults.front();
        faults.pop_front();
        if (fault) {
            fault(request, response);
        }
        return fault != nullptr;
    }

    void answer_with_tree(const HttpRequest &request, HttpResponse &response) const {
        const size_t cursor = request.target.find("cursor=");
        const size_t first =
            cursor == std::string::npos ? 0 : std::stoul(request.target.substr(cursor + 7));
        std::vector<std::string> entries = {R"({"type": "directory", "path": "folder"})"};
        size_t index = 0;
        for (const auto &[name, contents] : state_.files) {
            if (index++ / 2 != first / 2) {
                continue;
            }
            std::string facts =
                fmt::format(R"("oid": "{}", "size": {})", etag_of(name, contents), contents.size());
            if (is_in_lfs(name)) {
                facts = fmt::format(R"("oid": "{:040}", "lfs": {{{}}})", 0, facts);
            }
            entries.push_back(fmt::format(R"({{"type": "file", "path": "{}", {}}})", name, facts));
        }
        if (first + 2 < state_.files.size()) {
            // Like a mirror's, the link leads to another server.
            response.headers["Link"] = fmt::format(R"(<{}{}?cursor={}>; rel="next")", store_.url(),
                                                   request.path, first + 2);
        }
        response.body = fmt::format("[{}]", fmt::join(entries, ","));
    }

    void answer_as_hub(const HttpRequest &request, HttpResponse &response) {
        const std::scoped_lock lock(mutex_);
        ++state_.hub_requests;
        state_.hub_authorization = request.header("authorization").value_or("");
        const std::string resolve = "/org/model/resolve/" + state_.commit + "/";
        response.headers = state_.headers;
        if (answer_with_fault(state_.hub_faults, request, response)) {
            return;
        }
        if (state_.forced_status != 0) {
            response.status = state_.forced_status;
        } else if (state_.has_tree &&
                   request.path == "/api/models/org/model/tree/" + state_.commit) {
            answer_with_tree(request, response);
        } else if (request.path == "/api/models/org/model/revision/main") {
            std::vector<std::string> siblings;
            for (const auto &file : state_.files) {
                siblings.push_back(fmt::format(R"({{"rfilename": "{}"}})", file.first));
            }
            if (!state_.has_siblings) {
                siblings.clear();
            }
            response.body = fmt::format(R"({{"sha": "{}", "siblings": [{}]}})", state_.commit,
                                        fmt::join(siblings, ","));
        } else if (request.path.starts_with(resolve)) {
            const std::string name = request.path.substr(resolve.size());
            const std::string &contents = state_.files.at(name);
            const std::string etag =
                state_.forced_etag.empty() ? etag_of(name, contents) : state_.forced_etag;
            response.status = 302;
            response.headers["X-Linked-Etag"] = '"' + etag + '"';
            response.headers["X-Linked-Size"] =
                std::to_string(std::max<uint64_t>(contents.size(), state_.forced_size));
            response.headers["Location"] =
                store_.url() + "/" + request.target.substr(resolve.size());
        } else {
            response.status = 404;
        }
    }

    void answer_as_store(const HttpRequest &request, HttpResponse &response) {
        const std::scoped_lock lock(mutex_);
        const std::string name = request.path.substr(1);
        state_.store_authorization += request.header("authorization").value_or("");
        response.headers = state_.headers;
        const std::string range = request.header("range").value_or(""); // "bytes=3-"
        if (request.method == "GET") {
            state_.downloads.push_back(range.empty() ? name : name + " " + range);
            if (answer_with_fault(state_.store_faults, request, response)) {
                return;
            }
        }
        if (!state_.files.contains(name)) {
            response.status = 404;
            return;
        }
        const std::string &contents = state_.files.at(name);
        response.headers["ETag"] = "\"of-the-store\"";
        size_t start = 0;
        if (state_.serves_ranges && !range.empty()) {
            start = std::stoul(range.substr(range.find('=') + 1));
            if (start >= contents.size()) {
                response.status = 416;
                return;
            }
            response.status = 206;
            response.headers["Content-Range"] =
                fmt::format("bytes {}-{}/{}", start, contents.size() - 1, contents.size());
        }
        response.body = contents.substr(start, state_.bytes_per_answer);
        response.headers["Content-Length"] = std::to_string(contents.size() - start);
        response.headers["Connection"] = "close";
    }

    std::mutex mutex_;
    State state_;
    LoopbackServer store_{std::bind_front(&MockHub::answer_as_store, this)};
    LoopbackServer hub_{std::bind_front(&MockHub::answer_as_hub, this)};
};

} // namespace backplane::test
