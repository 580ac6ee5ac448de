#include <cmath>
#include <random>

#include <fmt/core.h>

#include "encode.hpp"
#include "model_files.hpp"
#include "quantizer.hpp"

namespace backplane::test {
namespace {

using Shape = std::vector<uint64_t>;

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

std::string encoded(bp_type type, const std::vector<float> &values) {
    std::string bytes(bp_row_bytes(type, values.size()), '\0');
    REQUIRE(encode(type, values, std::as_writable_bytes(std::span(bytes)).data()));
    return bytes;
}

// Both sides are root mean squares.
double relative_error(bp_type type, const std::vector<float> &values) {
    std::vector<float> decoded(values.size());
    bp_decode(type, encoded(type, values).data(), values.size(), decoded.data());
    double errors = 0;
    double squares = 0;
    for (size_t i = 0; i < values.size(); ++i) {
        errors += std::pow(decoded[i] - values[i], 2);
        squares += std::pow(values[i], 2);
    }
    return std::sqrt(errors / squares);
}

struct Files {
    TemporaryDirectory directory;
    Path input = directory / "in.gguf";
    Path output = directory / "out.gguf";
    int result_count = 0;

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

    Model quantized(const QuantizeOptions &options) {
        // A new file each time, since Windows cannot replace one that an earlier result holds open.
        output = directory / fmt::format("result-{}.gguf", ++result_count);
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
    CHECK(first_bytes(BP_TYPE_Q4_1, 20) == "333860c440d962fb952eb751da730c953ec851ea");
    CHECK(first_bytes(BP_TYPE_Q5_0, 22) == "60342a955aa97081c5d5094a5e91a2d6172b5b6fa3b4");
    CHECK(first_bytes(BP_TYPE_Q5_1, 24) == "113460c42ab55aa980a2d5f72a4c7f91c4e6193b6e80b3d5");
    CHECK(first_bytes(BP_TYPE_F16, 8) == "60c4003440c2003e");
    CHECK(hex(encoded(BP_TYPE_BF16, {1.00390625f, 1.01171875f, -0.1f, 3e38f})) ==
          "803f823fcdbd627f");
}

TEST_CASE("K-quants lose no more than llama.cpp's") {
    // Bell-shaped, in groups of three widths, with outliers.
    std::minstd_rand random(1);
    std::vector<float> values(size_t{256} * 64);
    for (size_t i = 0; i < values.size(); ++i) {
        int sum = 0;
        for (int draw = 0; draw < 4; ++draw) {
            sum += static_cast<int>(random() % 2001) - 1000;
        }
        values[i] = static_cast<float>(sum) / 32768 *
                    static_cast<float>((1 + i / 32 % 3) * (i % 97 == 0 ? 4 : 1));
    }
    // The bounds are what its quantize_row_q4_K_ref and the like make of these values.
    CHECK(relative_error(BP_TYPE_Q2_K, values) <= 0.30235);
    CHECK(relative_error(BP_TYPE_Q3_K, values) <= 0.16026);
    CHECK(relative_error(BP_TYPE_IQ4_XS, values) <= 0.08098);
    CHECK(relative_error(BP_TYPE_IQ4_NL, values) <= 0.08015);
    CHECK(relative_error(BP_TYPE_Q4_K, values) <= 0.07345);
    CHECK(relative_error(BP_TYPE_Q5_K, values) <= 0.03765);
    CHECK(relative_error(BP_TYPE_Q6_K, values) <= 0.01887);
}

TEST_CASE("K-quants hold blocks that are flat, of one sign, tiny or huge") {
    // Evenly spread values are off by up to a fifteenth of their size on an even grid of 16 levels,
    // and by a third on one of 4. The widest step of IQ4 is 1.5 times an even grid's.
    const auto [type, bound] = GENERATE(table<bp_type, double>({{BP_TYPE_Q2_K, 1.0 / 3},
                                                                {BP_TYPE_Q3_K, 1.0 / 7},
                                                                {BP_TYPE_Q4_K, 0.07},
                                                                {BP_TYPE_Q5_K, 0.07},
                                                                {BP_TYPE_Q6_K, 0.07},
                                                                {BP_TYPE_IQ4_XS, 0.1},
                                                                {BP_TYPE_IQ4_NL, 0.1}}));
    const auto [scale, offset] = GENERATE(table<float, float>(
        {{0.f, 3.f}, {0.f, -3.f}, {1.f, 5.f}, {1.f, -5.f}, {1e-5f, 0.f}, {1e5f, 0.f}}));
    std::vector<float> values = weights(256);
    for (float &value : values) {
        value = scale * value + offset;
    }
    CAPTURE(type, scale, offset);
    CHECK(relative_error(type, values) < bound);

    values.assign(256, 0);
    std::vector<float> decoded(256, 1);
    bp_decode(type, encoded(type, values).data(), 256, decoded.data());
    CHECK(decoded == values);
}

TEST_CASE_METHOD(Files, "the mixtures spend more bits where llama.cpp's do") {
    GgufBytes gguf;
    gguf.key("general.architecture", 8, gguf_string("x")).key("x.block_count", 4, bytes_of(16));
    const std::vector<std::array<std::string, 3>> cases = {
        {"output.weight", "q6_K", "q6_K"},
        {"token_embd.weight", "q4_K", "q5_K"},
        {"blk.1.attn_v.weight", "q6_K", "q6_K"},
        {"blk.2.attn_v.weight", "q4_K", "q5_K"},
        {"blk.4.attn_qkv.weight", "q6_K", "q6_K"},
        {"blk.14.ffn_down_exps.weight", "q6_K", "q6_K"},
        {"blk.14.ffn_up_exps.weight", "q4_K", "q5_K"},
        {"blk.14.ffn_up_exps.bias", "f32", "f32"},
        {"blk.14.ffn_gate_inp.weight", "f32", "f32"},
        {"narrow", "q5_0", "q5_1"},
    };
    for (const auto &[name, in_q4, in_q5] : cases) {
        gguf.tensor(name, name == "narrow" ? Shape{32, 32} : Shape{256, 2, 2}, weights(1024));
    }
    write_file(input, gguf.record("trained", {32, 2}, BP_TYPE_MXFP4, 0).file());

    const Model q4 = quantized({BP_TYPE_Q4_K});
    const Model q5 = quantized({BP_TYPE_Q5_K});
    for (const auto &[name, in_q4, in_q5] : cases) {
        CHECK(bp_traits(tensor_named(q4, name).type).name == in_q4);
        CHECK(bp_traits(tensor_named(q5, name).type).name == in_q5);
    }
    CHECK(tensor_named(q4, "trained").type == BP_TYPE_MXFP4);
    CHECK(q4.metadata.get<uint32_t>("general.file_type") == 15);
    const Tensor &experts = tensor_named(q4, "blk.14.ffn_up_exps.weight");
    CHECK(experts.shape == Shape{256, 2, 2});
    CHECK(stored_bytes(experts) == encoded(BP_TYPE_Q4_K, weights(1024)));
}

TEST_CASE_METHOD(Files, "so do the mixtures of 2 to 4 bits") {
    GgufBytes gguf;
    gguf.key("general.architecture", 8, gguf_string("x"))
        .key("x.block_count", 4, bytes_of(16))
        .key("x.attention.head_count", 4, bytes_of(8))
        .key("x.attention.head_count_kv", 4, bytes_of(2));
    const std::array<std::string, 4> recipes = {"Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_S"};
    const std::array<uint32_t, 4> file_types = {10, 12, 30, 14};
    const std::map<std::string, std::array<std::string, 4>> cases = {
        {"output.weight", {"q6_K", "q6_K", "q6_K", "q6_K"}},
        {"token_embd.weight", {"q2_K", "q3_K", "iq4_xs", "q4_K"}},
        {"blk.1.attn_v.weight", {"q4_K", "q5_K", "q5_K", "q5_K"}},
        {"blk.4.attn_v.weight", {"q4_K", "q4_K", "q5_K", "q4_K"}},
        {"blk.4.attn_output.weight", {"q3_K", "q4_K", "iq4_xs", "q4_K"}},
        {"blk.0.ffn_down.weight", {"q3_K", "q5_K", "q5_K", "q5_K"}},
        {"blk.1.ffn_down.weight", {"q3_K", "q4_K", "q5_K", "q5_K"}},
        {"blk.15.ffn_down.weight", {"q3_K", "q4_K", "iq4_xs", "q4_K"}},
        {"narrow", {"q4_0", "q4_0", "iq4_nl", "q5_0"}},
    };
    for (const auto &[name, types] : cases) {
        gguf.tensor(name, name == "narrow" ? Shape{32, 16} : Shape{256, 2}, weights(512));
    }
    write_file(input, gguf.file());

    const size_t index = GENERATE(0, 1, 2, 3);
    REQUIRE(run_host({"quantize", input, output, recipes[index]}).status == 0);
    const Model model = load_model(output);
    CHECK(model.metadata.get<uint32_t>("general.file_type") == file_types[index]);
    for (const auto &[name, types] : cases) {
        CAPTURE(recipes[index], name);
        CHECK(tensor_named(model, name).type_name() == types[index]);
    }
}

TEST_CASE_METHOD(Files, "a copy keeps every tensor as it is") {
    quantized({BP_TYPE_Q4_1});
    std::filesystem::rename(output, input);
    const Model copy = quantized({.type = std::nullopt});
    CHECK(read_file(output) == read_file(input));
    CHECK(tensor_named(copy, "blocks").type == BP_TYPE_Q4_1);
}

TEST_CASE_METHOD(Files, "no part of the input can be the output") {
    const Path second = directory / "in.gguf.1";
    write_file(input, LegacyBytes{.width = 4}.file());
    write_file(second, read_file(input));
    CHECK_THROWS_WITH(quantize(load_model(input), second, {}), has_text("a part of it"));
    CHECK_THROWS_WITH(quantize({.path = directory.path()}, second, {}), has_text("a part of it"));
    CHECK(read_file(second) == read_file(input));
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

TEST_CASE_METHOD(Files, "a tensor too small for scales of 16 bits keeps its weights") {
    const bp_type type = GENERATE(as<bp_type>(), BP_TYPE_F16, BP_TYPE_Q8_0, BP_TYPE_Q4_0);
    std::vector<float> tiny = weights(64);
    std::ranges::for_each(tiny, [](float &weight) { weight *= 0x1p-22f; });
    std::vector<float> mixed = tiny;
    mixed.back() = 1;
    write_file(input, GgufBytes()
                          .tensor("tiny", {32, 2}, tiny)
                          .tensor("mixed", {32, 2}, mixed)
                          .tensor("zeros", {32, 2}, std::vector<float>(64))
                          .file());
    const Model model = quantized({.type = type});
    CHECK(values_of(tensor_named(model, "tiny")) == tiny); // BF16 holds these exactly.
    CHECK(tensor_named(model, "mixed").type == type);
    CHECK(tensor_named(model, "zeros").type == type);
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
    CHECK_THROWS_WITH(quantize(load_model(input), output, {BP_TYPE_Q8_0}),
                      has_text("tensor 'bad'"));
    CHECK(read_file(output) == "older");
    CHECK(std::distance(std::filesystem::directory_iterator(directory.path()), {}) == 2);
}

TEST_CASE_METHOD(Files, "the quantize command") {
    const RunResult result = run_host({"quantize", input, output, "Q8_0"});
    REQUIRE(result.status == 0);
    CHECK(result.err.empty());
    CHECK(tensor_named(load_model(output), "blocks").type == BP_TYPE_Q8_0);

    CHECK_THAT(run_host({"quantize", input, output, "q4_k"}).out, has_text("out.gguf: q4_k_m, "));

    const RunResult unknown_type = run_host({"quantize", input, output, "Q3"});
    CHECK(unknown_type.status == 2);
    CHECK_THAT(unknown_type.err, has_text("'Q3'") && has_text("Q4_0"));

    const RunResult in_place = run_host({"quantize", input, input, "f16"});
    CHECK(in_place.status == 1);
    CHECK_THAT(in_place.err, has_text("this is the input"));
}

} // namespace backplane::test
