#include "mock_hub.hpp"
#include "testing.hpp"

namespace backplane::test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

struct Pull {
    MockHub hub;
    TemporaryDirectory home;
    fs::path repository = home / "hub/models--org--model";
    fs::path snapshot = repository / "snapshots" / hub.state()->commit;
    RunOptions options{.environment = {{"HF_HOME", home.path()},
                                       {"HF_ENDPOINT", hub.url() + "/"},
                                       {"no_proxy", "*"}}};

    Pull() {
        for (const char *name :
             {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE",
              "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"}) {
            options.environment[name] = "";
        }
        hub.state()->files = {{"m-Q4_0.gguf", "0123456789"}};
    }

    RunResult pull(const std::string &spec = "org/model") const {
        return run_host({"pull", spec}, options);
    }

    std::string pulled(const std::string &spec = "org/model") const {
        const RunResult result = pull(spec);
        INFO(result.err);
        REQUIRE(result.status == 0);
        return read_file(result.out.substr(0, result.out.size() - 1));
    }

    Names take_downloads() { return std::exchange(hub.state()->downloads, {}); }

    fs::path blob_of(const std::string &contents) const {
        return repository / "blobs" / MockHub::etag_of(contents);
    }
};

} // namespace

TEST_CASE_METHOD(Pull, "a folder arrives in the shared cache layout, and only once") {
    hub.state()->files = {{"config.json", "{}"},
                          {"model.safetensors.index.json", "index"},
                          {"model-1.safetensors", "one"},
                          {"model-2.safetensors", "two"},
                          {"pytorch_model.bin", "unwanted"},
                          {"onnx/model.safetensors", "unwanted"}};
    const RunResult result = pull();
    REQUIRE(result.status == 0);
    CHECK(result.out == snapshot.string() + "\n");
    CHECK_THAT(result.err, !has_text("\r")); // no progress bar off a terminal
    CHECK(take_downloads() == Names{"config.json", "model.safetensors.index.json",
                                    "model-1.safetensors", "model-2.safetensors"});
    CHECK(read_file(repository / "refs/main") == std::string(40, 'c'));
    CHECK(fs::read_symlink(snapshot / "config.json") == "../../blobs/" + MockHub::etag_of("{}"));

    CHECK(pull().out == result.out);
    CHECK(take_downloads().empty());

    hub.state()->commit = std::string(40, 'd');
    hub.state()->files["config.json"] = "{ }";
    CHECK(pull().status == 0);
    CHECK(take_downloads() == Names{"config.json"});
    CHECK(read_file(repository / "snapshots" / std::string(40, 'd') / "model-2.safetensors") ==
          "two");
}

TEST_CASE_METHOD(Pull, "the setting offline forbids downloads, and leaves the cache in use") {
    options.environment["BACKPLANE_OFFLINE"] = "true";
    for (const RunResult &refusal : {pull(), run_host({"-hf", "org/model", "-p", "a"}, options)}) {
        CHECK(refusal.status == 1);
        CHECK_THAT(refusal.err, has_text("offline (from BACKPLANE_OFFLINE) forbids downloads"));
    }
    CHECK(take_downloads().empty());

    CHECK(run_host({"pull", "org/model", "--set", "offline=false"}, options).status == 0);
    hub.state()->commit = std::string(40, 'd');
    hub.state()->files["m-Q4_0.gguf"] = "newer";
    CHECK(pulled() == "0123456789");
}

TEST_CASE_METHOD(Pull, "the quantization picks the file") {
    hub.state()->files = {{"m-BF16.gguf", "bf16"},
                          {"m-F16.gguf", "f16"},
                          {"a-mmproj-F16.gguf", "encoder"},
                          {"sub dir/m.q8_0.gguf", "q8"},
                          {"m-Q4_K_M.gguf", "q4"}};
    CHECK(pulled() == "q4");
    CHECK(pulled("org/model:f16") == "f16");
    CHECK(pulled("org/model:Q8_0") == "q8");
    CHECK(pulled("org/model:m-BF16.gguf") == "bf16");
    CHECK_THAT(pull("org/model:Q2_K").err, has_text("no Q2_K") && has_text("m-Q4_K_M.gguf"));
}

TEST_CASE_METHOD(Pull, "a download resumes where it stopped") {
    write_file(blob_of("0123456789").string() + ".incomplete", "012");
    SECTION("across broken connections") {
        hub.state()->bytes_per_answer = 4;
        CHECK(pulled() == "0123456789");
        CHECK(take_downloads() == Names{"m-Q4_0.gguf bytes=3-", "m-Q4_0.gguf bytes=7-"});
    }
    SECTION("or starts over, if the server has no ranges") {
        hub.state()->serves_ranges = false;
        CHECK(pulled() == "0123456789");
    }
    SECTION("and is not taken for whole, if it cannot go on") {
        hub.state()->bytes_per_answer = 0;
        CHECK(pull().status == 1);
        CHECK_FALSE(fs::exists(blob_of("0123456789")));
        CHECK_FALSE(fs::exists(snapshot / "m-Q4_0.gguf"));
    }
}

TEST_CASE_METHOD(Pull, "the token goes to the hub and not to the store") {
    write_file(home / "token", "saved\n");
    CHECK(pull().status == 0);
    CHECK(hub.state()->hub_authorization == "Bearer saved");
    CHECK(hub.state()->store_authorization.empty());

    options.environment["HF_TOKEN"] = "given";
    CHECK(pull().status == 0);
    CHECK(hub.state()->hub_authorization == "Bearer given");
}

TEST_CASE_METHOD(Pull, "the cache serves when offline, and when the hub is down") {
    options.environment["HF_HUB_CACHE"] = home / "elsewhere";
    options.environment["HF_HUB_OFFLINE"] = "1";
    CHECK_THAT(pull().err, has_text("unset HF_HUB_OFFLINE") && has_text("elsewhere"));
    CHECK(hub.state()->hub_requests == 0);

    options.environment["HF_HUB_OFFLINE"] = "0";
    CHECK(pulled() == "0123456789");
    hub.state()->forced_status = 503;
    CHECK(pulled() == "0123456789");
    CHECK_THAT(pull().err, has_text("using the cached copy"));

    hub.state()->hub_requests = 0;
    options.environment["HF_HUB_OFFLINE"] = "true";
    CHECK(pulled() == "0123456789");
    CHECK(hub.state()->hub_requests == 0);
}

TEST_CASE_METHOD(Pull, "names from the server cannot leave the cache") {
    SECTION("by a relative file name") {
        hub.state()->files = {{"../../../../escaped.gguf", "x"}};
    }
    SECTION("by an absolute one") {
        hub.state()->files = {{home / "escaped.gguf", "x"}};
    }
    SECTION("by the commit") {
        hub.state()->commit = "../../../escaped.gguf";
    }
    SECTION("by the ETag") {
        hub.state()->forced_etag = "../../../escaped.gguf";
    }
    const RunResult result = pull();
    CHECK(result.status == 1);
    CHECK_THAT(result.err, has_text("not safe"));
    CHECK(fs::is_empty(home.path()));
}

TEST_CASE_METHOD(Pull, "a wrong name gives a message and the right status") {
    for (const char *spec : {"model", "org/model/file", "../model", "org/a--b", "org/"}) {
        CHECK(pull(spec).status == 2);
    }
    const RunResult missing = pull("org/other");
    CHECK(missing.status == 1);
    CHECK(missing.out.empty());
    CHECK_THAT(missing.err, has_text("org/other") && has_text("HF_TOKEN"));
}

TEST_CASE_METHOD(Pull, "the option -hf opens what it downloaded") {
    const RunResult result = run_host({"tokenize", "-hf", "org/model:Q4_0", "-p", "a"}, options);
    CHECK_THAT(result.err, has_text((snapshot / "m-Q4_0.gguf").string() + ": not a model"));
}

} // namespace backplane::test
