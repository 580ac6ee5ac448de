#include <csignal>

#include "file_lock.hpp"
#include "pull_fixture.hpp"

namespace backplane::test {

TEST_CASE_METHOD(Pull, "a folder arrives in the shared cache layout, and only once") {
    publish_folder();
    hub.state()->has_tree = GENERATE(false, true);
    for (const char *unwanted :
         {"pytorch_model.bin", "onnx/model.safetensors", "model-of-old.safetensors"}) {
        hub.state()->files[unwanted] = "unwanted";
    }
    const RunResult result = pull();
    REQUIRE(result.status == 0);
    CHECK(result.out == snapshot.string() + "\n");
    CHECK_THAT(result.err, !has_text("\r")); // no progress bar off a terminal
    CHECK(take_downloads() == Names{"config.json", "tokenizer.json", "model.safetensors.index.json",
                                    "model-1.safetensors", "weights-2.safetensors"});
    CHECK(read_file(repository / "refs/main") == std::string(40, 'c'));
    // The name is what `git hash-object` gives.
    CHECK(fs::read_symlink(snapshot / "tokenizer.json") ==
          "../../blobs/ad471007bd7f5983d273b9584e5629230150fd54");

    CHECK(pull().out == result.out);
    CHECK(take_downloads().empty());

    hub.state()->commit = std::string(40, 'd');
    hub.state()->files["config.json"] += " ";
    CHECK(pull().status == 0);
    CHECK(take_downloads() == Names{"config.json"});
    CHECK(read_file(repository / "snapshots" / std::string(40, 'd') / "weights-2.safetensors") ==
          "two");
}

TEST_CASE_METHOD(Pull, "the setting offline forbids downloads, and leaves the cache in use") {
    options.environment["BACKPLANE_OFFLINE"] = "true";
    for (const RunResult &result : {pull(), run_host({"-hf", "org/model", "-p", "a"}, options)}) {
        CHECK(result.status == 1);
        CHECK_THAT(result.err, has_text("offline (from BACKPLANE_OFFLINE) forbids downloads"));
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

TEST_CASE_METHOD(Pull, "a model comes with its projector, where images can be used") {
    publish({"big-Q8_0.gguf", "small-Q4_0.gguf", "mmproj-big-F16.gguf", "mmproj-small-BF16.gguf",
             "mmproj-small-F16.gguf", "mmproj-small-F32.gguf"});
    run_host({"run", "-hf", "org/model:Q4_0", "-p", "a"}, options);
    run_host({"chat", "-hf", "org/model:Q4_0", "-p", "a", "--no-mmproj"}, options);
    CHECK_FALSE(fs::exists(snapshot / "mmproj-small-F16.gguf"));
    take_downloads();
    CHECK(pulled("org/model:Q4_0") == "small-Q4_0.gguf");
    CHECK(take_downloads().size() == 1);
    CHECK(fs::exists(snapshot / "mmproj-small-F16.gguf"));
}

TEST_CASE_METHOD(Pull, "a download resumes where it stopped") {
    write_file(partial, "012");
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
        CHECK_FALSE(fs::exists(blob));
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

    options.environment["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1";
    CHECK(pull().status == 0);
    CHECK(hub.state()->hub_authorization.empty());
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

TEST_CASE_METHOD(Pull, "paths in variables are expanded as a shell would") {
    options.environment["HOME"] = home.path();
    options.environment["PLACE"] = "disk";
    options.environment["HF_HUB_CACHE"] = "~/$PLACE/${PLACE}s/$NOT_SET_ANYWHERE";
    CHECK_THAT(pull().out, has_text(home / "disk/disks/$NOT_SET_ANYWHERE/models--org--model"));
}

TEST_CASE_METHOD(Pull, "a terminal shows a progress bar unless the variable forbids it") {
    SKIP_UNLESS(has_program("python3"), "python3, which makes the terminal, is not installed");
    options.launcher = {"python3", "-c", "import pty, sys; pty.spawn(sys.argv[1:])"};
    const bool is_forbidden = GENERATE(false, true);
    options.environment["HF_HUB_DISABLE_PROGRESS_BARS"] = is_forbidden ? "1" : "0";
    const std::string screen = pull().out;
    CHECK_THAT(screen, has_text("downloading " + name));
    CHECK((screen.find("100%") == std::string::npos) == is_forbidden);
}

TEST_CASE_METHOD(Pull, "killing pull ends its download") {
    options.launcher = {"sh", "-c", R"(echo $$ > "$HF_HOME/pid"; exec "$@")", "sh"};
    const int signal = GENERATE(SIGTERM, SIGKILL);
    // A helper that lived on would hold the lock through this wait, and then fetch the file.
    hub.state()->headers = {{"Retry-After", "30"}};
    hub.state()->store_faults = {[&](const HttpRequest &, HttpResponse &response) {
        ::kill(std::stoi(read_file(home / "pid")), signal);
        response.status = 503;
    }};
    CHECK(pull().status == 128 + signal);
    const FileLock lock(home / "hub/.locks/models--org--model" / (blob.filename() += ".lock"),
                        "the helper");
    CHECK(take_downloads() == Names{name});
    CHECK_FALSE(fs::exists(blob));
}

TEST_CASE_METHOD(Pull, "the option -hf opens what it downloaded") {
    const RunResult result = run_host({"tokenize", "-hf", "org/model:Q4_0", "-p", "a"}, options);
    CHECK_THAT(result.err, has_text((snapshot / "m-Q4_0.gguf").string() + ": not a model"));
}

} // namespace backplane::test
