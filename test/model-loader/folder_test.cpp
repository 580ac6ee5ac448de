#include <numeric>
#include <set>

#include <nlohmann/json.hpp>

#include "huggingface/folder.hpp"
#include "json_file.hpp"
#include "model_files.hpp"
#include "packed_folder.hpp"
#include "quantizer.hpp"
#include "tokenizer.hpp"

namespace backplane::test {
namespace {

using Json = nlohmann::json;
using Floats = std::vector<float>;
using Ids = std::vector<int32_t>;
using Shapes = std::map<std::string, std::vector<uint64_t>>; // in PyTorch's order

// Each tensor counts 0, 1, 2 and so on, which BF16 holds exactly up to 256.
std::string safetensors(const Shapes &shapes, const std::string &dtype = "F32") {
    Json header = {{"__metadata__", {{"format", "pt"}}}};
    std::string data;
    for (const auto &[name, shape] : shapes) {
        const size_t begin = data.size();
        const int count = std::accumulate(shape.begin(), shape.end(), 1, std::multiplies<>());
        for (int i = 0; i < count; ++i) {
            data += bytes_of(static_cast<float>(i)).substr(dtype == "F32" ? 0 : 2);
        }
        header[name] = {{"dtype", dtype}, {"shape", shape}, {"data_offsets", {begin, data.size()}}};
    }
    return gguf_string(header.dump()) + data;
}

constexpr auto llama_config = R"({
    "model_type": "llama", "vocab_size": 10, "hidden_size": 2, "intermediate_size": 4,
    "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8,
    "tie_word_embeddings": true, "eos_token_id": 5})";

constexpr auto gpt2_config = R"({
    "model_type": "gpt2", "vocab_size": 10, "n_embd": 2, "n_layer": 1, "n_head": 1})";

constexpr auto byte_level_tokenizer = R"({
    "added_tokens": [{"id": 5, "content": "<end>", "special": true}, {"id": 6, "content": "a a"}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "model": {"vocab": {"ab": 3, "a": 0, "b": 1, "Ġ": 2, "Ġab": 4},
              "merges": [["a", "b"], "Ġ ab"]}})";

constexpr auto sentencepiece_tokenizer = R"({
    "added_tokens": [{"id": 1, "content": "<s>", "special": true}],
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "split": false},
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [1]}},
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    "model": {"type": "BPE", "byte_fallback": true, "merges": ["a b", "▁ a"],
              "vocab": {"<unk>": 0, "<s>": 1, "<0x0A>": 2, "▁": 3, "a": 4, "b": 5, "▁a": 6,
                        "ab": 7}}})";

struct Folder {
    TemporaryDirectory directory;
    Shapes shapes = {{"model.embed_tokens.weight", {10, 2}},
                     {"model.layers.0.self_attn.q_proj.weight", {16, 2}},
                     {"model.layers.0.self_attn.k_proj.weight", {8, 2}},
                     {"model.layers.0.self_attn.rotary_emb.inv_freq", {4}},
                     {"model.norm.weight", {2}}};

    Folder() {
        write("config.json", llama_config);
        write("tokenizer.json", byte_level_tokenizer);
        write("model.safetensors", safetensors(shapes));
    }

    void write(const std::string &name, const std::string &bytes) const {
        write_file(directory / name, bytes);
    }

    void patch(const std::string &name, const std::string &changes) const {
        Json document = Json::parse(read_file(directory / name));
        document.merge_patch(Json::parse(changes));
        write(name, document.dump());
    }

    Model load() const {
        keep_fuzz_seed_of_folder(directory.path());
        return load_model(directory.path());
    }
};

// Writes a field of a protocol buffer that holds up to 127 bytes.
std::string proto_bytes(int number, const std::string &bytes) {
    return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
}

// These set model_type to BPE with byte_fallback, and turn remove_extra_whitespaces off.
const std::string llamas_trainer = "\x18\x02\x98\x02\x01";
const std::string llamas_normalizer("\x20\x00", 2);

// A folder whose only vocabulary is a tokenizer.model.
struct SentencePieceFolder : Folder {
    SentencePieceFolder() {
        std::filesystem::remove(directory / "tokenizer.json");
        write_model(llamas_trainer, llamas_normalizer);
    }

    void write_model(const std::string &trainer, const std::string &normalizer) const {
        const std::tuple<std::string, float, char> pieces[] = {
            {"<unk>", 0, 2}, {"<s>", 0, 3}, {"<0x0A>", 0, 6}, {"▁", -3, 1}, {"a", -4, 1},
            {"b", -5, 1},    {"▁a", -2, 1}, {"ab", -1, 1},    {"[x]", 0, 4}};
        std::string model;
        for (const auto &[text, score, type] : pieces) {
            model +=
                proto_bytes(1, proto_bytes(1, text) + '\x15' + bytes_of(score) + '\x18' + type);
        }
        write("tokenizer.model", model + proto_bytes(2, trainer) + proto_bytes(3, normalizer));
    }

    Ids encode(std::string_view text) const {
        return Tokenizer(load().metadata).encode(text, {.add_bos = true, .parse_special = true});
    }
};

void check_every_run_of_rows(const Tensor &tensor) {
    const std::string whole = stored_bytes(tensor);
    const size_t row = whole.size() / tensor.shape[1];
    for (size_t begin = 0; begin < whole.size(); begin += row) {
        for (size_t end = begin + row; end <= whole.size(); end += row) {
            std::string run(end - begin, '\0');
            tensor.read(begin, std::as_writable_bytes(std::span(run)));
            CHECK(run == whole.substr(begin, end - begin));
        }
    }
}

using Texts = std::vector<std::string>;

Texts template_tokens(const Metadata &metadata) {
    return metadata.find_array<std::string>("tokenizer.backplane.template_tokens")
        .value_or(Texts());
}

// The window of each of four layers, or 0.
std::vector<uint32_t> windows_of(const Metadata &metadata) {
    const std::string key =
        metadata.get<std::string>("general.architecture") + ".attention.sliding_window";
    std::vector<uint32_t> windows;
    for (const bool slides :
         metadata.find_array<bool>(key + "_pattern").value_or(std::vector(4, true))) {
        windows.push_back(slides ? metadata.find<uint32_t>(key).value_or(0) : 0);
    }
    return windows;
}

} // namespace

TEST_CASE_METHOD(Folder, "a llama folder reads as GGUF") {
    write("model.safetensors", safetensors(shapes, GENERATE("F32", "BF16")));
    const Model model = load();
    CHECK(model.format == "safetensors");
    CHECK(model.metadata.get<uint32_t>("llama.attention.head_count_kv") == 1);
    CHECK(model.metadata.get<uint32_t>("llama.rope.dimension_count") == 8);
    CHECK(model.tensors.size() == 4);
    CHECK(tensor_named(model, "token_embd.weight").shape == std::vector<uint64_t>{2, 10});
    CHECK(stored_bytes(tensor_named(model, "output_norm.weight")) == f32_bytes({0, 1}));

    const Tensor &keys = tensor_named(model, "blk.0.attn_k.weight");
    CHECK(values_of(keys) == Floats{0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15});
    CHECK(keys.mapping == nullptr);
    const Tensor &queries = tensor_named(model, "blk.0.attn_q.weight");
    CHECK(values_of(queries)[18] == 24); // the second head's row 1 was its row 4
    check_every_run_of_rows(queries);
}

TEST_CASE_METHOD(Folder, "GPT-2's Conv1D matrices are transposed, and its masks dropped") {
    const std::string prefix = GENERATE("", "transformer.");
    write("config.json", gpt2_config);
    write("model.safetensors", safetensors({{prefix + "wte.weight", {10, 2}},
                                            {prefix + "h.0.attn.bias", {1, 1, 2, 2}},
                                            {prefix + "h.0.attn.masked_bias", {}},
                                            {prefix + "h.0.attn.c_attn.bias", {6}},
                                            {prefix + "h.0.mlp.c_proj.weight", {70, 3}}},
                                           GENERATE("F32", "BF16")));
    const Model model = load();
    CHECK(model.tensors.size() == 3);
    CHECK(model.find_tensor("blk.0.attn_qkv.bias"));
    CHECK(model.metadata.get<uint32_t>("gpt2.feed_forward_length") == 8);

    const Tensor &matrix = tensor_named(model, "blk.0.ffn_down.weight");
    CHECK(matrix.shape == std::vector<uint64_t>{70, 3});
    Floats expected;
    for (int output = 0; output < 3; ++output) {
        for (int input = 0; input < 70; ++input) {
            expected.push_back(static_cast<float>(3 * input + output));
        }
    }
    CHECK(values_of(matrix) == expected);
    check_every_run_of_rows(matrix);
}

TEST_CASE_METHOD(Folder, "Llama 3's RoPE scaling gives transformers' frequencies") {
    const std::string scaling = R"("rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 8192)";
    const bool is_old_spelling = GENERATE(true, false);
    patch("config.json", is_old_spelling
                             ? R"({"rope_theta": 5e5, "rope_scaling": {)" + scaling + "}}"
                             : R"({"rope_parameters": {"rope_theta": 5e5, )" + scaling + "}}");
    const Model model = load();
    const double base = model.metadata.get<float>("llama.rope.freq_base");
    const Floats divisors = values_of(tensor_named(model, "rope_freqs.weight"));

    // LlamaRotaryEmbedding.inv_freq for this configuration.
    const std::vector<double> expected = {1.0, 0.03760603070259094, 0.0005248460220173001,
                                          6.647869668086059e-06};
    REQUIRE(divisors.size() == expected.size());
    for (size_t i = 0; i < expected.size(); ++i) {
        CHECK_THAT(std::pow(base, static_cast<double>(i) / -4) / divisors[i],
                   WithinRel(expected[i], 1e-6));
    }
}

TEST_CASE_METHOD(Folder, "shards load as one model, and a missing one is named") {
    std::filesystem::remove(directory / "model.safetensors");
    CHECK_THROWS_WITH(load(), has_text("as safetensors"));

    write("model.safetensors.index.json", R"({"weight_map": {"a": "one", "b": "two"}})");
    write("one", safetensors(shapes));
    CHECK_THROWS_WITH(load(), has_text("shard 'two' is missing"));
    write("two", safetensors(shapes));
    CHECK_THROWS_WITH(load(), has_text("stored twice"));

    write("two", safetensors({{"lm_head.weight", {10, 2}}}));
    CHECK(load().parts == 2);
    CHECK(load().tensors.back().name == "output.weight");

    write("model.safetensors.index.json", R"({"weight_map": {"a": "../one"}})");
    CHECK_THROWS_WITH(load(), has_text("in the same folder"));
}

TEST_CASE_METHOD(Folder, "a byte-level tokenizer.json carries over") {
    write("tokenizer_config.json", R"({"chat_template": "{{ old }}"})");
    write("generation_config.json", R"({"eos_token_id": [5, 1]})");
    const Metadata metadata = load().metadata;
    CHECK(metadata.get<std::string>("tokenizer.ggml.pre") == "gpt-2");
    CHECK(metadata.get<std::string>("tokenizer.chat_template") == "{{ old }}");
    CHECK(std::string(metadata.get_strings("tokenizer.ggml.tokens")[9]) == "[PAD9]");

    const Tokenizer tokenizer(metadata);
    CHECK(tokenizer.encode("ab ab<end>a a", {.parse_special = true}) == Ids{3, 4, 5, 6});
    CHECK((tokenizer.ends_generation(5) && tokenizer.ends_generation(1)));
    CHECK_FALSE(tokenizer.ends_generation(0));

    write("chat_template.jinja", "{{ new }}");
    CHECK(load().metadata.get<std::string>("tokenizer.chat_template") == "{{ new }}");
}

TEST_CASE_METHOD(Folder, "a SentencePiece tokenizer.json merges in the order of its list") {
    write("tokenizer.json", sentencepiece_tokenizer);
    if (GENERATE(false, true)) {
        patch("tokenizer.json", R"({"pre_tokenizer": null, "normalizer": {"type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"},
                            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]}})");
    }
    const Tokenizer tokenizer(load().metadata);
    CHECK(tokenizer.encode("ab a\n") == Ids{1, 3, 7, 6, 2});
    CHECK(tokenizer.piece(2) == "\n");
}

TEST_CASE_METHOD(Folder, "a tokenizer's steps outlast the conversion to GGUF") {
    patch("tokenizer.json", R"({
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "NFKC"}, {"type": "Lowercase"},
            {"type": "Replace", "pattern": {"Regex": "c+"}, "content": "b"}]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"String": "-"}, "behavior": "Removed", "invert": false},
            {"type": "Digits", "individual_digits": true},
            {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]}})");
    quantize(load(), directory / "model.gguf", {.type = std::nullopt});
    keep_fuzz_seed("gguf", read_file(directory / "model.gguf"));
    for (const Model &model : {load(), load_model(directory / "model.gguf")}) {
        CHECK(Tokenizer(model.metadata).encode("ＡCC-a-b") == Ids{3, 0, 1});
    }
}

// The expected windows are those of the masks that transformers 5 makes for these settings.
TEST_CASE("each family reads its windows, and their defaults, as transformers does") {
    const std::string types = R"("layer_types":
        ["sliding_attention", "full_attention", "attention", "sliding_attention"])";
    const std::string experts = R"("num_local_experts": 2, "num_experts_per_tok": 1,
        "moe_intermediate_size": 4, )";
    const std::string used = R"("use_sliding_window": true)";
    const std::vector<std::tuple<std::string, std::string, std::vector<uint32_t>>> cases = {
        {"llama", R"("sliding_window": 9)", {0, 0, 0, 0}},
        {"mistral", R"("use_cache": true)", {4096, 4096, 4096, 4096}},
        {"mistral", R"("sliding_window": null)", {0, 0, 0, 0}},
        {"mistral", types, {4096, 0, 0, 4096}},
        {"ministral", types + R"(, "sliding_window": 9)", {9, 0, 0, 9}},
        {"mixtral", experts + R"("use_cache": true)", {0, 0, 0, 0}},
        {"qwen2", R"("sliding_window": 9, "max_window_layers": 0)", {0, 0, 0, 0}},
        {"qwen2", used + R"(, "max_window_layers": 3)", {0, 0, 0, 4096}},
        {"qwen2", used + R"(, "max_window_layers": 0, "sliding_window": null)", {0, 0, 0, 0}},
        {"qwen3", used + ", " + types, {4096, 0, 0, 4096}},
        {"qwen3_moe", experts + used + ", " + types, {4096, 4096, 4096, 4096}},
        {"smollm3", used + R"(, "sliding_window": 9)", {0, 0, 0, 9}},
        {"smollm3", types + R"(, "sliding_window": 9)", {9, 0, 0, 9}},
        {"gemma3_text", types, {4096, 0, 0, 4096}},
        {"gemma4_text",
         types + R"(, "rope_parameters": {"full_attention": {"rope_theta": 1e6}})",
         {512, 0, 0, 0}},
    };
    for (const auto &[type, settings, windows] : cases) {
        CAPTURE(type, settings);
        Json config = Json::parse(llama_config);
        config.update(Json::parse("{" + settings + "}"));
        config.update({{"model_type", type}, {"num_hidden_layers", 4}});
        const Folder folder;
        folder.write("config.json", config.dump());
        CHECK(windows_of(folder.load().metadata) == windows);
    }
}

TEST_CASE_METHOD(Folder, "a missing count of heads is the family's, and a null one is not") {
    Json config = Json::parse(llama_config);
    config.update({{"model_type", "qwen2"}, {"num_attention_heads", 64}});
    config.erase("num_key_value_heads");
    write("config.json", config.dump());
    CHECK(load().metadata.get<uint32_t>("qwen2.attention.head_count_kv") == 32);
    config["num_key_value_heads"] = nullptr;
    write("config.json", config.dump());
    CHECK(load().metadata.get<uint32_t>("qwen2.attention.head_count_kv") == 64);
}

TEST_CASE_METHOD(Folder, "tied embeddings may be stored under the name of the output matrix") {
    write("model.safetensors", safetensors({{"lm_head.weight", {10, 2}}}));
    const Model model = load();
    REQUIRE(model.tensors.size() == 1);
    CHECK(values_of(tensor_named(model, "token_embd.weight"))[19] == 19);

    patch("config.json", R"({"tie_word_embeddings": false})");
    CHECK_THROWS_WITH(load(), has_text("the token embeddings are missing"));
}

TEST_CASE_METHOD(Folder, "Python's infinities pass, unless a setting that we use has one") {
    const std::string number =
        GENERATE("Infinity", "-Infinity", "NaN", R"({"__float__": "Infinity"})");
    const auto with = [&](const std::string &key) {
        return fmt::format(R"({{"{}": {}, {})", key, number, llama_config + 1);
    };
    write("config.json", with("time_step_limit"));
    write("generation_config.json", R"({"max_time": )" + number + "}");
    write("tokenizer_config.json",
          R"({"chat_template": "\"NaN\\", "model_max_length": )" + number + "}");
    CHECK(load().metadata.get<std::string>("tokenizer.chat_template") == R"("NaN\)");

    write("config.json", with("rope_theta"));
    CHECK_THROWS_WITH(load(), has_text("'rope_theta' is") && has_text("a positive number"));
}

TEST_CASE_METHOD(Folder, "config.json is judged alone as it is with its weights") {
    CHECK_NOTHROW(huggingface::check_folder_config(directory / "config.json"));
    patch("config.json", R"({"rope_scaling": {"type": "dynamic"}})");
    CHECK_THROWS_WITH(huggingface::check_folder_config(directory / "config.json"),
                      has_text("'rope_scaling.type' is 'dynamic'"));
}

TEST_CASE_METHOD(Folder, "every file that is said to be read beside the weights is read") {
    const auto names = huggingface::folder_side_files();
    const std::string name(names[GENERATE_COPY(range(size_t{0}, names.size()))]);
    write(name, "");
    std::filesystem::resize_file(directory / name, max_json_bytes + 1);
    if (name.ends_with("processor_config.json")) { // Only a model with a tower needs these.
        CHECK_NOTHROW(load());
    } else {
        CHECK_THROWS_WITH(load(), has_text(name) && has_text("beyond the limit"));
    }
}

TEST_CASE_METHOD(SentencePieceFolder, "a tokenizer.model merges by its scores") {
    CHECK(encode("ab a\n") == Ids{1, 3, 7, 6, 2});
    CHECK(encode("a[x]a<s>a") == Ids{1, 6, 8, 4, 1, 4});

    write("added_tokens.json", R"({"<|user|>": 9})");
    CHECK(encode("a<|user|>a") == Ids{1, 6, 9, 4});
    write("tokenizer_config.json", R"({"legacy": true, "add_bos_token": false,
        "added_tokens_decoder": {"9": {"content": "<bot>", "special": true}}})");
    CHECK(encode("a<bot>a") == Ids{6, 9, 6});

    write_model(llamas_trainer, llamas_normalizer + std::string("\x18\x00", 2)); // no dummy prefix
    CHECK(encode("a a") == Ids{4, 6});

    write("tokenizer.json", byte_level_tokenizer);
    CHECK(load().metadata.get<std::string>("tokenizer.ggml.model") == "gpt2");
}

TEST_CASE_METHOD(SentencePieceFolder, "a tokenizer.model that would be misread is refused") {
    const std::string whole = read_file(directory / "tokenizer.model");
    for (size_t size = 1; size < whole.size(); ++size) {
        write("tokenizer.model", whole.substr(0, size));
        CHECK_THROWS_WITH(load_model(directory.path()), has_text("tokenizer.model: it is damaged"));
    }
    const std::vector<std::array<std::string, 3>> cases = {
        {"\x18\x01\x98\x02\x01", llamas_normalizer, "model_type BPE"},
        {"\x18\x02", llamas_normalizer, "byte_fallback"},
        {llamas_trainer, llamas_normalizer + proto_bytes(2, "map"), "normalization_rule_name"},
        {llamas_trainer, "\x20\x01", "remove_extra_whitespaces"},
    };
    for (const auto &[trainer, normalizer, message] : cases) {
        write_model(trainer, normalizer);
        CHECK_THROWS_WITH(load(), has_text(message));
    }
    std::filesystem::remove(directory / "tokenizer.model");
    CHECK_THROWS_WITH(load(), has_text("no tokenizer.json or tokenizer.model"));
}

TEST_CASE_METHOD(SentencePieceFolder, "Kimi's tiktoken.model merges by the ranks of its tokens") {
    std::filesystem::remove(directory / "tokenizer.model");
    // The tokens are a, b, c, a space, bc, ab, " ab", and the byte 0xe9.
    const std::string ranks = "YQ== 0\nYg== 1\nYw== 2\nIA== 3\nYmM= 4\nYWI= 5\nIGFi 6\n6Q== 7\n";
    write("tiktoken.model", ranks);
    write("tokenizer_config.json", R"({"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]",
        "added_tokens_decoder": {"8": {"content": "[BOS]", "special": true}}})");
    CHECK(encode("abc aba[BOS]\xe9") == Ids{0, 4, 6, 0, 8, 7});
    CHECK(load().metadata.get<std::string>("tokenizer.ggml.pre") == "kimi-k2");

    write("tiktoken.model", ranks.substr(0, ranks.size() - 3));
    CHECK_THROWS_WITH(load(), has_text("tiktoken.model: line 8"));
    write("tokenizer_config.json", R"({"tokenizer_class": "QWenTokenizer"})");
    CHECK_THROWS_WITH(load(), has_text("QWenTokenizer"));
}

// Both documents have the form in which tokenizers 1.0.1 saves the two above.
TEST_CASE_METHOD(Folder, "version 2.0 of tokenizer.json gives the tokens of version 1.0") {
    patch("tokenizer.json", R"json({"version": "2.0", "model": {"byte_level": true},
        "role_to_token": {"pad_token": "a a"},
        "added_tokens": [{"id": 6, "content": "a a", "special": false, "control": true}],
        "pre_tokenizer": {"type": "Split", "add_prefix_space": null, "pattern": {"Regex": {
            "pattern": "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+",
            "syntax": "fancy_regex"}}}})json");
    const Metadata metadata = load().metadata;
    CHECK(metadata.get<std::string>("tokenizer.ggml.pre") == "gpt-2");
    CHECK(metadata.get<uint32_t>("tokenizer.ggml.padding_token_id") == 6);
    CHECK(Tokenizer(metadata).encode("ab aba a", {.parse_special = true}) == Ids{3, 4, 6});
    CHECK(Tokenizer(metadata).encode("a a", {.parse_special = false}) == Ids{0, 2, 0});
    patch("tokenizer.json", R"({"piece_normalizer": {"type": "PrefixSpace"}})");
    CHECK(Tokenizer(load().metadata).encode("ab ab") == Ids{4, 4});

    write("tokenizer.json", sentencepiece_tokenizer);
    patch("tokenizer.json", R"({"version": "2.0", "pre_tokenizer": null,
        "piece_normalizer": {"type": "Metaspace", "replacement": "▁", "prepend": "first",
                             "whitespace_match": "only_space"},
        "post_processor": {"special_tokens": null,
                           "single": [{"ids": [1], "type_id": 0}, {"seq": "A", "type_id": 0}]}})");
    CHECK(Tokenizer(load().metadata).encode("ab a\n") == Ids{1, 3, 7, 6, 2});
    patch("tokenizer.json", R"({"piece_normalizer": {"whitespace_match": "any_unicode"}})");
    CHECK(Tokenizer(load().metadata).encode("\n ab \t▁a\n") == Ids{1, 3, 7, 6});
}

TEST_CASE_METHOD(Folder, "the anchors of a pattern mean what its dialect says") {
    const std::string syntax = GENERATE("fancy_regex", "oniguruma");
    write("tokenizer.json", sentencepiece_tokenizer);
    patch("tokenizer.json", R"({"normalizer": {"type": "Replace", "content": "b",
        "pattern": {"Regex": {"pattern": "[^b\\n]$", "syntax": ")" +
                                syntax + R"("}}}})");
    CHECK(Tokenizer(load().metadata).encode("a\na") ==
          (syntax == "oniguruma" ? Ids{1, 3, 5, 2, 5} : Ids{1, 6, 2, 5}));
}

TEST_CASE_METHOD(Folder, "every special token reaches the template, by an id or by its name") {
    patch("config.json", R"({"bos_token_id": 5})");
    write("tokenizer_config.json", R"({"bos_token": null, "add_bos_token": false,
        "pad_token": {"__type": "AddedToken", "content": "<end>"}, "unk_token": "ab",
        "sep_token": "a", "mask_token": "<nowhere>", "cls_token": "b", "image_token": "<image>",
        "extra_special_tokens": {"eot_token": "<end>"},
        "additional_special_tokens": ["<x>", {"content": "<y>"}],
        "added_tokens_decoder": {"8": {"content": "<image>", "special": true}}})");
    const Metadata metadata = load().metadata;
    CHECK(metadata.get<uint32_t>("tokenizer.ggml.padding_token_id") == 5);
    CHECK(metadata.get<uint32_t>("tokenizer.ggml.unknown_token_id") == 3);
    CHECK(metadata.get<uint32_t>("tokenizer.ggml.seperator_token_id") == 0);
    CHECK(template_tokens(metadata) == Texts{"additional_special_tokens", "<x>",
                                             "additional_special_tokens", "<y>", "bos_token", "",
                                             "cls_token", "b", "eot_token", "<end>", "image_token",
                                             "<image>", "mask_token", "<nowhere>"});
    CHECK(Tokenizer(metadata).encode(" ab<image>", {.parse_special = true}) == Ids{2, 3, 8});
}

// The expected tokens are those of the special_tokens_map of transformers 5.27.
TEST_CASE_METHOD(Folder, "a special token that no file names has the default of its class") {
    patch("tokenizer.json",
          R"({"added_tokens": [{"id": 5, "content": "<|endoftext|>", "special": true}]})");
    const auto variables_with = [&](const std::string &settings) {
        write("tokenizer_config.json", settings);
        const Tokenizer tokenizer(load().metadata);
        std::set<std::string> names;
        for (const auto &[name, text] : tokenizer.named_tokens()) {
            if (text == "<|endoftext|>") {
                names.insert(name);
            }
        }
        return Texts(names.begin(), names.end());
    };
    CHECK(variables_with(R"({"tokenizer_class": "GPT2Tokenizer"})") ==
          Texts{"bos_token", "eos_token", "unk_token"});
    CHECK(variables_with(R"({"tokenizer_class": "Qwen2TokenizerFast", "unk_token": null})") ==
          Texts{"eos_token", "pad_token"});
    CHECK(variables_with(R"({"tokenizer_class": "TokenizersBackend"})") == Texts{"eos_token"});
}

TEST_CASE_METHOD(Folder, "add_bos_token overrules the post-processor, as in transformers 4") {
    write("tokenizer.json", sentencepiece_tokenizer);
    CHECK(Tokenizer(load().metadata).encode("a") == Ids{1, 6});
    write("tokenizer_config.json", R"({"bos_token": "<s>", "add_bos_token": false})");
    CHECK(Tokenizer(load().metadata).encode("a") == Ids{6});
    patch("tokenizer.json", R"({"post_processor": null})");
    patch("tokenizer_config.json", R"({"add_bos_token": true})");
    CHECK(Tokenizer(load().metadata).encode("a") == Ids{1, 6});
}

TEST_CASE_METHOD(Folder, "special_tokens_map.json counts unless a newer list replaces it") {
    write("tokenizer_config.json", R"({"pad_token": "a"})");
    write("special_tokens_map.json", R"({"pad_token": {"content": "<end>", "lstrip": false}})");
    CHECK(load().metadata.get<uint32_t>("tokenizer.ggml.padding_token_id") == 5);
    patch("tokenizer_config.json", R"({"added_tokens_decoder": {}})");
    CHECK(load().metadata.get<uint32_t>("tokenizer.ggml.padding_token_id") == 0);
}

TEST_CASE_METHOD(Folder, "recommended sampling and suppressed tokens outlast quantizing") {
    write("generation_config.json", R"({"do_sample": true, "temperature": 0.6, "top_k": 20,
        "top_p": 0.95, "min_p": 0, "repetition_penalty": 1.05, "suppress_tokens": [3, 99, 6]})");
    quantize(load(), directory / "first.gguf", {.type = BP_TYPE_F16});
    quantize(load_model(directory / "first.gguf"), directory / "second.gguf",
             {.type = BP_TYPE_F32});
    for (const Model &model : {load(), load_model(directory / "second.gguf")}) {
        const Metadata &metadata = model.metadata;
        CHECK(metadata.get<float>("general.sampling.temp") == 0.6f);
        CHECK(metadata.get<uint32_t>("general.sampling.top_k") == 20);
        CHECK(metadata.get<float>("general.sampling.top_p") == 0.95f);
        CHECK(metadata.get<float>("general.sampling.min_p") == 0);
        CHECK(metadata.get<float>("general.sampling.penalty_repeat") == 1.05f);
        CHECK(metadata.find_array<int32_t>("tokenizer.ggml.suppress_tokens") == Ids{3, 6});
    }
}

TEST_CASE_METHOD(Folder, "only a do_sample that is set to false recommends greedy decoding") {
    write("generation_config.json", R"({"top_k": -1})");
    CHECK_FALSE(load().metadata.contains("general.sampling.temp"));
    CHECK(load().metadata.get<uint32_t>("general.sampling.top_k") == 0);
    patch("generation_config.json", R"({"temperature": 0.5})");
    CHECK(load().metadata.get<float>("general.sampling.temp") == 0.5f);
    patch("generation_config.json", R"({"do_sample": false})");
    CHECK(load().metadata.get<float>("general.sampling.temp") == 0);
    patch("generation_config.json", R"({"top_p": 95})");
    CHECK_THROWS_WITH(load(), has_text("'top_p' is '95', but must be a number from 0 to 1"));
}

TEST_CASE_METHOD(Folder, "experts in MXFP4 are joined from their blocks and their scales") {
    patch("config.json", R"({"model_type": "gpt_oss", "num_local_experts": 1,
        "num_experts_per_tok": 1, "quantization_config": {"quant_method": "mxfp4"},
        "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 8}})");
    const std::string header = R"({
        "embed_tokens.weight": {"dtype": "BF16", "shape": [10, 2], "data_offsets": [0, 40]},
        "layers.0.mlp.experts.down_proj_blocks":
            {"dtype": "U8", "shape": [1, 1, 1, 16], "data_offsets": [40, 56]},
        "layers.0.mlp.experts.down_proj_scales":
            {"dtype": "U8", "shape": [1, 1, 1], "data_offsets": [56, 57]}})";
    // The 4-bit floats 0.5, 6, -1 and 0, low half first, and a scale of 2.
    write("model.safetensors", gguf_string(header) + std::string(40, '\0') + "\x71\x0a" +
                                   std::string(14, '\0') + "\x80");
    Floats expected = {1, 12, -2};
    expected.resize(32);
    CHECK(values_of(tensor_named(load(), "blk.0.ffn_down_exps.weight")) == expected);
}

TEST_CASE("settings that would change the result are refused by name") {
    const std::vector<std::array<std::string, 3>> cases = {
        {"config.json", R"({"model_type": "mamba"})", "'mamba', which is not supported"},
        {"config.json", R"({"hidden_act": "relu"})", "'hidden_act' is 'relu'"},

        {"config.json", R"({"rope_scaling": {"type": "dynamic"}})",
         "'rope_scaling.type' is 'dynamic'"},
        {"config.json", R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
        {"config.json", R"({"quantization_config": {"quant_method": "hqq"}})", "hqq"},
        {"config.json", R"({"tie_word_embeddings": false})", "lm_head.weight is missing"},
        {"config.json", R"({"num_attention_heads": 0})", "an integer from 1"},
        {"config.json", R"({"num_attention_heads": 3})", "3 heads of 8"},
        {"config.json", R"({"hidden_size": null})", "'hidden_size' is missing"},
        {"config.json", R"({"vocab_size": 1000000})", "the rows of the token embeddings"},
        {"config.json", R"({"model_type": "qwen3", "layer_types": ["sliding_attention"]})",
         "'use_sliding_window' is missing, but must be true"},
        {"config.json", R"({"model_type": "smollm3", "layer_types": ["sliding_attention"]})",
         "'sliding_window' is missing, but must be a size"},
        {"config.json", R"({"model_type": "qwen3", "layer_types": ["chunked_attention"]})",
         "'layer_types.0' is 'chunked_attention'"},
        {"config.json", R"({"model_type": "qwen3_5_text", "layer_types": ["sliding_attention"]})",
         "full_attention or linear_attention"},
        {"config.json", R"({"model_type": "mistral", "layer_types": []})", "a list of 1 types"},
        {"config.json", R"({"per_layer_config": {"0": {"rms_norm_eps": 1}}})", "in every layer"},
        {"config.json",
         R"({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "linear", "factor": 2}})",
         "move its settings into rope_parameters"},
        {"tokenizer.json", R"({"version": "3.0"})", "'version' is '3.0'"},
        {"tokenizer.json", R"({"model": {"type": "WordLevel"}})", "WordLevel"},
        {"tokenizer.json", R"({"model": {"vocab": {"c": 10}}})", "an id below 10"},
    };
    for (const auto &[file, changes, message] : cases) {
        const Folder folder;
        folder.patch(file, changes);
        CHECK_THROWS_WITH(folder.load(), has_text(message));
    }
}

TEST_CASE("damaged files in a folder are named") {
    const std::string weights = safetensors(Folder().shapes);
    const std::string short_extent =
        R"({"w": {"dtype": "F32", "shape": [9], "data_offsets": [0, 4]}})";
    const std::vector<std::array<std::string, 3>> cases = {
        {"model.safetensors", weights.substr(0, weights.size() - 1), "incomplete"},
        {"model.safetensors", weights.substr(0, 20), "incomplete"},
        {"model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
        {"model.safetensors", "Entry not found", "not a safetensors file"},
        {"model.safetensors", gguf_string(short_extent) + "1234", "36 bytes apart"},
        {"model.safetensors", safetensors({{"w", {2}}}, "F8_E5M2"), "F8_E5M2"},
        {"model.safetensors", safetensors({{"score.weight", {2}}}), "'score.weight' has no place"},
        {"config.json", "{\n,\n}", "config.json: not valid JSON in UTF-8, from line 2"},
        {"config.json", "[]", "must be an object"},
        {"config.json", std::string(100000, '['), "limit of 64 levels"},
        {"tokenizer.json", "<html>", "web page"},
    };
    for (const auto &[file, bytes, message] : cases) {
        const Folder folder;
        folder.write(file, bytes);
        CHECK_THROWS_WITH(folder.load(), has_text(message));
    }
}

} // namespace backplane::test
