#include "tiny_model.hpp"

#include <cmath>
#include <cstring>
#include <random>

#include "gguf_writer.hpp"

namespace backplane::test {
namespace {

constexpr uint32_t layer_count = 4;
constexpr uint32_t width = 64;
constexpr uint32_t head_size = 32;
constexpr uint32_t hidden_width = 96;
constexpr uint32_t vocabulary_size = 30;

Tensor tensor_of(const std::string &name, std::vector<uint64_t> shape,
                 std::vector<float> elements) {
    const auto read = [kept = std::move(elements)](uint64_t offset, std::span<std::byte> to) {
        std::memcpy(to.data(), std::as_bytes(std::span(kept)).data() + offset, to.size());
    };
    return {.name = name + ".weight", .shape = std::move(shape), .read = read};
}

std::vector<Tensor> random_tensors() {
    std::vector<Tensor> tensors;
    std::mt19937 random(1);
    const auto add_gain = [&](const std::string &name) {
        tensors.push_back(tensor_of(name, {width}, std::vector(width, 1.0f)));
    };
    // Its product is `gain` times the size of its input.
    const auto add_matrix = [&](const std::string &name, uint32_t columns, uint32_t rows,
                                double gain = 1) {
        std::vector<float> elements(size_t{columns} * rows);
        for (float &element : elements) {
            element = (std::ldexp(static_cast<double>(random()), -31) - 1) * gain *
                      std::sqrt(3.0 / columns);
        }
        tensors.push_back(tensor_of(name, {columns, rows}, std::move(elements)));
    };

    // With weak embeddings or even attention, greedy text soon repeats one token and shows nothing.
    add_matrix("token_embd", width, vocabulary_size, 8);
    for (uint32_t layer = 0; layer < layer_count; ++layer) {
        const std::string block = "blk." + std::to_string(layer);
        add_gain(block + ".attn_norm");
        add_matrix(block + ".attn_q", width, width, 3);
        add_matrix(block + ".attn_k", width, head_size);
        add_matrix(block + ".attn_v", width, head_size);
        add_matrix(block + ".attn_output", width, width);
        add_gain(block + ".ffn_norm");
        add_matrix(block + ".ffn_gate", width, hidden_width);
        add_matrix(block + ".ffn_up", width, hidden_width);
        add_matrix(block + ".ffn_down", hidden_width, width);
    }
    add_gain("output_norm");
    add_matrix("output", width, vocabulary_size);
    return tensors;
}

void add_vocabulary(Metadata &metadata) {
    StringList tokens;
    for (const char *token : {"<unk>", "<s>", "</s>", "\u2581"}) {
        tokens.push_back(token);
    }
    for (char letter = 'a'; letter <= 'z'; ++letter) {
        tokens.push_back({&letter, 1});
    }
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.tokens", std::move(tokens));
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    metadata.set("tokenizer.ggml.eos_token_id", UINT32_MAX);
}

} // namespace

Model tiny_model(uint32_t context) {
    Model model{.path = "tiny", .tensors = random_tensors()};
    Metadata &metadata = model.metadata;
    metadata.set("general.architecture", "llama");
    metadata.set("llama.block_count", layer_count);
    metadata.set("llama.context_length", context);
    metadata.set("llama.embedding_length", width);
    metadata.set("llama.attention.head_count", width / head_size);
    metadata.set("llama.attention.head_count_kv", 1U);
    metadata.set("llama.attention.layer_norm_rms_epsilon", 1e-5f);
    add_vocabulary(metadata);
    return model;
}

void write_gguf(const Model &model, const std::filesystem::path &path) {
    GgufWriter writer(path, model.metadata, model.tensors);
    for (size_t index = 0; index < model.tensors.size(); ++index) {
        std::vector<std::byte> bytes(model.tensors[index].byte_count());
        model.tensors[index].read(0, bytes);
        writer.write(index, 0, bytes);
    }
    writer.commit();
}

} // namespace backplane::test
