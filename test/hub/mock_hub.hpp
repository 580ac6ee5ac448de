// Hugging Face in small, on loopback: a hub with the repository org/model, and the store on another
// port to which it redirects every download.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include <fmt/format.h>
#include <httplib.h>
#include <openssl/sha.h>

namespace backplane::test {

class LoopbackServer {
public:
    explicit LoopbackServer(const httplib::Server::Handler &handler) {
        server_.Get(".*", handler);
        port_ = server_.bind_to_any_port("127.0.0.1");
        if (port_ < 0) {
            throw std::runtime_error("cannot listen on loopback");
        }
        thread_ = std::thread([this] { server_.listen_after_bind(); });
        while (!server_.is_running()) {
            std::this_thread::yield();
        }
    }

    ~LoopbackServer() {
        server_.stop();
        thread_.join();
    }

    std::string url() const { return fmt::format("http://127.0.0.1:{}", port_); }

private:
    httplib::Server server_;
    int port_ = 0;
    std::thread thread_;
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
        httplib::Headers headers = {{"Retry-After", "0"}};

        // Each answers one request, in turn, in place of the hub or the store. One that is empty
        // lets its request pass. The store uses none up for HEAD.
        std::deque<httplib::Server::Handler> hub_faults;
        std::deque<httplib::Server::Handler> store_faults;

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
    static httplib::Server::Handler answer(int status, const std::string &body = "",
                                           const httplib::Headers &headers = {}) {
        return [=](const httplib::Request &request, httplib::Response &response) {
            ignore_ranges(request);
            response.status = status;
            response.body = body;
            response.headers.insert(headers.begin(), headers.end());
        };
    }

    static void ignore_ranges(const httplib::Request &request) {
        const_cast<httplib::Request &>(request).ranges.clear(); // httplib would honour them
    }

private:
    static bool is_in_lfs(const std::string &name) {
        return name.ends_with(".gguf") || name.ends_with(".safetensors");
    }

    static bool answer_with_fault(std::deque<httplib::Server::Handler> &faults,
                                  const httplib::Request &request, httplib::Response &response) {
        if (faults.empty()) {
            return false;
        }
        const httplib::Server::Handler fault = faults.front();
        faults.pop_front();
        if (fault) {
            fault(request, response);
        }
        return fault != nullptr;
    }

    void answer_with_tree(const httplib::Request &request, httplib::Response &response) const {
        const size_t first = std::stoul('0' + request.get_param_value("cursor"));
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
            response.set_header("Link", fmt::format(R"(<{}{}?cursor={}>; rel="next")", store_.url(),
                                                    request.path, first + 2));
        }
        response.set_content(fmt::format("[{}]", fmt::join(entries, ",")), "application/json");
    }

    void answer_as_hub(const httplib::Request &request, httplib::Response &response) {
        const std::scoped_lock lock(mutex_);
        ++state_.hub_requests;
        state_.hub_authorization = request.get_header_value("Authorization");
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
            response.set_content(fmt::format(R"({{"sha": "{}", "siblings": [{}]}})", state_.commit,
                                             fmt::join(siblings, ",")),
                                 "application/json");
        } else if (request.path.starts_with(resolve)) {
            const std::string name = request.path.substr(resolve.size());
            const std::string &contents = state_.files.at(name);
            const std::string etag =
                state_.forced_etag.empty() ? etag_of(name, contents) : state_.forced_etag;
            response.set_header("X-Linked-Etag", '"' + etag + '"');
            response.set_header("X-Linked-Size", std::to_string(std::max<uint64_t>(
                                                     contents.size(), state_.forced_size)));
            response.set_redirect(store_.url() + "/" + request.target.substr(resolve.size()));
        } else {
            response.status = 404;
        }
    }

    void answer_as_store(const httplib::Request &request, httplib::Response &response) {
        const std::scoped_lock lock(mutex_);
        const std::string name = request.path.substr(1);
        state_.store_authorization += request.get_header_value("Authorization");
        response.headers = state_.headers;
        if (request.method == "GET") {
            const std::string range = request.get_header_value("Range");
            state_.downloads.push_back(range.empty() ? name : name + " " + range);
            if (answer_with_fault(state_.store_faults, request, response)) {
                return;
            }
        }
        if (!state_.serves_ranges) {
            ignore_ranges(request);
        }
        const std::string &contents = state_.files.at(name);
        response.set_header("ETag", "\"of-the-store\"");
        response.set_content_provider(contents.size(), "application/octet-stream",
                                      [contents, limit = state_.bytes_per_answer](
                                          size_t offset, size_t length, httplib::DataSink &sink) {
                                          sink.write(&contents[offset], std::min(length, limit));
                                          return length <= limit;
                                      });
    }

    std::mutex mutex_;
    State state_;
    LoopbackServer store_{std::bind_front(&MockHub::answer_as_store, this)};
    LoopbackServer hub_{std::bind_front(&MockHub::answer_as_hub, this)};
};

} // namespace backplane::test
