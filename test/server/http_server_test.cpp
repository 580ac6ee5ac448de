// The transport alone, byte by byte: framing, limits and deadlines.
#include <list>
#include <semaphore>
#include <thread>

#include <fmt/core.h>

#include "http_server.hpp"
#include "socket_client.hpp"
#include "testing.hpp"

using namespace backplane::server;
using namespace backplane::test;
using namespace std::chrono_literals;

namespace {

// Answers with the path and the body in brackets, but for the paths that it knows.
class EchoServer {
public:
    explicit EchoServer(HttpLimits limits = {}) : http("127.0.0.1", 0, limits) {
        http.start([this](HttpRequest request, std::shared_ptr<HttpResponder> responder) {
            return std::make_shared<Exchange>(*this, std::move(request), std::move(responder));
        });
    }

    std::counting_semaphore<> holds{0}; // requests that it leaves without a whole response
    std::counting_semaphore<> departures{0};
    HttpServer http;

private:
    struct Exchange : HttpExchange {
        Exchange(EchoServer &owner, HttpRequest asked, std::shared_ptr<HttpResponder> way_back)
            : server(owner), request(std::move(asked)), responder(std::move(way_back)) {}

        bool on_headers() override {
            if (request.path == "/refused") {
                responder->send({"[refused]", 401});
            }
            return request.path != "/refused";
        }

        void on_body(std::string body) override {
            if (request.path == "/held") {
                server.holds.release();
            } else if (request.path == "/packed") {
                if (responder->hold_unpacked(1 << 20)) {
                    server.holds.release();
                } else {
                    responder->send({"", 429});
                }
            } else if (request.path == "/flood") {
                responder->begin_stream({std::string(32 << 20, 'a')});
                server.holds.release();
            } else if (request.path == "/stream") {
                responder->begin_stream({});
                responder->write("0123456789abcdef");
                responder->write("");
                responder->end_stream("!");
            } else if (request.path == "/throws") {
                throw std::bad_alloc();
            } else {
                responder->send({fmt::format("[{} {}]", request.path, body)});
            }
        }

        void on_error(int status, const std::string &message) override {
            responder->send({message, status});
        }

        void on_leave() override { server.departures.release(); }

        EchoServer &server;
        HttpRequest request;
        std::shared_ptr<HttpResponder> responder;
    };
};

std::string post_of(std::string_view path, std::string_view body) {
    return fmt::format("POST {} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{}", path, body.size(), body);
}

bool is_served(const EchoServer &server) {
    return SocketClient(server.http.port(), post_of("/a", "b"))
        .read_through("]")
        .ends_with("[/a b]");
}

} // namespace

TEST_CASE("a connection carries many requests, however their bytes are cut") {
    const EchoServer server;
    const std::string requests = post_of("/one", "1") + "\r\n" + "GET /refused HTTP/1.1\r\n\r\n" +
                                 "POST /t%77o?x HTTP/1.1\r\nTransfer-Encoding: "
                                 "chunked\r\n\r\n1\r\n2\r\n2\r\n22\r\n0\r\n\r\n" +
                                 "GET /three HTTP/1.1\r\nConnection: close\r\n\r\n";
    const size_t piece = GENERATE(1, 7, 1000);
    SocketClient client(server.http.port());
    for (size_t at = 0; at < requests.size(); at += piece) {
        client.send(requests.substr(at, piece));
        std::this_thread::sleep_for(200us);
    }
    for (const char *body : {"[/one 1]", "[refused]", "[/two 222]", "[/three ]"}) {
        CHECK_THAT(client.read_through("]"), has_text(fmt::format("\r\n\r\n{}", body)));
    }
    CHECK(client.read().empty());
}

TEST_CASE("a stream is framed as the client's version of HTTP needs") {
    const EchoServer server;
    SocketClient modern(server.http.port(), "GET /stream HTTP/1.1\r\n\r\n");
    CHECK_THAT(modern.read_through("\r\n\r\n"), has_text("Transfer-Encoding: chunked"));
    CHECK(modern.read_through("\r\n\r\n") == "10\r\n0123456789abcdef\r\n1\r\n!\r\n0\r\n\r\n");
    modern.send("HEAD /a HTTP/1.1\r\nConnection: close\r\n\r\n");
    CHECK_THAT(modern.read(), has_text("Content-Length: 5\r\n") && !has_text("["));

    SocketClient old(server.http.port(), "GET /stream HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
    CHECK_THAT(old.read_through("\r\n\r\n"), has_text("Connection: close") && !has_text("chunked"));
    CHECK(old.read() == "0123456789abcdef!");
}

TEST_CASE("a client that expects 100 is asked only for a body that is wanted") {
    const EchoServer server;
    const std::string rest = " HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n";
    SocketClient client(server.http.port(), "POST /a" + rest);
    CHECK(client.read_through("\r\n\r\n") == "HTTP/1.1 100 Continue\r\n\r\n");
    client.send("b");
    CHECK(client.read_through("]").ends_with("[/a b]"));
    CHECK(SocketClient(server.http.port(), "POST /refused" + rest).read(12) == "HTTP/1.1 401");
}

TEST_CASE("a body that is refused is never taken for a request") {
    const EchoServer server;
    const std::string inner = post_of("/inner", "");
    const std::string large = post_of("/refused", inner + std::string(8 << 20, ' '));
    CHECK(SocketClient(server.http.port(), large).read().ends_with("[refused]"));
    const std::string unframed = "POST /a HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\n" + inner;
    CHECK_THAT(SocketClient(server.http.port(), unframed).read(),
               has_text(" 400 ") && !has_text("inner"));
}

TEST_CASE("headers have a limit, whatever their shape") {
    const EchoServer server;
    const std::string start = "POST /a HTTP/1.1\r\n";
    const std::string chunked = start + "Transfer-Encoding: chunked\r\n\r\n";
    std::string many;
    while (many.size() <= max_header_bytes) {
        many += "a:b\r\n";
    }
    const std::string endless(1 << 20, 'a');
    for (const std::string &request :
         {"GET /" + endless, start + "a:" + endless, start + many + "\r\n",
          chunked + "1;" + endless, chunked + "0\r\na:" + endless}) {
        CHECK_THAT(SocketClient(server.http.port(), request).read(),
                   has_text(" 431 ") && has_text("32 KiB"));
    }
    const std::string fits = start + "a:" + endless.substr(0, max_header_bytes - 24) + "\r\n\r\n";
    REQUIRE(fits.size() == max_header_bytes);
    CHECK_THAT(SocketClient(server.http.port(), fits).read_through("]"), has_text(" 200 "));
}

TEST_CASE("a client that crawls, idles or does not read is dropped, and one that waits is not") {
    EchoServer server({.idle_time = 300ms, .request_time = 300ms});
    SocketClient waiting(server.http.port(), post_of("/held", ""));
    server.holds.acquire();
    SECTION("in its headers or its body") {
        SocketClient client(
            server.http.port(),
            GENERATE("GET /a HTTP/1.1\r\na: ", "POST /a HTTP/1.1\r\nContent-Length: 9999\r\n\r\n"));
        while (client.send("a")) {
            std::this_thread::sleep_for(10ms);
        }
        CHECK(client.read(12) == "HTTP/1.1 408");
    }
    SECTION("before or after a request") {
        CHECK(SocketClient(server.http.port()).read().empty());
        CHECK(SocketClient(server.http.port(), post_of("/a", "b")).read().ends_with("[/a b]"));
    }
    SECTION("in its response") {
        const SocketClient client(server.http.port(), post_of("/flood", ""));
        CHECK(server.departures.try_acquire_for(60s));
    }
    CHECK_FALSE(server.departures.try_acquire());
}

TEST_CASE("a client that leaves is noticed with nothing written to it") {
    EchoServer server;
    {
        SocketClient client(server.http.port(), post_of("/held", ""));
        server.holds.acquire();
        client.send(std::string(GENERATE(0, 10, 1 << 20), 'a'));
    }
    CHECK(server.departures.try_acquire_for(60s));
}

TEST_CASE("connections without a request make room for one that has one") {
    EchoServer server({.idle_time = 1h, .request_time = 1h, .connections = 4});
    SocketClient waiting(server.http.port(), post_of("/held", ""));
    server.holds.acquire();
    std::list<SocketClient> crawlers;
    for (int i = 0; i < 12; ++i) {
        crawlers.emplace_back(server.http.port(), i % 2 == 0 ? "" : "GET /");
    }
    CHECK(is_served(server));
    CHECK(crawlers.front().read().empty());
    CHECK_FALSE(server.departures.try_acquire());
}

TEST_CASE("large bodies share a limit, which does not keep small ones out") {
    EchoServer server({.held_body_bytes = 1 << 20});
    const std::string body(1 << 20, 'b');
    {
        const SocketClient first(server.http.port(), post_of("/held", body));
        server.holds.acquire();
        CHECK(SocketClient(server.http.port(), post_of("/a", body)).read(12) == "HTTP/1.1 429");
        CHECK(is_served(server));
    }
    server.departures.acquire();
    CHECK(SocketClient(server.http.port(), post_of("/a", body)).read(12) == "HTTP/1.1 200");
}

TEST_CASE("a body counts with its unpacked size") {
    EchoServer server({.held_body_bytes = 3 << 19});
    const std::string large = post_of("/a", std::string(1 << 20, 'b'));
    {
        const SocketClient first(server.http.port(), post_of("/packed", "b"));
        server.holds.acquire();
        CHECK(SocketClient(server.http.port(), post_of("/packed", "b")).read(12) == "HTTP/1.1 429");
        CHECK(SocketClient(server.http.port(), large).read(12) == "HTTP/1.1 429");
        CHECK(is_served(server));
    }
    server.departures.acquire();
    CHECK(SocketClient(server.http.port(), large).read(12) == "HTTP/1.1 200");
}

TEST_CASE("a failed allocation closes one connection") {
    const EchoServer server;
    CHECK(SocketClient(server.http.port(), post_of("/throws", "")).read().empty());
    CHECK(is_served(server));
}

TEST_CASE("no client can hold a stop up") {
    EchoServer server({.idle_time = 1h, .request_time = 1h});
    std::list<SocketClient> clients;
    for (const std::string &request :
         {std::string(), std::string("GET /"), post_of("/held", ""), post_of("/flood", "")}) {
        clients.emplace_back(server.http.port(), request);
    }
    server.holds.acquire();
    server.holds.acquire();
    server.http.stop();
    CHECK(server.departures.try_acquire());
    CHECK(server.departures.try_acquire());
    CHECK(clients.front().read().empty());
}
