// Hugging Face in small, on loopback: a hub with the repository org/model, and the store on another
// port to which it redirects every download.
#pragma once

#include <map>
#include <mutex>
#include <thread>

#include <fmt/format.h>
#include <httplib.h>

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
        int forced_status = 0;
        size_t bytes_per_answer = SIZE_MAX; // after which the store hangs up
        bool serves_ranges = true;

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

    static std::string etag_of(const std::string &contents) {
        return fmt::format("{:040x}", std::hash<std::string>()(contents));
    }

private:
    void answer_as_hub(const httplib::Request &request, httplib::Response &response) {
        const std::scoped_lock lock(mutex_);
        ++state_.hub_requests;
        state_.hub_authorization = request.get_header_value("Authorization");
        const std::string resolve = "/org/model/resolve/" + state_.commit + "/";
        if (state_.forced_status != 0) {
            response.status = state_.forced_status;
        } else if (request.path == "/api/models/org/model/revision/main") {
            std::vector<std::string> siblings;
            for (const auto &file : state_.files) {
                siblings.push_back(fmt::format(R"({{"rfilename": "{}"}})", file.first));
            }
            response.set_content(fmt::format(R"({{"sha": "{}", "siblings": [{}]}})", state_.commit,
                                             fmt::join(siblings, ",")),
                                 "application/json");
        } else if (request.path.starts_with(resolve)) {
            const std::string name = request.path.substr(resolve.size());
            const std::string &contents = state_.files.at(name);
            const std::string etag =
                state_.forced_etag.empty() ? etag_of(contents) : state_.forced_etag;
            response.set_header("X-Linked-Etag", '"' + etag + '"');
            response.set_header("X-Linked-Size", std::to_string(contents.size()));
            response.set_redirect(store_.url() + "/" + request.target.substr(resolve.size()));
        } else {
            response.status = 404;
        }
    }

    void answer_as_store(const httplib::Request &request, httplib::Response &response) {
        const std::scoped_lock lock(mutex_);
        const std::string name = request.path.substr(1);
        state_.store_authorization += request.get_header_value("Authorization");
        if (request.method == "GET") {
            const std::string range = request.get_header_value("Range");
            state_.downloads.push_back(range.empty() ? name : name + " " + range);
        }
        if (!state_.serves_ranges) {
            const_cast<httplib::Request &>(request).ranges.clear(); // httplib would honour them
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
