// What `pull` does when a server or a proxy answers wrongly, or not at all.
#include <future>

#include "pull_fixture.hpp"

namespace backplane::test {

TEST_CASE_METHOD(Pull, "bytes that lack the hub's checksum are not kept") {
    hub.state()->has_tree = GENERATE(false, true);
    const auto damaged = MockHub::answer(200, "01234x6789");
    SECTION("and a second try may mend them") {
        hub.state()->store_faults = {damaged};
        CHECK(pulled() == contents);
    }
    SECTION("in a file with a SHA-256") {
        hub.state()->store_faults = {damaged, damaged};
        CHECK_THAT(refusal(), has_text(name) && has_text("checksum " + blob.filename().string()));
        CHECK_FALSE(fs::exists(blob));
        CHECK(read_file(partial).empty());
        CHECK(pulled() == contents);
    }
    SECTION("in a file with git's SHA-1") {
        publish_folder();
        hub.state()->store_faults = {nullptr, damaged, damaged};
        CHECK_THAT(refusal(), has_text("tokenizer.json") && has_text("checksum ad471007bd7f"));
        CHECK_FALSE(fs::exists(snapshot / "tokenizer.json"));
    }
    SECTION("if an earlier run left them") {
        write_file(partial, GENERATE("xyz", "9876543210", "more than ten bytes"));
        CHECK(pulled() == contents);
    }
}

TEST_CASE_METHOD(Pull, "an answer of the wrong length or range leaves the partial file alone") {
    const auto range = [](const std::string &body, const std::string &header) {
        return MockHub::answer(206, body, {{"Content-Range", header}});
    };
    const auto web_page = MockHub::answer(
        200, "<html>", {{"Content-Type", "text/html"}, {"Transfer-Encoding", "chunked"}});
    const std::vector<std::pair<HttpHandler, std::string>> faults = {
        {MockHub::answer(200, "<html>"), "has 6 bytes, not 10"},
        {MockHub::answer(200, "3456789"), "has 7 bytes, not 10"},
        {range("2345678", "bytes 2-8/10"), "range 'bytes 2-8/10'"},
        {range("3456789", "bytes 3-9/11"), "range 'bytes 3-9/11'"},
        {range("345", "bytes 3-9/10"), "has 3 bytes, not 7"},
        {MockHub::answer(206, "3456789"), "range ''"},
        {MockHub::answer(416), "refuses the range"},
        {web_page, "a web page"}};
    for (const auto &[fault, cause] : faults) {
        fs::remove_all(repository);
        write_file(partial, "012");
        hub.state()->store_faults = {fault, fault};
        CHECK_THAT(refusal(), has_text(cause));
        CHECK(read_file(partial) == "012");

        hub.state()->store_faults = {fault};
        take_downloads();
        CHECK(pulled() == contents);
        CHECK(take_downloads() == Names{name + " bytes=3-", name});
    }
}

TEST_CASE_METHOD(Pull, "a server may send less of a range than was asked for") {
    write_file(partial, "012");
    hub.state()->store_faults = {MockHub::answer(206, "345", {{"Content-Range", "bytes 3-5/10"}})};
    CHECK(pulled() == contents);
    CHECK(take_downloads() == Names{name + " bytes=3-", name + " bytes=6-"});
}

TEST_CASE_METHOD(Pull, "an ETag that is no checksum leaves the size to be verified") {
    hub.state()->forced_etag = "5f3a-a";
    CHECK_THAT(pull().err, has_text("only its size is verified"));
    write_file(snapshot / name, "012");
    CHECK(pulled() == contents);
}

TEST_CASE_METHOD(Pull, "the tree's checksum is waited for, and counts before the ETag") {
    hub.state()->has_tree = true;
    hub.state()->forced_etag = "5f3a-a";
    hub.state()->hub_faults = {nullptr, MockHub::answer(429)};
    hub.state()->store_faults = {MockHub::answer(200, "01234x6789")};
    CHECK(pulled() == contents);
}

TEST_CASE_METHOD(Pull, "a file that the disk cannot hold is refused before it is fetched") {
    hub.state()->forced_size = uint64_t{1} << 62;
    CHECK_THAT(refusal(), has_text("is free; make room"));
    CHECK(take_downloads().empty());
}

TEST_CASE_METHOD(Pull, "each request is tried again on 408, 429 and 5xx") {
    const auto fault = MockHub::answer(GENERATE(408, 429, 500, 502, 503, 504));
    // The hub is asked for the revision, the tree, and the file's size.
    hub.state()->hub_faults = {fault, fault, nullptr, fault, nullptr, fault};
    hub.state()->store_faults = {fault, fault, fault, fault, fault};
    CHECK(pulled() == contents);
    CHECK(take_downloads().size() == 6);
    CHECK(hub.state()->hub_faults.empty());
}

TEST_CASE_METHOD(Pull, "the tries end after the sixth, or at a refusal") {
    const auto [status, requests] = GENERATE(std::pair(503, 6), std::pair(403, 1));
    hub.state()->forced_status = status;
    hub.state()->headers.emplace("X-Error-Message", "the hub's reason");
    CHECK_THAT(refusal(), has_text(fmt::format("HTTP status {} (the hub's reason)", status)));
    const int counted = hub.state()->hub_requests;
    CHECK(counted == requests);
}

TEST_CASE_METHOD(Pull, "the wait before a retry doubles, unless the server names it") {
    hub.state()->headers.clear();
    SECTION("with no header") {
        hub.state()->hub_faults = {MockHub::answer(500), MockHub::answer(500)};
        CHECK_THAT(pull().err, has_text("retry 1 of 5 in 1 s") && has_text("retry 2 of 5 in 2 s"));
    }
    SECTION("in Retry-After") {
        hub.state()->hub_faults = {MockHub::answer(503, "", {{"Retry-After", "2"}})};
        CHECK_THAT(pull().err, has_text("retry 1 of 5 in 2 s"));
    }
    SECTION("in RateLimit, here too long") {
        hub.state()->hub_faults = {MockHub::answer(429, "", {{"RateLimit", "\"api\";r=0;t=900"}})};
        CHECK_THAT(refusal(), has_text("a wait of 901 s") && has_text("HF_TOKEN"));
    }
}

TEST_CASE_METHOD(Pull, "a server that stays silent is given up after the variable's time") {
    std::promise<void> end_of_test;
    const LoopbackServer silent([ended = end_of_test.get_future().share()](
                                    const HttpRequest &, HttpResponse &) { ended.wait(); });
    const auto redirect = MockHub::answer(302, "", {{"Location", silent.url()}});
    SECTION("for the listing") {
        options.environment["HF_HUB_ETAG_TIMEOUT"] = "1";
        hub.state()->hub_faults = {redirect};
    }
    SECTION("for a download") {
        options.environment["HF_HUB_DOWNLOAD_TIMEOUT"] = "1";
        hub.state()->store_faults = {redirect};
    }
    const RunResult result = pull();
    end_of_test.set_value();
    CHECK(result.status == 0);
    CHECK_THAT(result.err, has_text("Timeout was reached; retry 1"));

    options.environment["HF_HUB_ETAG_TIMEOUT"] = "soon";
    CHECK_THAT(refusal(), has_text("HF_HUB_ETAG_TIMEOUT is 'soon'"));
}

TEST_CASE_METHOD(Pull, "a proxy's error is named, without its password") {
    // It answers 400 to CONNECT, and 407 to GET.
    const LoopbackServer proxy(MockHub::answer(407));
    std::string address = proxy.url().substr(7);
    std::string variable = "https_proxy";
    std::string cause;
    options.environment["no_proxy"] = "other.test";
    SECTION("when it refuses a request") {
        variable = GENERATE("http_proxy", "HTTP_PROXY");
        cause = "HTTP status 407";
    }
    SECTION("when it refuses a tunnel") {
        options.environment["HF_ENDPOINT"] = "https" + hub.url().substr(4);
        cause = "the proxy answered with HTTP status 400";
    }
    SECTION("when it is not there") {
        address = LoopbackServer(MockHub::answer(200)).url().substr(7);
        variable = "http_proxy";
        cause = "connect";
    }
    options.environment[variable] = "http://user:hunter2@" + address;
    CHECK_THAT(refusal(), has_text("through the proxy " + address) && has_text(cause) &&
                              has_text("no_proxy") && !has_text("hunter2"));

    options.environment["HF_ENDPOINT"] = hub.url();
    options.environment["no_proxy"] = "other.test, 127.0.0.1";
    CHECK_THAT(refusal("org/other"), has_text("404") && !has_text("proxy"));
}

} // namespace backplane::test
