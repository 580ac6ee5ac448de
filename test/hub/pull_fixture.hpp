// A mock hub, an empty cache, and the means to run `host pull` on them.
#pragma once

#include "mock_hub.hpp"
#include "testing.hpp"

namespace backplane::test {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

inline const std::string llama_config =
    R"({"model_type": "llama", "vocab_size": 288, "hidden_size": 64, "intermediate_size": 96,
        "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128,
        "rms_norm_eps": 1e-5})";

struct Pull {
    MockHub hub;
    TemporaryDirectory home;
    fs::path repository = home / "hub/models--org--model";
    fs::path snapshot = repository / "snapshots" / hub.state()->commit;
    RunOptions options{.environment = {{"HF_HOME", home.path()},
                                       {"HF_ENDPOINT", hub.url() + "/"},
                                       {"no_proxy", "*"}}};

    // This is the one file that the hub starts with, under the name that sha256sum gives it.
    std::string name = "m-Q4_0.gguf";
    std::string contents = "0123456789";
    fs::path blob =
        repository / "blobs/84d89877f0d4041efb6bf91a16f0248f2fd573e6af05c19f96bedb9f882f7882";
    fs::path partial = blob.string() + ".incomplete";

    Pull() {
        for (const char *variable :
             {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE",
              "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_SYMLINKS",
              "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_PROGRESS_BARS",
              "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT", "http_proxy", "https_proxy"}) {
            options.environment[variable] = "";
        }
        hub.state()->files = {{name, contents}};
    }

    // Gives the hub only these files, each of which holds its own name.
    void publish(const Names &names) {
        hub.state()->files.clear();
        for (const std::string &file : names) {
            hub.state()->files[file] = file;
        }
    }

    void publish_folder() {
        hub.state()->files = {
            {"config.json", llama_config},
            {"tokenizer.json", "0123456789"},
            {"model.safetensors.index.json",
             R"({"weight_map": {"a": "model-1.safetensors", "b": "weights-2.safetensors"}})"},
            {"model-1.safetensors", "one"},
            {"weights-2.safetensors", "two"}};
    }

    RunResult pull(const std::string &spec = "org/model") const {
        return run_host({"pull", spec}, options);
    }

    // Returns the contents of the file whose path `pull` prints.
    std::string pulled(const std::string &spec = "org/model") const {
        const RunResult result = pull(spec);
        INFO(result.err);
        REQUIRE(result.status == 0);
        return read_file(result.out.substr(0, result.out.size() - 1));
    }

    // Returns the messages of a `pull` that must fail.
    std::string refusal(const std::string &spec = "org/model") const {
        const RunResult result = pull(spec);
        INFO(result.out);
        REQUIRE(result.status == 1);
        return result.err;
    }

    void go_offline(bool is_offline = true) {
        options.environment["HF_HUB_OFFLINE"] = is_offline ? "1" : "0";
    }

    Names take_downloads() { return std::exchange(hub.state()->downloads, {}); }
};

} // namespace backplane::test
