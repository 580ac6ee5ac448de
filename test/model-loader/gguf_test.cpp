#include <nlohmann/json.hpp>

#include "model_files.hpp"

namespace backplane::test {
namespace {

// The numbers are GGUF's value types.
GgufBytes sample() {
    GgufBytes gguf;
    gguf.key("general.architecture", 8, gguf_string("llama"))
        .key("small", 0, bytes_of<uint8_t>(200))
        .key("negative", 3, bytes_of<int16_t>(-7))
        .key("large", 10, bytes_of(uint64_t{1} << 40))
        .key("epsilon", 6, bytes_of(1e-5f))
        .key("flag", 7, bytes_of(true))
        .key("numbers", 9, bytes_of(6) + bytes_of<uint64_t>(2) + f32_bytes({1.5f, -2}))
        .key("words", 9, bytes_of(8) + bytes_of<uint64_t>(2) + gguf_string("") + gguf_string("b"))
        .tensor("vector", {3}, {1, 2, 3})
        .tensor("matrix", {2, 2}, {4, 5, 6, 7});
    return gguf;
}

struct Scratch {
    TemporaryDirectory directory;
    Path path = directory / "model.gguf";

    Model load(const std::string &bytes, const LoadOptions &options = {}) const {
        write_file(path, bytes);
        return load_model(path, options);
    }
};

} // namespace

TEST_CASE_METHOD(Scratch, "metadata keeps its order and types") {
    const Metadata metadata = load(sample().file()).metadata;
    std::string listing;
    for (const auto &[key, value] : metadata.entries()) {
        listing += key + ":" + value.type_name() + " ";
    }
    CHECK(listing == "general.architecture:string small:u8 negative:i16 large:u64 epsilon:f32 "
                     "flag:bool numbers:f32[2] words:string[2] ");
    CHECK(metadata.get<std::string>("general.architecture") == "llama");
    CHECK(metadata.get<uint32_t>("small") == 200);
    CHECK(metadata.get<float>("negative") == -7);
    CHECK(metadata.get<uint64_t>("large") == uint64_t{1} << 40);
    CHECK(metadata.get<bool>("flag"));
    CHECK(metadata.find_array<float>("numbers") == std::vector<float>{1.5f, -2});
    CHECK(std::string(metadata.get_strings("words")[1]) == "b");

    CHECK_FALSE(metadata.find<float>("absent"));
    CHECK_THROWS_WITH(metadata.get<float>("absent"), has_text("lacks the key absent"));
    CHECK_THROWS_WITH(metadata.get<uint32_t>("negative"), has_text("-7, which is out of range"));
    CHECK_THROWS_WITH(metadata.get<uint32_t>("large"), has_text("out of range"));
    CHECK_THROWS_WITH(metadata.find<uint32_t>("epsilon"), has_text("f32, but must be an integer"));
    CHECK_THROWS_WITH(metadata.get<float>("numbers"), has_text("f32[2], but must be a number"));
    CHECK_THROWS_WITH(metadata.get_strings("numbers"), has_text("an array of strings"));
}

TEST_CASE_METHOD(Scratch, "tensors outlive their model, mapped or not") {
    const bool map = GENERATE(true, false);
    GgufBytes gguf = sample();
    gguf.version = GENERATE(2, 3);
    const Tensor matrix = tensor_named(load(gguf.file(), {.map = map}), "matrix");
    CHECK(values_of(matrix) == std::vector<float>{4, 5, 6, 7});
    REQUIRE((matrix.mapping != nullptr) == map);
    if (map) {
        CHECK(std::memcmp(matrix.mapping, stored_bytes(matrix).data(), 16) == 0);
    }
    std::array<std::byte, 8> row{};
    CHECK_THROWS_WITH(matrix.read(16, row), has_text("beyond the end"));
}

TEST_CASE_METHOD(Scratch, "version 1 has narrow counts, and may count a NUL into its strings") {
    const std::string nul(GENERATE(0, 1), '\0');
    const auto string = [&](const std::string &text) {
        return bytes_of<uint32_t>(text.size() + nul.size()) + text + nul;
    };
    const std::string header = "GGUF" + bytes_of(1) + bytes_of(1) + bytes_of(1) + string("words") +
                               bytes_of(9) + bytes_of(8) + bytes_of(2) + string("") + string("b") +
                               string("w") + bytes_of(1) + bytes_of(2) + bytes_of(0) +
                               bytes_of<uint64_t>(0);
    const std::string bytes = GgufBytes::padded(header) + f32_bytes({1, 2});
    keep_fuzz_seed("gguf", bytes);
    const Model model = load(bytes);
    CHECK_THAT(model.summary(), has_text("gguf v1; to convert"));
    CHECK(model.metadata.get_strings("words")[0].empty());
    CHECK(std::string(model.metadata.get_strings("words")[1]) == "b");
    CHECK(values_of(tensor_named(model, "w")) == std::vector<float>{1, 2});
}

TEST_CASE_METHOD(Scratch, "a split model loads as one, from whichever part is named") {
    const Path first = directory / "m-00001-of-00002.gguf";
    const Path second = directory / "m-00002-of-00002.gguf";
    write_file(first, sample().part(0, 2, 3).key("llama.embedding_length", 4, bytes_of(1)).file());
    CHECK_THROWS_WITH(load_model(first), has_text("download m-00002-of-00002.gguf"));

    const auto part = [](uint16_t index, int32_t tensor_count) {
        return GgufBytes().part(index, 2, tensor_count);
    };
    write_file(second, part(1, 3).tensor("last", {1}, {9}).file());
    keep_fuzz_seed("gguf", read_file(first) + read_file(second));
    {
        // Windows lets nobody write the part again while the model is open.
        const Model model = load_model(GENERATE(true, false) ? first : second);
        CHECK(model.container() == "gguf v3 in 2 parts");
        CHECK(model.metadata.get<uint32_t>("llama.embedding_length") == 1);
        CHECK_FALSE(model.metadata.contains("split.count"));
        CHECK(model.tensors.size() == 3);
        CHECK(values_of(tensor_named(model, "last")) == std::vector<float>{9});
    }

    const std::vector<std::pair<std::string, std::string>> strangers = {
        {part(0, 3).tensor("last", {1}, {9}).file(), "does not make it part 2"},
        {part(1, 4).tensor("last", {1}, {9}).file(), "another count of tensors"},
        {part(1, 3).tensor("vector", {1}, {9}).file(), "'vector' is in another part too"},
        {part(1, 3).tensor("blk.0.attn_norm.weight", {2}, {9, 9}).file(), "another width"},
        {part(1, 3).file(), "hold 2 tensors, not 3"},
        {LegacyBytes().file(), "not a GGUF file"},
        {"<html>", "m-00002-of-00002.gguf: this is a web page"},
    };
    for (const auto &[bytes, message] : strangers) {
        write_file(second, bytes);
        CHECK_THROWS_WITH(load_model(first), has_text(message));
    }
}

TEST_CASE_METHOD(Scratch, "a file cut off anywhere is called incomplete") {
    const std::string whole = sample().file();
    for (size_t size = 1; size < whole.size(); ++size) {
        CHECK_THROWS_WITH(load(whole.substr(0, size)), has_text("incomplete"));
    }
    CHECK_THROWS_WITH(load(whole.substr(0, whole.size() - 1)),
                      has_text("bytes of the " + std::to_string(whole.size())));
}

TEST_CASE_METHOD(Scratch, "a damaged byte gives an error or tensors that lie in the file") {
    const std::string whole = sample().file();
    for (size_t position = 0; position < whole.size(); ++position) {
        std::string damaged = whole;
        damaged[position] = '\xff';
        Model model;
        try {
            model = load(damaged);
        } catch (const std::runtime_error &error) {
            CHECK_THAT(error.what(), has_text(path.string()));
        }
        for (const Tensor &tensor : model.tensors) {
            CHECK_NOTHROW(stored_bytes(tensor));
        }
    }
}

TEST_CASE_METHOD(Scratch, "what is wrong with a file is named") {
    constexpr uint64_t huge = uint64_t{1} << 62;
    const std::vector<std::pair<std::string, std::string>> cases = {
        {"", "is empty"},
        {"\n<!DOCTYPE html><html>", "web page"},
        {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"},
        {"PK\x03\x04 and so on", "PyTorch"},
        {"{\"model_type\": 1}", "this is JSON"},
        {"Once upon a time", "not a model in a known format"},
        {bytes_of<uint64_t>(2) + "{}", "name the folder"},
        {GgufBytes{.version = 4}.file(), "version 4"},
        {GgufBytes{.version = 3 << 24}.file(), "big-endian"},
        {"GGUF" + bytes_of(3) + bytes_of(huge) + bytes_of(huge), "tensors, and the limit is"},
        {sample().key("flag", 7, "1").file(), "'flag' occurs twice"},
        {sample().key("odd", 13, "").file(), "unknown type 13"},
        {sample().key("long", 9, bytes_of(10) + bytes_of(huge)).file(), "incomplete or damaged"},
        {sample().key("deep", 9, bytes_of(9) + bytes_of<uint64_t>(1)).file(), "nested arrays"},
        {sample().key("general.alignment", 4, bytes_of(0)).file(), "power of two"},
        {sample().key("split.count", 2, bytes_of<uint16_t>(3)).file(),
         "end in -00001-of-00003.gguf"},
        {sample().part(3, 3, 2).file(), "claims to be part 4 of 3"},
        {sample().record("w", {256}, 15, 0).file(), "'w' has type q8_K"},
        {sample().record("w", {1}, 999, 0).file(), "type 999"},
        {sample().record("w", {33}, BP_TYPE_Q8_0, 0).file(), "cannot have the shape [33]"},
        {sample().record("w", {huge, 4}, BP_TYPE_F32, 0).file(), "cannot have the shape"},
        {sample().record("w", {1}, BP_TYPE_F32, 4).file(), "cannot start at offset 4"},
        {sample().record("w", {8}, BP_TYPE_F32, ~uint64_t{31}).file(), "cannot start at offset"},
        {sample().record("vector", {1}, BP_TYPE_F32, 0).file(), "'vector' occurs twice"},
    };
    for (const auto &[bytes, message] : cases) {
        keep_fuzz_seed("gguf", bytes);
        CHECK_THROWS_WITH(load(bytes), has_text(message) && has_text(path.string()));
    }
    CHECK_THROWS_WITH(load_model(directory / "absent"),
                      has_text(is_windows ? "(Windows error 2)" : "No such file"));
}

TEST_CASE_METHOD(Scratch, "inspect describes a file") {
    write_file(path, sample().file());
    const RunResult result = run_host({"inspect", path.string(), "--json"});
    REQUIRE(result.status == 0);
    CHECK(nlohmann::json::parse(result.out) == nlohmann::json::parse(R"({
        "format": "gguf", "version": 3, "parts": 1, "architecture": "llama",
        "tensors": [{"name": "vector", "type": "f32", "shape": [3], "bytes": 12},
                    {"name": "matrix", "type": "f32", "shape": [2, 2], "bytes": 16}],
        "metadata": {"general.architecture": "llama", "small": 200, "negative": -7,
                     "large": 1099511627776, "epsilon": 1e-5, "flag": true,
                     "numbers": [1.5, -2], "words": ["", "b"]}})"));
    CHECK_THAT(run_host({"inspect", path.string()}).out, has_text("gguf v3, 2 tensors"));

    write_file(path, "");
    const RunResult failure = run_host({"inspect", path.string()});
    CHECK(failure.status == 1);
    CHECK(failure.out.empty());
    CHECK_THAT(failure.err, has_text("is empty"));
}

TEST_CASE_METHOD(Scratch, "inspect describes a file with types that cannot be run") {
    GgufBytes gguf = sample().record("grid", {256, 1}, 15, 0).record("future", {7}, 999, 0);
    gguf.data.resize(292);
    write_file(path, gguf.file());
    const RunResult result = run_host({"inspect", path.string(), "--json"});
    REQUIRE(result.status == 0);
    const nlohmann::json tensors = nlohmann::json::parse(result.out).at("tensors");
    CHECK(tensors.at(2) ==
          nlohmann::json::parse(
              R"({"name": "grid", "type": "q8_K", "shape": [256, 1], "bytes": 292})"));
    CHECK(
        tensors.at(3) ==
        nlohmann::json::parse(R"({"name": "future", "type": "999", "shape": [7], "bytes": null})"));
    CHECK_THAT(result.err, has_text("cannot be run: type q8_K") && has_text("type 999"));
    CHECK_THROWS_WITH(load_model(path), has_text("'grid' has type q8_K"));
}

TEST_CASE("files that llama.cpp wrote open") {
    SKIP_WITHOUT_TEST_DATA();
    const Model model = load_model(data_path("models/stories260K-f32.gguf"));
    CHECK(model.tensors.size() == 48);
    CHECK(model.metadata.get<uint32_t>("llama.attention.head_count_kv") == 4);
    CHECK(tensor_named(model, "blk.4.ffn_down.weight").shape == std::vector<uint64_t>{172, 64});
    CHECK(values_of(tensor_named(model, "output.weight")) ==
          values_of(tensor_named(model, "token_embd.weight")));

    const Model older = load_model(data_path("models/stories260K-gguf2-q5_1.gguf"));
    CHECK(older.version == 2);
    CHECK(tensor_named(older, "output.weight").type == BP_TYPE_Q8_0);
}

} // namespace backplane::test
