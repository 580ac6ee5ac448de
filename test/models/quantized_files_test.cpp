// GGUF files whose quantizer took factors out of their matrices, or rotated them. Each must predict
// what the seeded model that it was made from does.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "backplane/decode.h"
#include "engine.hpp"
#include "random_blocks.hpp"
#include "reopened_models.hpp"
#include "seeded_model.hpp"
#include "tensor_views.hpp"
#include "test_devices.hpp"
#include "testing.hpp"
#include "tiny_model.hpp"

namespace backplane::test {
namespace {

constexpr uint32_t rotation_size = 32;

struct QuantizedFiles : ReopenedModels {
    std::vector<float> logits(const Model &model) const {
        const std::vector<int32_t> prompt = {66, 97, 99, 107, 112, 108, 97, 110, 101};
        Engine engine(model, cpu(), {.context = 128, .threads = 1});
        const auto all = engine.prefill(0, prompt, Logits::all).logits();
        return {all.begin(), all.end()};
    }
};

std::vector<float> weights_in(const Tensor &tensor) {
    std::vector<float> weights(tensor.element_count());
    widened_to_f32(tensor).read(0, std::as_writable_bytes(std::span(weights)));
    return weights;
}

float sign_of_column(uint64_t column, uint64_t width) {
    return (column * column + width) % 7 < 3 ? -1 : 1;
}

// Each row w becomes H (signs * w), by the definition of H.
Tensor rotated_matrix(const Tensor &matrix) {
    const std::vector<float> plain = weights_in(matrix);
    std::vector<float> rotated(plain.size());
    for (size_t at = 0; at < plain.size(); ++at) {
        for (size_t j = 0; j < rotation_size; ++j) {
            const size_t from = at - at % rotation_size + j;
            const float entry = std::popcount(at % rotation_size & j) % 2 ? -1 : 1;
            rotated[at] += entry / std::sqrt(float{rotation_size}) * plain[from] *
                           sign_of_column(from % matrix.shape[0], matrix.shape[0]);
        }
    }
    Tensor result = make_vector(matrix.name, rotated);
    result.shape = matrix.shape;
    return result;
}

// Rotates all matrices but the routers' and the convolutions'.
Model rotated_model(Model model) {
    StringList names;
    StringList tables;
    std::vector<int32_t> widths;
    std::vector<int32_t> signs;
    for (Tensor &tensor : model.tensors) {
        const auto width = static_cast<int32_t>(tensor.shape[0]);
        if (tensor.shape.size() < 2 || width % rotation_size != 0 ||
            tensor.name.find("gate_inp") != std::string::npos) {
            continue;
        }
        if (tensor.name.ends_with("ssm_out.weight")) { // Its 6 heads go back into 2 groups.
            tensor = picked_columns(tensor, width, [](uint64_t column) {
                const uint64_t head = column / 32;
                return (head % 3 * 2 + head / 3) * 32 + column % 32;
            });
            model.metadata.set("prism.hadamard.gdn_v_grouped", true);
        }
        tensor = rotated_matrix(tensor);
        (tensor.name == "token_embd.weight" ? tables : names).push_back(tensor.name);
        if (std::ranges::count(widths, width) == 0) {
            widths.push_back(width);
            for (int32_t column = 0; column < width; ++column) {
                signs.push_back(static_cast<int32_t>(sign_of_column(column, width)));
            }
        }
    }
    model.metadata.set("prism.hadamard.version", 1U);
    model.metadata.set("prism.hadamard.transform", "normalized-sylvester-walsh-hadamard");
    model.metadata.set("prism.hadamard.axis", "input-last-dimension");
    model.metadata.set("prism.hadamard.block_size", rotation_size);
    model.metadata.set("prism.hadamard.sign_mode", "explicit");
    model.metadata.set("prism.hadamard.sign_widths", widths);
    model.metadata.set("prism.hadamard.sign_values", signs);
    model.metadata.set("prism.hadamard.weight_names", names);
    model.metadata.set("prism.hadamard.inverse_weight_names", tables);
    return model;
}

TEST_CASE_METHOD(QuantizedFiles, "a rotated model predicts what the plain one does") {
    for (const std::string name : {"qwen3_5", "qwen3_moe", "gemma3", "phi3"}) {
        CAPTURE(name);
        const Model plain = seeded_case(name);
        CHECK_THAT(logits(reopened(rotated_model(plain))),
                   Catch::Matchers::Approx(logits(plain)).margin(5e-3));
    }
}

TEST_CASE_METHOD(QuantizedFiles, "a rotated matrix stays rotated where the loader splits it") {
    const Model plain = seeded_case("qwen3");
    Model joined = plain;
    std::vector<Tensor> parts;
    for (const std::string name :
         {"blk.0.attn_q.weight", "blk.0.attn_k.weight", "blk.0.attn_v.weight"}) {
        parts.push_back(*plain.find_tensor(name));
        std::erase_if(joined.tensors, [&](const Tensor &tensor) { return tensor.name == name; });
    }
    joined.tensors.push_back(concatenated(parts));
    joined.tensors.back().name = "blk.0.attn_qkv.weight";
    CHECK_THAT(logits(reopened(rotated_model(joined))),
               Catch::Matchers::Approx(logits(plain)).margin(5e-3));
}

TEST_CASE_METHOD(QuantizedFiles, "a transform that is not known is refused by name") {
    const Model rotated = rotated_model(seeded_case("qwen3"));
    const std::tuple<std::string, Value, std::string> cases[] = {
        {"transform", Value::of("fourier"), "'fourier'"},
        {"axis", Value::of("output"), "'output'"},
        {"sign_mode", Value::of("seeded"), "'seeded'"},
        {"version", Value::of(3U), "is 3"},
        {"permutation", Value::of(true), "is set"},
        {"block_size", Value::of(64U), "96 columns of blk.0.ffn_down.weight"},
        {"sign_values", Value::of(std::vector<int32_t>{1, -1}), "for each of sign_widths"},
    };
    for (const auto &[key, value, message] : cases) {
        Model model = rotated;
        model.metadata.set("prism.hadamard." + key, value);
        CHECK_THROWS_WITH(logits(model), has_text("prism.hadamard." + key) && has_text(message));
    }
}

TEST_CASE_METHOD(QuantizedFiles, "the factors beside a matrix of small floats multiply it") {
    const std::tuple<std::string, bp_type, size_t, std::string> cases[] = {
        {"blk.0.attn_q", BP_TYPE_NVFP4, 1, "nvfp4_64"},
        {"blk.0.ffn_up_exps", BP_TYPE_NVFP4, 12, "nvfp4_64"},
        {"blk.0.attn_output", BP_TYPE_F8_E4M3, 64, "fp8_128"},
        {"blk.0.ffn_down_exps", BP_TYPE_F8_E4M3, 12, "fp8_32"},
    };
    for (const auto &[layer, type, count, folded_type] : cases) {
        CAPTURE(layer);
        Model model = seeded_case("qwen3_moe");
        Tensor &matrix = *std::ranges::find(model.tensors, layer + ".weight", &Tensor::name);
        matrix.type = type;
        matrix.mapping = nullptr;
        matrix.read = [bytes = random_blocks(type,
                                             matrix.element_count() / bp_traits(type).block_length,
                                             1, 1)](uint64_t offset, std::span<std::byte> out) {
            std::memcpy(out.data(), &bytes[offset], out.size());
        };

        std::vector<float> factors(count);
        std::ranges::generate(factors, [next = 3.0F]() mutable { return ++next / 256; });
        std::vector<float> expected = weights_in(matrix);
        for (size_t i = 0; i < expected.size(); ++i) {
            expected[i] *= factors[i * count / expected.size()];
        }
        model.tensors.push_back(make_vector(layer + ".scale", factors));
        model.tensors.push_back(make_vector(layer + ".input_scale", {1}));

        const Model folded = reopened(model);
        CHECK(folded.find_tensor(layer + ".weight")->type_name() == folded_type);
        CHECK((weights_in(*folded.find_tensor(layer + ".weight")) == expected));
        CHECK(std::isfinite(logits(folded).at(0)));

        model.tensors.end()[-2] = make_vector(layer + ".scale", {1, 2, 3, 4, 5});
        CHECK_THROWS_WITH(reopened(model), has_text(layer + ".scale' has 5 numbers"));
    }
}

} // namespace
} // namespace backplane::test
