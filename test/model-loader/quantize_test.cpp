#include <cmath>

#include <fmt/core.h>

#include "model_files.hpp"
#include "quantizer.hpp"

namespace backplane::test {
namespace {

// Every block of 32 is the same.
std::vector<float> weights(size_t count) {
    std::vector<float> values;
    values.reserve(count);
    for (size_t i = 0; i < count; ++i) {
        values.push_back(static_cast<float>(static_cast<int>(i % 32 * 37 % 64) - 35) / 8);
    }
    return values;
}

std::string hex(const std::string &bytes) {
    std::string text;
    for (const char byte : bytes) {
        text += fmt::format("{:02x}", static_cast<uint8_t>(byte));
    }
    return text;
}

struct Files {
    TemporaryDirectory directory;
    std::filesystem::path input = directory / "in.gguf";
    std::filesystem::path output = directory / "out.gguf";

    Files() {
        write_file(input, GgufBytes()
                              .key("tokenizer.chat_template", 8, gguf_string("{{ messages }}"))
                              .key("short", 9, bytes_of(3) + bytes_of<uint64_t>(1) + "ab")
                              .tensor("token_embd.weight", {32, 2}, weights(64))
                              .tensor("norm", {32}, weights(32))
                              .tensor("blocks", {32, 2}, weights(64))
                              .tensor("ragged", {5, 3}, weights(15))
                              .file());
    }

    Model quantized(const QuantizeOptions &options) const {
        quantize(load_model(input), output, options);
        return load_model(output);
    }
};

} // namespace

TEST_CASE_METHOD(Files, "blocks equal those of the gguf Python package") {
    const auto first_bytes = [&](bp_type type, size_t count) {
        return hex(stored_bytes(tensor_named(quantized({type}), "blocks")).substr(0, count));
    };
    CHECK(first_bytes(BP_TYPE_Q8_0, 34) ==
          "69288107a52cca50ee8c12b036d45bf9971dbb41df6604a228c64cea880fad33d157");
    CHECK(first_bytes(BP_TYPE_Q4_0, 18) == "603840c862eb852db741d9730b953eb851da");
    CHECK(first_bytes(BP_TYPE_F16, 8) == "60c4003440c2003e");
}

TEST_CASE_METHOD(Files, "each tensor gets the type that suits it, and metadata carries over") {
    const Model model = quantized({BP_TYPE_Q4_0});
    CHECK(tensor_named(model, "blocks").type == BP_TYPE_Q4_0);
    CHECK(tensor_named(model, "token_embd.weight").type == BP_TYPE_Q8_0);
    CHECK(tensor_named(model, "norm").type == BP_TYPE_F32);
    CHECK(tensor_named(model, "ragged").type == BP_TYPE_F16);
    CHECK(values_of(tensor_named(model, "ragged")) == weights(15));
    CHECK(model.metadata.get<uint32_t>("general.file_type") == 2);
    CHECK(std::filesystem::file_size(output) % 32 == 0);

    const Model original = load_model(input);
    for (const auto &entry : original.metadata.entries()) {
        const Value *value = model.metadata.find_value(entry.key);
        CHECK((value && *value == entry.value));
    }
    CHECK(quantized({.type = BP_TYPE_Q4_0, .pure = true}).tensors[0].type == BP_TYPE_Q4_0);
}

TEST_CASE_METHOD(Files, "threads put every run of a large tensor in its place") {
    std::vector<float> values(size_t{96} * 9000);
    for (size_t i = 0; i < values.size(); ++i) {
        values[i] = static_cast<float>(i % 2039); // exact in f16
    }
    write_file(input, GgufBytes().tensor("large", {96, 9000}, values).file());
    CHECK((values_of(quantized({.type = BP_TYPE_F16, .threads = 3}).tensors[0]) == values));
}

TEST_CASE_METHOD(Files, "a failure leaves the output as it was") {
    std::vector<float> values = weights(64);
    values[40] = GENERATE(NAN, INFINITY, 1e30f);
    write_file(input, GgufBytes().tensor("bad", {32, 2}, values).file());
    write_file(output, "older");
    CHECK_THROWS_WITH(quantized({BP_TYPE_Q8_0}), has_text("tensor 'bad'"));
    CHECK(read_file(output) == "older");
    CHECK(std::distance(std::filesystem::directory_iterator(directory.path()), {}) == 2);
}

TEST_CASE_METHOD(Files, "the quantize command") {
    const RunResult result = run_host({"quantize", input, output, "Q8_0"});
    REQUIRE(result.status == 0);
    CHECK(result.err.empty());
    CHECK(tensor_named(load_model(output), "blocks").type == BP_TYPE_Q8_0);

    const RunResult unknown_type = run_host({"quantize", input, output, "Q3"});
    CHECK(unknown_type.status == 2);
    CHECK_THAT(unknown_type.err, has_text("'Q3'") && has_text("Q4_0"));

    const RunResult in_place = run_host({"quantize", input, input, "f16"});
    CHECK(in_place.status == 1);
    CHECK_THAT(in_place.err, has_text("this is the input"));
}

} // namespace backplane::test
