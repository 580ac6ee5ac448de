// Which of a repository's files `pull` fetches, and what it refuses before the weights.
#include "huggingface/folder.hpp"
#include "pull_fixture.hpp"

namespace backplane::test {

TEST_CASE_METHOD(Pull, "every part of a split model is fetched") {
    const std::string stem = GENERATE("m-Q4_K_M", "Q4_K_M/m-Q4_K_M", "Q4_K_M/model");
    const Names parts = {stem + "-00001-of-00003.gguf", stem + "-00002-of-00003.gguf",
                         stem + "-00003-of-00003.gguf"};
    publish(
        {parts[0], parts[1], parts[2], "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"});
    for (const std::string &quant : Names{"", ":q4_k_m", ':' + parts[1]}) {
        CAPTURE(stem, quant);
        fs::remove_all(repository);
        CHECK(pulled("org/model" + quant) == parts[0]);
        CHECK(take_downloads() == parts);
    }
    go_offline();
    CHECK(pulled() == parts[0]);
    fs::remove(snapshot / parts[1]);
    CHECK_THAT(refusal(), has_text("not whole"));
}

TEST_CASE_METHOD(Pull, "a split model that lacks a part is refused before any is fetched") {
    publish({"m-Q4_0-00001-of-00003.gguf", "m-Q4_0-00003-of-00003.gguf"});
    CHECK_THAT(refusal(), has_text("has no m-Q4_0-00002-of-00003.gguf"));
    CHECK(take_downloads().empty());
}

TEST_CASE_METHOD(Pull, "a drafter, projector or importance matrix is never the model") {
    const Names companions = {"eagle3-m-Q8_0.gguf", "dflash-m-Q8_0.gguf", "dspark_m-Q4_0.gguf",
                              "mtp-m-Q4_K_M.gguf",  "MTP/m-Q8_0.gguf",    "a/mtp-m-Q8_0.gguf",
                              "m.MMPROJ-Q8_0.gguf", "imatrix_m.gguf",     "m.imatrix.gguf",
                              "Q8_0/m-imatrix.gguf"};
    Names names = companions;
    names.insert(names.end(), {"m-EAGLE3-Q8_0.gguf", "m-draft-Q8_0.gguf", "z-MXFP4.gguf"});
    publish(names);
    CHECK(pulled() == "z-MXFP4.gguf");
    CHECK_THAT(refusal("org/model:Q8_0"), has_text("no Q8_0 model") && has_text("z-MXFP4.gguf"));
    CHECK(take_downloads() == Names{"z-MXFP4.gguf", "m.MMPROJ-Q8_0.gguf"}); // with its projector

    CHECK(pulled("org/model:eagle3-m-Q8_0.gguf") == "eagle3-m-Q8_0.gguf");
    CHECK(pulled("org/model:m-draft-Q8_0.gguf") == "m-draft-Q8_0.gguf");
    go_offline();
    CHECK(pulled() == "z-MXFP4.gguf");

    go_offline(false);
    fs::remove_all(repository);
    publish(companions);
    CHECK_THAT(refusal(), has_text("only drafters"));
}

TEST_CASE_METHOD(Pull, "a model's draft head comes with it") {
    publish({"m-Q4_K_M.gguf", "m-Q8_0.gguf", "mtp-m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"});
    CHECK(pulled("org/model:Q8_0") == "m-Q8_0.gguf");
    CHECK(take_downloads() == Names{"m-Q8_0.gguf", "mtp-m-Q8_0.gguf"});
}

TEST_CASE_METHOD(Pull, "a model may have a companion's word in its name") {
    const std::string model =
        GENERATE("m-MTP-Q4_K_M.gguf", "m-imatrix-Q4_K_M.gguf", "imatrix/m-Q4_K_M.gguf");
    publish({model, "mtp-m-Q4_K_M.gguf", "imatrix.gguf"});
    CHECK(pulled("org/model:Q4_K_M") == model);
}

TEST_CASE_METHOD(Pull, "several models with no usual quant are not guessed between") {
    publish({"m-Q2_K.gguf", "m-Q6_K.gguf"});
    CHECK_THAT(refusal(), has_text("m-Q2_K.gguf, m-Q6_K.gguf"));
    CHECK(pulled("org/model:Q6_K") == "m-Q6_K.gguf");
    go_offline();
    CHECK(pulled() == "m-Q6_K.gguf"); // It is the only one in the cache.
}

TEST_CASE_METHOD(Pull, "every file that the loader reads is fetched") {
    publish_folder();
    for (const std::string_view file : huggingface::folder_side_files()) {
        hub.state()->files.emplace(file, file);
    }
    REQUIRE(pull().status == 0);
    const auto files = hub.state()->files;
    for (const auto &[file, bytes] : files) {
        CHECK(read_file(snapshot / file) == bytes);
    }
    go_offline();
    CHECK(pull().status == 0);
    fs::remove(snapshot / GENERATE("generation_config.json", "weights-2.safetensors"));
    CHECK_THAT(refusal(), has_text("not whole"));
}

TEST_CASE_METHOD(Pull, "another vocabulary is fetched only in the place of tokenizer.json") {
    publish_folder();
    const std::string vocabulary = GENERATE("tokenizer.model", "tiktoken.model");
    hub.state()->files[vocabulary] = "pieces";
    hub.state()->files["added_tokens.json"] = "{}";
    const bool has_json = GENERATE(true, false);
    if (!has_json) {
        hub.state()->files.erase("tokenizer.json");
    }
    REQUIRE(pull().status == 0);
    CHECK(fs::exists(snapshot / vocabulary) == !has_json);
    CHECK(fs::exists(snapshot / "added_tokens.json") == !has_json);
    go_offline();
    CHECK(pull().status == 0);
}

TEST_CASE_METHOD(Pull, "a draft head's folder needs no tokenizer") {
    hub.state()->files = {
        {"config.json", R"({"draft_vocab_size": 8, "num_hidden_layers": 1, "hidden_size": 64,
                            "num_attention_heads": 4})"},
        {"model.safetensors", "weights"}};
    REQUIRE(pull().status == 0);
    CHECK(read_file(snapshot / "model.safetensors") == "weights");
    go_offline();
    CHECK(pull().status == 0);
}

TEST_CASE_METHOD(Pull, "a folder that cannot be loaded is refused before its weights") {
    publish_folder();
    std::string cause;
    SECTION("for its quantization") {
        hub.state()->files["config.json"] =
            R"({"quantization_config": {"quant_method": "unheard-of"},)" + llama_config.substr(1);
        cause = "quantization_config";
    }
    SECTION("for its architecture") {
        hub.state()->files["config.json"] = R"({"model_type": "unheard-of"})";
        cause = "model_type";
    }
    SECTION("for a missing tokenizer") {
        hub.state()->files.erase("tokenizer.json");
        cause = "has no tokenizer.json";
    }
    SECTION("for a missing shard") {
        hub.state()->files.erase("weights-2.safetensors");
        cause = "has no weights-2.safetensors";
    }
    CHECK_THAT(refusal(), has_text(cause));
    for (const std::string &file : take_downloads()) {
        CHECK(file.ends_with(".json"));
    }
}

TEST_CASE_METHOD(Pull, "a listing in pages is read to its end, on the server that has the token") {
    publish({"a.md", "b.md", "c.md", "d.md", "z-Q4_0.gguf"});
    hub.state()->has_tree = true;
    hub.state()->has_siblings = false;
    hub.state()->hub_faults = {nullptr, nullptr, MockHub::answer(429)};
    options.environment["HF_TOKEN"] = "secret";
    CHECK(pulled() == "z-Q4_0.gguf");
    CHECK(hub.state()->store_authorization.empty());
}

} // namespace backplane::test
