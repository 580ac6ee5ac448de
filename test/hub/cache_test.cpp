// What `pull` does with the files that are already in the cache.
#include "pull_fixture.hpp"

namespace backplane::test {

TEST_CASE_METHOD(Pull, "a cached file that is short or damaged is fetched again") {
    hub.state()->has_tree = GENERATE(false, true);
    SECTION("if we wrote it") {
        options.environment["HF_HUB_DISABLE_SYMLINKS"] = GENERATE("0", "1");
        CHECK(pulled() == contents);
    }
    SECTION("if another program wrote it") {
        write_file(repository / "refs/main", hub.state()->commit);
        write_file(blob, contents);
        fs::create_directories(snapshot);
        fs::create_symlink(blob, snapshot / name);
    }
    for (const char *damaged : {"01234", "01234x6789"}) {
        const fs::file_time_type time = fs::last_write_time(snapshot / name);
        write_file(snapshot / name, damaged);
        fs::last_write_time(snapshot / name, time);
        take_downloads();

        go_offline();
        CHECK_THAT(refusal(), has_text("the cached m-Q4_0.gguf is damaged"));
        go_offline(false);
        CHECK(pulled() == contents);
        CHECK(take_downloads() == Names{name});
    }
}

TEST_CASE_METHOD(Pull, "a damaged file of a folder is fetched again") {
    publish_folder();
    REQUIRE(pull().status == 0);
    take_downloads();
    write_file(snapshot / "tokenizer.json", "9876543210");
    fs::remove(fs::canonical(snapshot / "model-1.safetensors"));
    CHECK(pull().status == 0);
    CHECK(take_downloads() == Names{"tokenizer.json", "model-1.safetensors"});
    CHECK(read_file(snapshot / "tokenizer.json") == "0123456789");
}

TEST_CASE_METHOD(Pull, "a damaged blob is not linked into a new snapshot") {
    write_file(blob, "9876543210");
    CHECK(pulled() == contents);
}

TEST_CASE_METHOD(Pull, "a cached file is hashed once, and again only after a change") {
    SECTION("with markers in the cache") {
        write_file(blob, contents);
    }
    SECTION("with markers in the user's folder, where the cache cannot take them") {
        write_file(blob, contents);
        write_file(repository / ".backplane", "A file in the way stops even root.");
        options.environment["XDG_CACHE_HOME"] = home / "user";
    }
    CHECK_THAT(pull().err, has_text("verifying " + name));
    CHECK(pull().err.empty());
    write_file(blob, contents);
    CHECK_THAT(pull().err, has_text("verifying " + name));
    go_offline();
    CHECK(pull().err.empty());
    CHECK(take_downloads().empty());
}

TEST_CASE_METHOD(Pull, "a download is not hashed a second time") {
    options.environment["HF_HUB_DISABLE_SYMLINKS"] = GENERATE("0", "1");
    CHECK_THAT(pull().err, !has_text("verifying"));
    CHECK(pull().err.empty());
}

TEST_CASE_METHOD(Pull, "a cache without links holds each file once, and keeps it across commits") {
    options.environment["HF_HUB_DISABLE_SYMLINKS"] = "1";
    CHECK(pulled() == contents);
    CHECK_FALSE(fs::is_symlink(snapshot / name));
    CHECK(fs::is_empty(repository / "blobs"));

    hub.state()->commit = std::string(40, 'd');
    CHECK(pulled() == contents);
    CHECK(fs::exists(repository / "snapshots" / std::string(40, 'd') / name));
    CHECK(take_downloads() == Names{name});
}

TEST_CASE_METHOD(Pull, "a file that huggingface_hub cached without links is verified") {
    write_file(repository / "refs/main", hub.state()->commit);
    write_file(snapshot / name, "9876543210");
    SECTION("by the server's checksum") {
        CHECK(pulled() == contents);
    }
    SECTION("by its listing, when offline") {
        write_file(repository / "trees" / (hub.state()->commit + ".json"),
                   fmt::format(R"({{"format_version": 1, "files": {{"{}":
                                   {{"size": 10, "blob_id": "{:040}", "lfs_sha256": "{}"}}}}}})",
                               name, 0, blob.filename().string()));
        go_offline();
        CHECK_THAT(refusal(), has_text("is damaged"));
        write_file(snapshot / name, contents);
        CHECK(pulled() == contents);
    }
}

TEST_CASE_METHOD(Pull, "a new commit hides no cached quant") {
    const bool has_tree = GENERATE(false, true);
    hub.state()->has_tree = has_tree;
    publish({"m-Q4_K_M.gguf", "m-Q8_0.gguf"});
    CHECK(pulled() == "m-Q4_K_M.gguf");
    hub.state()->commit = std::string(40, 'd');
    CHECK(pulled("org/model:Q8_0") == "m-Q8_0.gguf");
    // This is the only place where huggingface_hub looks when it is offline.
    CHECK(fs::exists(repository / "snapshots" / std::string(40, 'd') / "m-Q4_K_M.gguf") ==
          has_tree);

    go_offline();
    CHECK(pulled("org/model:Q4_K_M") == "m-Q4_K_M.gguf");
    CHECK(pulled() == "m-Q4_K_M.gguf");

    go_offline(false);
    hub.state()->commit = std::string(40, 'e');
    publish({"m-Q8_0.gguf"});
    CHECK(pulled("org/model:Q4_K_M") == "m-Q4_K_M.gguf");
}

TEST_CASE_METHOD(Pull, "the snapshot of another branch does not stand in for main") {
    write_file(snapshot / name, contents);
    go_offline();
    CHECK(pulled() == contents);
    write_file(repository / "refs/pr/1", hub.state()->commit);
    CHECK_THAT(refusal(), has_text("is not in"));
}

TEST_CASE_METHOD(Pull, "the cached copy is used at once when the hub refuses or is gone") {
    CHECK(pulled() == contents);
    for (const int status : {401, 403, 404, 429, 500, 503}) {
        hub.state()->forced_status = status;
        hub.state()->hub_requests = 0;
        const RunResult result = pull();
        CHECK(result.out == (snapshot / name).string() + '\n');
        CHECK_THAT(result.err, has_text("using the cached copy") &&
                                   has_text(fmt::format("HTTP status {}", status)));
        CHECK(hub.state()->hub_requests == 1);
    }
    hub.state()->forced_status = 0;
    hub.state()->hub_faults = {MockHub::answer(200, "<html>Sign in</html>")};
    CHECK(pulled() == contents);

    // A repository that has become gated still gives its listing.
    hub.state()->commit = std::string(40, 'd');
    hub.state()->hub_faults = {nullptr, nullptr, MockHub::answer(403)};
    CHECK(pull().out == (snapshot / name).string() + '\n');

    const std::string closed = LoopbackServer(MockHub::answer(200)).url();
    options.environment["HF_ENDPOINT"] = closed;
    CHECK(pulled() == contents);
}

} // namespace backplane::test
