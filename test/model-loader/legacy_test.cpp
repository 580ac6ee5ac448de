#include <fmt/core.h>

#include "model_files.hpp"

namespace backplane::test {
namespace {

using Floats = std::vector<float>;

constexpr uint32_t type_q4_2 = 4;

struct LegacyFile {
    TemporaryDirectory directory;
    Path path = directory / "model.bin";

    Model load(const std::string &bytes) const {
        write_file(path, bytes);
        return load_model(path);
    }

    Floats embeddings_of(const LegacyBytes &legacy) const {
        keep_fuzz_seed("legacy", legacy.file());
        return values_of(tensor_named(load(legacy.file()), "token_embd.weight"));
    }
};

// The quants 0 to 15, with quants 2j and 2j + 1 in byte j.
const std::string paired_nibbles = "\x10\x32\x54\x76\x98\xba\xdc\xfe";

// `count` times, scale * quant + offset for the quants 0 to 15.
Floats ramps(int count, float scale, float offset) {
    Floats values;
    for (int i = 0; i < 16 * count; ++i) {
        values.push_back(scale * static_cast<float>(i % 16) + offset);
    }
    return values;
}

std::string repeated(const std::string &bytes, int count) {
    std::string all;
    for (int i = 0; i < count; ++i) {
        all += bytes;
    }
    return all;
}

LegacyBytes with_embeddings(LegacyBytes legacy, uint32_t type, const std::string &row) {
    legacy.width = 64;
    legacy.records["tok_embeddings"] = {{64, 1}, type, row};
    return legacy;
}

} // namespace

TEST_CASE_METHOD(LegacyFile, "each container before GGUF is described as GGUF") {
    const auto [magic, version, name] =
        GENERATE(table<const char *, uint32_t, const char *>({{"lmgg", 0, "ggml"},
                                                              {"fmgg", 1, "ggmf v1"},
                                                              {"tjgg", 1, "ggjt v1"},
                                                              {"tjgg", 3, "ggjt v3"}}));
    const LegacyBytes legacy{.magic = magic, .version = version};
    keep_fuzz_seed("legacy", legacy.file());
    const Model model = load(legacy.file());
    CHECK(model.container() == name);
    CHECK_THAT(model.summary(), has_text("backplane quantize IN OUT.gguf copy"));
    CHECK(model.tensors.size() == 12);
    CHECK(values_of(tensor_named(model, "blk.0.attn_q.weight")) == Floats{0, 1, 2, 3});
    CHECK(model.metadata.get<float>("llama.attention.layer_norm_rms_epsilon") == 1e-6f);
    CHECK(model.metadata.get<uint32_t>("llama.feed_forward_length") == 2);
    CHECK(std::string(model.metadata.get_strings("tokenizer.ggml.tokens")[3]) == "▁ab");
}

TEST_CASE_METHOD(LegacyFile, "grouped heads are counted from the keys, and mean Llama 2") {
    LegacyBytes legacy{.heads = 2};
    legacy.records["layers.0.attention.wk"] = {{2, 1}, BP_TYPE_F32, f32_bytes({0, 1})};
    const Metadata metadata = load(legacy.file()).metadata;
    CHECK(metadata.get<uint32_t>("llama.attention.head_count_kv") == 1);
    CHECK(metadata.get<float>("llama.attention.layer_norm_rms_epsilon") == 1e-5f);
}

TEST_CASE_METHOD(LegacyFile, "Code Llama is told by its vocabulary, and has its own RoPE") {
    const uint32_t tokens = GENERATE(32000, 32016);
    LegacyBytes legacy{.padding_tokens = tokens - 4};
    for (const char *name : {"tok_embeddings", "output"}) {
        legacy.records[name] = {{2, tokens}, BP_TYPE_F32, repeated(f32_bytes({0, 1}), 32016)};
        legacy.records[name].data.resize(size_t{8} * tokens);
    }
    const Metadata metadata = load(legacy.file()).metadata;
    CHECK(metadata.get<float>("llama.rope.freq_base") == (tokens == 32016 ? 1e6f : 1e4f));
    CHECK(metadata.get<uint32_t>("llama.context_length") == (tokens == 32016 ? 16384 : 2048));
}

TEST_CASE_METHOD(LegacyFile, "the layouts that no version marks are told by their contents") {
    const LegacyBytes oldest{.magic = "lmgg"};
    const std::string quants = repeated(paired_nibbles, 2);
    const std::string scale = bytes_of(0.5f);
    const std::string offset = bytes_of(-3.0f);
    CHECK(embeddings_of(with_embeddings(oldest, BP_TYPE_Q4_0, repeated(scale + quants, 2))) ==
          ramps(4, 0.5f, -4));
    CHECK(embeddings_of(with_embeddings(oldest, BP_TYPE_Q4_0, scale + scale + quants + quants)) ==
          ramps(4, 0.5f, -4));
    CHECK(embeddings_of(with_embeddings(
              oldest, BP_TYPE_Q4_1, repeated(scale + offset + quants, 2))) == ramps(4, 0.5f, -3));
    CHECK(embeddings_of(with_embeddings(oldest, BP_TYPE_Q4_1,
                                        offset + offset + scale + scale + quants + quants)) ==
          ramps(4, 0.5f, -3));

    // Q8_0 under the number that became Q5_0's.
    CHECK(embeddings_of(with_embeddings({.version = 1}, BP_TYPE_Q5_0,
                                        repeated(scale + std::string(32, 6), 2))) == Floats(64, 3));
}

TEST_CASE_METHOD(LegacyFile, "a retired type is widened, and keeps its name") {
    const std::string block = bytes_of<uint16_t>(0x3800) + paired_nibbles; // a scale of 0.5
    LegacyBytes legacy = with_embeddings({.version = 1}, type_q4_2, repeated(block, 4));
    CHECK(embeddings_of(legacy) == ramps(4, 0.5f, -4));
    CHECK(std::string(tensor_named(load(legacy.file()), "token_embd.weight").retired_type) ==
          "q4_2");
    legacy.version = 2;
    CHECK_THROWS_WITH(load(legacy.file()), has_text("has type q4_2"));
}

TEST_CASE_METHOD(LegacyFile, "the token that the first GPT4All files lack is filled in") {
    LegacyBytes legacy{.magic = "lmgg", .uncounted_tokens = 1};
    const Model model = load(legacy.file());
    CHECK(model.tensors.size() == 12);
    CHECK(std::string(model.metadata.get_strings("tokenizer.ggml.tokens")[4]) == "[PAD4]");
}

TEST_CASE_METHOD(LegacyFile, "parts are joined by rows or by columns, from whichever is named") {
    const LegacyBytes half{.width = 4};
    keep_fuzz_seed("legacy", half.file());
    CHECK_THROWS_WITH(load(half.file()), has_text("part 2 of 2 is missing; download model.bin.1"));

    write_file(directory / "model.bin.1", LegacyBytes{.width = 4, .first_value = 4}.file());
    const Model model = load_model(directory / GENERATE("model.bin", "model.bin.1"));
    CHECK(model.container() == "ggjt v3 in 2 parts");
    CHECK(values_of(tensor_named(model, "output_norm.weight")) == Floats{0, 1});
    const Tensor &rows = tensor_named(model, "output.weight");
    CHECK(rows.shape == std::vector<uint64_t>{2, 4});
    CHECK(values_of(rows) == Floats{0, 1, 2, 3, 4, 5, 6, 7});
    const Tensor &columns = tensor_named(model, "blk.0.ffn_down.weight");
    CHECK(columns.shape == std::vector<uint64_t>{4, 2});
    CHECK(values_of(columns) == Floats{0, 1, 4, 5, 2, 3, 6, 7});

    std::array<float, 4> run{};
    rows.read(8, std::as_writable_bytes(std::span(run)));
    CHECK(run == std::array<float, 4>{2, 3, 4, 5});
    columns.read(16, std::as_writable_bytes(std::span(run)));
    CHECK(run == std::array<float, 4>{2, 3, 6, 7});
}

TEST_CASE_METHOD(LegacyFile, "a part of another model is refused") {
    LegacyBytes other_type{.width = 4};
    other_type.records["output"] = {{2, 2}, BP_TYPE_F16, std::string(8, '\0')};
    for (const std::string &other :
         {LegacyBytes{.version = 2, .width = 4}.file(), other_type.file(), GgufBytes().file()}) {
        write_file(directory / "model.bin.1", other);
        CHECK_THROWS_WITH(load(LegacyBytes{.width = 4}.file()),
                          has_text("model.bin.1: this part does not belong with model.bin"));
    }
}

TEST_CASE_METHOD(LegacyFile,
                 "a file from before GGUF that is cut off anywhere is called incomplete") {
    const std::string whole = LegacyBytes{.magic = GENERATE("lmgg", "tjgg")}.file();
    size_t vocabularies = 0;
    for (size_t size = 1; size < whole.size(); ++size) {
        try {
            const Model model = load(whole.substr(0, size));
            CHECK(model.tensors.empty());
            ++vocabularies;
        } catch (const std::runtime_error &error) {
            CHECK_THAT(error.what(), has_text("incomplete"));
        }
    }
    CHECK(vocabularies == 1);
}

TEST_CASE_METHOD(LegacyFile, "what is wrong with a file from before GGUF is named") {
    LegacyBytes stranger;
    stranger.records.erase("norm");
    stranger.records["ln_f"] = {{1}, BP_TYPE_F32, f32_bytes({1})};
    const std::vector<std::pair<std::string, std::string>> cases = {
        {LegacyBytes{.version = 4}.file(), "unknown version 4"},
        {LegacyBytes{.width = 0}.file(), "declares 0 values"},
        {LegacyBytes{.width = 3}.file(), "no share of a width of 3"},
        {LegacyBytes{.heads = 5}.file(), "5 heads cannot share"},
        {LegacyBytes().file() + "more", "goes on after 12 tensors"},
        {stranger.file(), "'ln_f.weight' has no place"},
    };
    for (const auto &[bytes, message] : cases) {
        CHECK_THROWS_WITH(load(bytes), has_text(message) && has_text("download the model as GGUF"));
    }
}

TEST_CASE_METHOD(LegacyFile, "LLaMA's old vocabulary equals today's, with its scores or without") {
    SKIP_WITHOUT_TEST_DATA();
    std::string bytes = read_file(data_path("legacy/ggml-vocab.bin"));
    if (GENERATE(false, true)) {
        for (size_t position = 36; position < bytes.size(); position += sizeof(float)) {
            position += sizeof(uint32_t) + static_cast<uint8_t>(bytes[position]);
            bytes.replace(position, sizeof(float), bytes_of(0.0f));
        }
    }
    const Metadata old = load(bytes).metadata;
    const Metadata today = load_model(data_path("tokenizers/ggml-vocab-llama-spm.gguf")).metadata;
    for (const char *key : {"tokens", "scores", "token_type"}) {
        const std::string name = fmt::format("tokenizer.ggml.{}", key);
        CAPTURE(name);
        CHECK((name.ends_with("scores")
                   ? old.find_array<float>(name) == today.find_array<float>(name)
                   : *old.find_value(name) == *today.find_value(name)));
    }
    CHECK(old.get<uint32_t>("llama.feed_forward_length") == 11008);
}

} // namespace backplane::test
