// Quantized matrices against what their own libraries make of the same bytes, which
// record_quantized.py recorded.
#include <bit>
#include <future>
#include <numeric>
#include <random>

#include <nlohmann/json.hpp>

#include "backplane/graph.h"
#include "huggingface/folder.hpp"
#include "model_files.hpp"
#include "packed_folder.hpp"
#include "quantizer.hpp"
#include "tensor_views.hpp"

namespace backplane::test {
namespace {

const nlohmann::json &quantized_cases() {
    static const auto cases = nlohmann::json::parse(read_file(BACKPLANE_QUANTIZED));
    return cases;
}

std::string seeded_bytes(const nlohmann::json &spec) {
    const std::string dtype = spec.at("dtype");
    const size_t size = std::stoul(dtype.substr(dtype.find_first_of("12368"))) / 8;
    const std::vector<size_t> shape = spec.at("shape");
    const size_t count = std::reduce(shape.begin(), shape.end(), size_t{1}, std::multiplies<>());
    const uint64_t mask = spec.value("mask", 0U);
    const uint64_t bits = spec.value("bits", 0U);
    const auto values = spec.value("values", std::vector<uint64_t>());
    std::minstd_rand random(1);
    std::string bytes;
    for (size_t i = 0; i < count; ++i) {
        const uint64_t number = random();
        bytes += bytes_of(values.empty() ? ((number ^ number << 1) & mask) | bits : values.at(i))
                     .substr(0, size);
    }
    return bytes;
}

// Holds a folder whose only layer has only the matrix of a recorded case, after `changes` to it.
struct QuantizedFolder {
    explicit QuantizedFolder(const std::string &name, const std::string &changes = "{}") {
        nlohmann::json recorded = quantized_cases().at(name);
        recorded.merge_patch(nlohmann::json::parse(changes));
        auto config = nlohmann::json::parse(R"({"model_type": "llama", "hidden_size": 2,
            "num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": true})");
        config["quantization_config"] = recorded.at("config");
        write_file(directory / "config.json", config.dump());
        write_file(directory / "tokenizer.json",
                   R"({"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": {"a": 0}}})");

        auto header = nlohmann::json::parse(
            R"({"embed_tokens.weight": {"dtype": "F16", "shape": [1, 2], "data_offsets": [0, 4]}})");
        std::string data(4, '\0');
        for (const auto &entry : recorded.at("tensors").items()) {
            const size_t begin = data.size();
            data += seeded_bytes(entry.value());
            header["model.layers.0.mlp.up_proj." + entry.key()] = {
                {"dtype", entry.value().at("dtype")},
                {"shape", entry.value().at("shape")},
                {"data_offsets", {begin, data.size()}}};
        }
        write_file(directory / "model.safetensors", gguf_string(header.dump()) + data);
        keep_fuzz_seed_of_folder(directory.path());
    }

    Tensor matrix() const {
        return tensor_named(load_model(directory.path()), "blk.0.ffn_up.weight");
    }

    TemporaryDirectory directory;
};

uint64_t checksum_of(const Tensor &matrix) {
    uint64_t sum = 0;
    for (const float weight : values_of(matrix)) {
        sum = (sum * 1000003 + (weight == 0 ? 0 : std::bit_cast<uint32_t>(weight))) % 4294967291;
    }
    return sum;
}

} // namespace

TEST_CASE("a quantized folder has exactly the weights that its own library gives") {
    for (const auto &entry : quantized_cases().items()) {
        CAPTURE(entry.key());
        const QuantizedFolder folder(entry.key());
        const Tensor matrix = folder.matrix();
        CHECK(matrix.shape == std::vector<uint64_t>{entry.value().at("columns"), 544});
        CHECK(matrix.type_name() == entry.value().at("type").get<std::string>());
        CHECK(checksum_of(matrix) == entry.value().at("checksum"));
    }
}

TEST_CASE("threads get the same rows of a quantized matrix, in any runs") {
    const QuantizedFolder folder("awq");
    const Tensor matrix = folder.matrix();
    const std::string whole = stored_bytes(matrix);
    const auto read_in_runs = [&](size_t rows) {
        std::string bytes(whole.size(), '\0');
        const size_t step = rows * whole.size() / matrix.shape[1];
        for (size_t begin = 0; begin < bytes.size(); begin += step) {
            const size_t size = std::min(step, bytes.size() - begin);
            matrix.read(begin, std::as_writable_bytes(std::span(bytes).subspan(begin, size)));
        }
        return bytes;
    };
    auto other = std::async(std::launch::async, read_in_runs, 7);
    CHECK((read_in_runs(100) == whole));
    CHECK((other.get() == whole));
}

TEST_CASE("the heads among a quantized matrix's columns can be reordered") {
    const QuantizedFolder folder("packed");
    const Tensor matrix = folder.matrix();
    const auto swap_halves = [](uint64_t column) { return (column + 64) % 128; };
    CHECK((values_of(picked_columns(matrix, 128, swap_halves)) ==
           values_of(picked_columns(widened_to_f32(matrix), 128, swap_halves))));
    CHECK_THROWS_WITH(picked_columns(matrix, 128, [](uint64_t column) { return column ^ 16; }),
                      has_text("blocks that can be moved whole"));
}

TEST_CASE("a long block gives way to short ones where heads cut it") {
    for (const char *name : {"awq_128", "fp8_by_block", "modelopt_nvfp4"}) {
        CAPTURE(name);
        const QuantizedFolder folder(name);
        const Tensor matrix = folder.matrix();
        const auto swap_heads = [](uint64_t column) { return column ^ 64; };
        CHECK((values_of(picked_columns(matrix, matrix.shape[0], swap_heads)) ==
               values_of(picked_columns(widened_to_f32(matrix), matrix.shape[0], swap_heads))));
    }
}

TEST_CASE("a matrix tells whether it was made for FP8 activations, and has a scale for each row") {
    constexpr uint32_t made_for = BP_WEIGHT_FP8_ACTIVATIONS;
    constexpr uint32_t by_row = BP_WEIGHT_ROW_SCALES;
    const std::string inputs =
        R"({"config": {"config_groups": {"0": {"input_activations": {"type": "float", "num_bits": 8}}}}})";
    const std::tuple<std::string, std::string, uint32_t> cases[] = {
        {"compressed_fp8_by_channel", "{}", by_row},
        {"compressed_fp8_by_channel", inputs, made_for | by_row},
        {"compressed_fp8_by_block", inputs, made_for},
        {"modelopt_fp8", "{}", made_for | by_row},
        {"fp8_by_small_block", "{}", 0},
    };
    for (const auto &[name, changes, hints] : cases) {
        CAPTURE(name, changes);
        const QuantizedFolder folder(name, changes);
        CHECK(alternate_rows(folder.matrix(), 8, 0).hints == hints);
    }
}

TEST_CASE("a copy of a quantized folder has the same weights in GGUF's types, or is refused") {
    const std::pair<std::string, std::string> cases[] = {
        {"awq", "q5_0"}, {"awq_128", "q5_0"}, {"gptq_128", "q4_0"}};
    for (const auto &[name, type] : cases) {
        const QuantizedFolder folder(name);
        quantize(load_model(folder.directory.path()), folder.directory / "copy.gguf",
                 {.type = std::nullopt});
        const Tensor copy =
            tensor_named(load_model(folder.directory / "copy.gguf"), "blk.0.ffn_up.weight");
        CHECK(copy.type_name() == type);
        CHECK(checksum_of(copy) == quantized_cases().at(name).at("checksum"));
    }
    const QuantizedFolder folder("modelopt_fp8");
    CHECK_THROWS_WITH(quantize(load_model(folder.directory.path()), folder.directory / "copy.gguf",
                               {.type = std::nullopt}),
                      has_text("ffn_up") && has_text("name a type such as Q8_0"));
}

TEST_CASE("the scales of activations are left to the backends") {
    const QuantizedFolder folder(
        "bytes", R"({"tensors": {"input_scale": {"dtype": "BF16", "shape": [1]}}})");
    CHECK(checksum_of(folder.matrix()) == quantized_cases().at("bytes").at("checksum"));
}

TEST_CASE("a quantization that no type holds exactly is refused by its config.json alone") {
    const auto weights = [](const std::string &setting) {
        return R"({"config_groups": {"0": {"weights": {)" + setting + "}}}}";
    };
    const std::vector<std::array<std::string, 3>> cases = {
        {"awq", R"({"quant_method": "hqq"})", "quant_method' is 'hqq'"},
        {"fp8_by_block", R"({"fmt": "e5m2"})", "'e5m2'"},
        {"modelopt_nvfp4", R"({"quant_algo": "NVFP4_AWQ"})", "'NVFP4_AWQ'"},
        {"awq", R"({"version": "gemv"})", "'gemv'"},
        {"awq", R"({"bits": 8})", "bits' is"},
        {"gptq", R"({"bits": 3})", "bits' is"},
        {"gptq", R"({"group_size": 16})", "group_size"},
        {"gptq", R"({"desc_act": true})", "desc_act"},
        {"gptq", R"({"checkpoint_format": "marlin"})", "'marlin'"},
        {"gptq_8_bits", R"({"sym": false})", "sym' is"},
        {"packed", R"({"format": "marlin-24"})", "'marlin-24'"},
        {"compressed_nvfp4", weights(R"("symmetric": false)"), "symmetric"},
        {"packed", R"({"transform_config": {"config_groups": {}}})", "transform_config"},
        {"packed", R"({"sparsity_config": {"format": "sparse-24-bitmask"}})", "sparse-24-bitmask"},
        {"packed", weights(R"("actorder": "group")"), "actorder"},
        {"packed", weights(R"("strategy": "block")"), "'block'"},
    };
    for (const auto &[name, changes, message] : cases) {
        const QuantizedFolder folder(name, R"({"config": )" + changes + "}");
        CHECK_THROWS_WITH(huggingface::check_folder_config(folder.directory / "config.json"),
                          has_text(message));
        CHECK_THROWS_WITH(folder.matrix(), has_text(message));
    }
}

TEST_CASE("a quantized matrix that cannot be read exactly is named") {
    const std::vector<std::array<std::string, 3>> cases = {
        {"gptq", R"({"g_idx": {"values": null, "mask": 3}})", "in the order of the activations"},
        {"gptq", R"({"scales": null})", "lacks its scales"},
        {"fp8_by_block", R"({"weight_scale_inv": null})", "lacks its scales"},
        {"fp8_by_block", R"({"weight_scale_inv": {"shape": [7, 1]}})", "a grid over a matrix"},
        {"modelopt_nvfp4", R"({"weight_scale_2": null})", "lacks its global scale"},
        {"modelopt_nvfp4", R"({"weight_scale_2": {"shape": [2]}})", "one number for each matrix"},
        {"modelopt_nvfp4", R"({"weight": {"shape": [544, 64]}})", "with 8 bytes for each"},
        {"gptq", R"({"qzeros": {"shape": [4, 34]}})", "quants of 2 bits"},
        {"gptq", R"({"qweight": {"shape": [16, 8]}})", "must be [16, 544]"},
        {"gptq_8_bits", R"({"qzeros": {"mask": 255}})", "zero points beside 8 bits"},
        {"awq", R"({"scales": {"shape": [8, 544]}})", "128 columns in 8 groups"},
        {"packed", R"({"weight_scale": {"dtype": "F32"}})", "is F32"},
        {"packed", R"({"weight_scale": {"bits": 12288}})", "beyond the range of F16"},
        {"packed", R"({"weight_scale": {"bits": 20480}})", "beyond the range of F16"},
    };
    for (const auto &[name, changes, message] : cases) {
        const QuantizedFolder folder(name, R"({"tensors": )" + changes + "}");
        CHECK_THROWS_WITH(stored_bytes(folder.matrix()), has_text("up_proj") && has_text(message));
    }
}

} // namespace backplane::test
