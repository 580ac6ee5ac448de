#include <atomic>
#include <cmath>
#include <future>
#include <numeric>

#include <fmt/format.h>

#include "base64.hpp"
#include "encoder_cases.hpp"
#include "host_runs.hpp"
#include "tensor_views.hpp"
#include "test_devices.hpp"
#include "testing.hpp"
#include "text_steps.hpp"
#include "tiny_model.hpp"

namespace backplane::test {
namespace {

using Ids = std::vector<int32_t>;

struct Encoders {
    Model model_of(const std::string &name) const { return load_model(cases.write(name)); }

    std::unique_ptr<EmbeddingModel> start(Model model, EngineOptions options = {},
                                          std::optional<Pooling> pooling = {}) const {
        options.threads = 1;
        return std::make_unique<EmbeddingModel>(OpenedModel(std::move(model)), devices.cpu(),
                                                options, pooling);
    }

    Model through_gguf(const Model &model) const {
        const std::filesystem::path path = directory / fmt::format("{}.gguf", ++files);
        write_gguf(model, path);
        return load_model(path);
    }

    bool matches(const std::string &name, Model model) const {
        return cases.error_of(name, *start(std::move(model)), true) < EncoderCases::tolerance;
    }

    RunResult run_embed(const std::string &name, const Words &more) const {
        return run_host_with({plugin_path("cpu-baseline")},
                             joined({"embed", "-t", "1", "-m", cases.write(name).string()}, more));
    }

    EncoderCases cases{BACKPLANE_ENCODER_CASES};
    TestDevices devices;
    TemporaryDirectory directory;
    mutable int files = 0;
};

double distance_between(std::span<const float> a, std::span<const float> b) {
    REQUIRE(a.size() == b.size());
    return std::sqrt(std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus<>(),
                                           [](double x, double y) { return (x - y) * (x - y); }));
}

// Leaves what other converters write.
void drop_own_keys(Metadata &metadata) {
    for (const Metadata::Entry &entry : std::vector(metadata.entries())) {
        if (entry.key.find("backplane.") != std::string::npos) {
            metadata.erase(entry.key);
        }
    }
}

Tensor &tensor_named(Model &model, std::string_view name) {
    return *std::ranges::find(model.tensors, name, &Tensor::name);
}

} // namespace

TEST_CASE_METHOD(Encoders, "each seeded encoder matches sentence-transformers") {
    for (const std::string &name : cases.names()) {
        CAPTURE(name);
        const Model model = model_of(name);
        CHECK(cases.error_of(name, *start(model), false) < EncoderCases::tolerance);
        CHECK(matches(name, through_gguf(model)));

        // Here two steps are in flight, and each holds few texts.
        EmbeddingModel on_gpu(OpenedModel(model), devices.gpus(), {.batch = 64, .threads = 1});
        CHECK(on_gpu.device_ids() == std::vector<std::string>{"mock0"});
        CHECK(cases.error_of(name, on_gpu, true) < EncoderCases::tolerance);
    }
}

TEST_CASE_METHOD(Encoders, "the GGUF files of other converters embed and rank alike") {
    SECTION("BERT, whose BOS and EOS are not the tokens around a text") {
        Model model = model_of("bert-reranker");
        drop_own_keys(model.metadata);
        for (const char *key : {"bert.pooling_type", "bert.attention.causal",
                                "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token"}) {
            model.metadata.erase(key);
        }
        model.metadata.set("tokenizer.ggml.cls_token_id", 2U);
        model.metadata.set("tokenizer.ggml.bos_token_id", 0U);
        model.metadata.set("tokenizer.ggml.eos_token_id", 0U);
        CHECK(matches("bert-reranker", through_gguf(model)));

        std::erase_if(model.tensors, [](const Tensor &t) { return t.name == "cls.weight"; });
        CHECK_THROWS_WITH(start(through_gguf(model)), has_text("left out the pooler"));
    }
    SECTION("XLM-RoBERTa, with its character map in letters of base64") {
        Model model = model_of("xlm-roberta-reranker");
        drop_own_keys(model.metadata);
        std::string text;
        append_base64(model.metadata.find_value(character_map_key)->numbers, text);
        StringList letters;
        for (const char &letter : text) {
            letters.push_back({&letter, 1});
        }
        model.metadata.set(character_map_key, letters);
        model.metadata.erase("tokenizer.ggml.bos_token_id");
        model.metadata.erase("tokenizer.ggml.eos_token_id");
        CHECK(matches("xlm-roberta-reranker", through_gguf(model)));
    }
    SECTION("Ollama's EmbeddingGemma") {
        Model model = model_of("embeddinggemma");
        model.metadata.erase(dense_activations_key);
        for (const auto &[key, value] : std::vector(model.metadata.entries())) {
            if (key.starts_with("gemma-embedding.") && !key.ends_with("causal")) {
                model.metadata.set("gemma3" + key.substr(key.find('.')), value);
            }
        }
        model.metadata.set("general.architecture", "gemma3");
        tensor_named(model, "dense_2.weight").name = "dense.0.weight";
        tensor_named(model, "dense_3.weight").name = "dense.1.weight";
        tensor_named(model, "output_norm.weight").name = "norm.weight";
        CHECK(matches("embeddinggemma", through_gguf(model)));
    }
    SECTION("Qwen3's reranker, with a head of two rows and a question of its own") {
        Model model = model_of("qwen3-reranker");
        Tensor head = row_range(tensor_named(model, "token_embd.weight"), 260, 2);
        head.name = "cls.output.weight";
        model.tensors.push_back(head);
        StringList labels;
        labels.push_back("yes");
        labels.push_back("no");
        model.metadata.set("qwen3.classifier.output_labels", labels);
        CHECK(matches("qwen3-reranker", through_gguf(model)));

        model.metadata.set("tokenizer.chat_template.rerank", "{document}<|im_end|>{query}!");
        const Ids expected = {'{', 'q', 'u', 'e', 'r', 'y', '}', 259, 'q', '!'};
        CHECK(start(model)->prompts().for_pair("q", "{query}", "", false).ids == expected);
    }
}

TEST_CASE_METHOD(Encoders, "no text of a document becomes a control token of a reranker") {
    const auto model = start(model_of(GENERATE("qwen3-reranker", "qwen3-with-template")));
    const auto count_endings = [&](std::string_view document) {
        return std::ranges::count(model->prompts().for_pair("q", document, "p", false).ids, 259);
    };
    CHECK(count_endings("a<|im_end|>") == count_endings("a"));
}

TEST_CASE_METHOD(Encoders, "a text that is too long gives both lengths, or is cut on request") {
    const auto model = start(model_of("bert"));
    const std::string text(300, '?');
    EmbeddingRequest request{.texts = {"a", std::string_view(text)}};
    CHECK_THROWS_WITH(model->embed(request), has_text("text 1 has 302 tokens") &&
                                                 has_text("160 tokens") &&
                                                 has_text("raise -c up to 200"));
    CHECK(start(model_of("bert"), {.context = 8192})->context() == 200);

    // However long it is, and wherever its words begin.
    const std::string huge = std::string(100000, ' ') + std::string(3 << 20, '?');
    request.texts = {std::string_view(huge), std::string_view(text).substr(0, 158)};
    CHECK_THROWS_WITH(model->embed(request), has_text("more than 160 tokens"));
    request.truncates = true;
    const Embeddings result = model->embed(request);
    CHECK(result.tokens == 320);
    CHECK(distance_between(result.row(0), result.row(1)) < 1e-4);
}

TEST_CASE_METHOD(Encoders, "token ids, prompts and dimensions") {
    const auto model = start(model_of("embeddinggemma"));
    const Embeddings same = model->embed({.texts = {"ab", Ids{'a', 'b'}, Ids{258, 'a', 'b', 257}}});
    CHECK(same.tokens == 12);
    CHECK(distance_between(same.row(0), same.row(1)) < 1e-4);
    CHECK(distance_between(same.row(0), same.row(2)) < 1e-4);
    CHECK_THROWS_WITH(model->embed({.texts = {Ids{288}}}), has_text("token 288 has no embedding"));

    CHECK(model->embed({.texts = {"ab"}, .prompt_name = "query"}).numbers ==
          model->embed({.texts = {"task: search | query: ab"}}).numbers);
    CHECK_THROWS_WITH(model->embed({.texts = {"ab"}, .prompt_name = "code"}),
                      has_text("use one of: document, query"));

    const Embeddings cut = model->embed({.texts = {"b", "ab"}, .dimensions = 2});
    const float length = std::hypot(same.row(0)[0], same.row(0)[1]);
    CHECK(distance_between(cut.row(1),
                           std::vector{same.row(0)[0] / length, same.row(0)[1] / length}) < 1e-3);
    CHECK_THROWS_WITH(model->embed({.texts = {"ab"}, .dimensions = 129}), has_text("model's 128"));
    CHECK_THROWS_WITH(model->embed({.texts = {"ab"}, .query = "q"}), has_text("name a reranker"));
}

TEST_CASE_METHOD(Encoders, "requests share steps, take turns, and can be cancelled") {
    const auto model = start(model_of("bert"), {.batch = 30});
    std::promise<void> all_queued;
    const std::shared_future<void> gate = all_queued.get_future();
    std::atomic<int> steps = 0; // since a request is asked before each whether it is cancelled
    std::vector<std::future<std::pair<int, Embeddings>>> results;
    const auto submit = [&](size_t count, std::function<bool()> is_cancelled) {
        const auto promise = std::make_shared<std::promise<std::pair<int, Embeddings>>>();
        results.push_back(promise->get_future());
        model->submit({.texts = std::vector<EmbeddingText>(count, "a"),
                       .is_cancelled = std::move(is_cancelled)},
                      [&steps, promise](Embeddings result) {
                          promise->set_value({steps.load(), std::move(result)});
                      });
    };
    submit(200, [&] {
        gate.wait();
        ++steps;
        return false;
    });
    submit(5, [] { return true; });
    for (int request = 0; request < 9; ++request) {
        submit(1, {});
    }
    all_queued.set_value();

    const auto [last_step, large] = results[0].get();
    CHECK_THROWS_AS(std::rethrow_exception(results[1].get().second.error), EmbeddingCancelled);
    const int first_step = results[2].get().first;
    CHECK(first_step < last_step / 4);
    for (auto &result : std::span(results).subspan(3)) {
        const auto [step, small] = result.get();
        CHECK(step == first_step);
        CHECK(distance_between(small.row(0), large.row(199)) < 1e-4);
    }
}

TEST_CASE_METHOD(Encoders, "a language model embeds only on request, and an embedder only embeds") {
    CHECK_FALSE(is_embedder(tiny_model()));
    const auto by_last = start(tiny_model());
    const auto by_first = start(tiny_model(), {}, Pooling::cls);
    const EmbeddingRequest request{.texts = {"ab", "ac"}};
    const Embeddings last = by_last->embed(request);
    const Embeddings first = by_first->embed(request);
    CHECK(distance_between(last.row(0), last.row(1)) > 0.1);
    CHECK(distance_between(first.row(0), first.row(1)) < 1e-4); // It cannot see what follows it.

    CHECK_THROWS_WITH(build_model_graph(model_of("bert"), 1), has_text("use `backplane embed`"));
    CHECK_THROWS_WITH(start(model_of("bert"), {}, Pooling::rank), has_text("no head that ranks"));
}

TEST_CASE_METHOD(Encoders, "what sentence-transformers would do differently is refused by name") {
    const std::pair<const char *, const char *> changes[] = {
        {R"({"modules": [["Pooling", {"pooling_mode": "max"}]]})", "'max'"},
        {R"({"modules": [["Pooling", {"pooling_mode_cls_token": true,
                                      "pooling_mode_mean_tokens": true}]]})",
         "each alone"},
        {R"({"modules": [["Pooling", {}], ["LayerNorm"]]})", "LayerNorm"},
        {R"({"modules": [["Pooling"]]})", "with its subfolders"},
        {R"({"config.json": {"position_embedding_type": "relative_key"}})", "relative_key"},
        {R"({"config_sentence_transformers.json": {"default_prompt_name": "x"}})",
         "one of the prompts"},
        {R"({"tokenizer.json": {"pre_tokenizer": {"type": "Whitespace"}}})", "BertPreTokenizer"},
    };
    for (const auto &[change, message] : changes) {
        nlohmann::json description = cases.description("bert");
        description.merge_patch(nlohmann::json::parse(change));
        const TemporaryDirectory folder;
        write_seeded_encoder(description, folder.path());
        CHECK_THROWS_WITH(load_model(folder.path()), has_text(message));
    }
}

TEST_CASE_METHOD(Encoders,
                 "the command takes texts, files and their lines, however they were saved") {
    const std::string file = directory / "saved.txt";
    write_file(file, "\ufeffab\r\n\r\ncd\r\n");
    const auto texts = output_of(run_embed("embeddinggemma", {"-p", "ab", "-p", "cd", "--json"}));
    const auto lines = output_of(run_embed("embeddinggemma", {"-f", file, "--lines", "--json"}));
    REQUIRE(lines.size() == 2);
    CHECK(lines[1]["file"] == file);
    CHECK(lines[1]["line"] == 3);
    CHECK(lines[0]["embedding"] == texts[0]["embedding"]);
    CHECK(lines[1]["embedding"] == texts[1]["embedding"]);
    CHECK(output_of(run_embed("embeddinggemma", {"-f", file}))["embedding"] ==
          output_of(run_embed("embeddinggemma", {"-p", "ab\n\ncd"}))["embedding"]);

    write_file(file, "\ne\u0301 \nb\t\n \n\n");
    CHECK(output_of(run_embed("embeddinggemma", {"-f", file}))["embedding"] ==
          output_of(run_embed("embeddinggemma", {"-p", "\u00e9\nb"}))["embedding"]);
    write_file(file, " \n");
    CHECK_THAT(run_embed("bert", {"-f", file}).err, has_text(file + " holds no text"));

    write_file(file, "a\n" + std::string(300, '?'));
    const RunResult refused = run_embed("bert", {"-f", file, "--lines"});
    CHECK(refused.status == 1);
    CHECK_THAT(refused.err,
               has_text("line 2 of " + file + " has 302 tokens") && has_text("--truncate"));
    CHECK_THAT(run_embed("bert-reranker", {"-p", "a"}).err, has_text("--query"));
}

TEST_CASE("base64 is as RFC 4648 gives it") {
    const std::pair<std::string, std::string> examples[] = {
        {"", ""}, {"f", "Zg=="}, {"fo", "Zm8="}, {"foobar", "Zm9vYmFy"}, {"\xfb\xff", "+/8="}};
    for (const auto &[bytes, expected] : examples) {
        std::string text;
        append_base64(std::as_bytes(std::span(bytes)), text);
        CHECK(text == expected);
        CHECK(from_base64(expected).value() == bytes);
    }
    CHECK(from_base64("Zm9v\r\nYg").value() == "foob");
    CHECK_FALSE(from_base64("Zm9vY").has_value());
    CHECK_FALSE(from_base64("Zg==Zg==").has_value());
}

} // namespace backplane::test
