#include "seeded_heads.hpp"

#include <cmath>
#include <cstring>

#include <nlohmann/json.hpp>

#include "seeded_model.hpp"
#include "seeded_random.hpp"
#include "tensor_views.hpp"
#include "tiny_model.hpp"

namespace backplane::test {
namespace {

// A head in GGUF's terms, with the model's keys unless it sets others.
class SeededHead {
public:
    SeededHead(const Model &model, std::string architecture)
        : architecture_(std::move(architecture)) {
        const std::string prefix = model.metadata.get<std::string>("general.architecture") + '.';
        head.metadata.set("general.architecture", std::string_view(architecture_));
        for (const auto &[key, value] : model.metadata.entries()) {
            if (key.starts_with(prefix)) {
                set(key.substr(prefix.size()), value);
            }
        }
    }

    template <class T>
    void set(const std::string &key, T value) {
        head.metadata.set(architecture_ + '.' + key, std::move(value));
    }

    uint32_t size(const std::string &key) const {
        return head.metadata.get<uint32_t>(architecture_ + '.' + key);
    }

    void vector(const std::string &name, uint64_t length, double size = 1) {
        add(name, length, size, 0.3 * size);
    }

    void matrix(const std::string &name, uint64_t columns, uint64_t rows, double gain = 1) {
        add(name, columns * rows, 0, gain * std::sqrt(3.0 / static_cast<double>(columns)));
        head.tensors.back().shape = {columns, rows};
    }

    void feed_forward(const std::string &block, uint64_t width, uint64_t hidden) {
        vector(block + "ffn_norm", width);
        matrix(block + "ffn_gate", width, hidden);
        matrix(block + "ffn_up", width, hidden);
        matrix(block + "ffn_down", hidden, width);
    }

    Model head;

private:
    void add(const std::string &name, uint64_t count, double center, double spread) {
        std::vector<float> values(count);
        std::ranges::generate(values, [&, random = SeededRandom(1, name)]() mutable {
            return static_cast<float>(center + spread * random.uniform());
        });
        head.tensors.push_back(make_vector(name + ".weight", std::move(values)));
    }

    std::string architecture_;
};

// It has a local layer and a global one, and is half as wide as its model.
Model gemma4_assistant(const Model &model) {
    SeededHead g(model, "gemma4-assistant");
    const uint32_t outer = g.size("embedding_length");
    const uint32_t width = outer / 2;
    for (const char *key : {"block_count", "nextn_predict_layers", "attention.shared_kv_layers"}) {
        g.set(key, 2U);
    }
    g.set("embedding_length", width);
    g.set("embedding_length_out", outer);
    g.set("embedding_length_per_layer_input", 0U);
    g.set("feed_forward_length", 3 * width);
    g.head.tensors.push_back(*model.find_tensor("rope_freqs.weight"));
    g.matrix("token_embd", width, g.size("vocab_size"));
    g.matrix("nextn.pre_projection", uint64_t{2} * outer, width);
    g.matrix("nextn.post_projection", width, outer);
    g.vector("output_norm", width);
    for (const std::string block : {"blk.0.", "blk.1."}) {
        const uint64_t size =
            g.size(block == "blk.0." ? "attention.key_length_swa" : "attention.key_length");
        g.vector(block + "attn_norm", width);
        g.matrix(block + "attn_q", width, size * g.size("attention.head_count"));
        g.vector(block + "attn_q_norm", size, 2 / std::sqrt(size));
        g.matrix(block + "attn_output", size * g.size("attention.head_count"), width);
        g.vector(block + "post_attention_norm", width);
        g.feed_forward(block, width, uint64_t{3} * width);
        g.vector(block + "post_ffw_norm", width);
        g.vector(block + "layer_output_scale", 1);
    }
    return g.head;
}

// The plain form drafts every other token with a matrix of its own. The other has both optional
// norms, and uses the model's matrix.
Model eagle3(const Model &model, bool is_plain) {
    SeededHead g(model, "eagle3");
    const uint64_t width = g.size("embedding_length");
    const uint64_t size = g.size("attention.key_length");
    g.set("block_count", 1U);
    g.set("target_layers", std::vector<int32_t>{0, 2, 3});
    g.set("target_hidden_size", g.size("embedding_length"));
    g.set("norm_before_residual", !is_plain);
    g.set("norm_before_fc", !is_plain);
    g.matrix("fc", 3 * width, width);
    g.vector("output_norm", width);
    g.vector("blk.0.attn_norm", width);
    g.vector("blk.0.attn_norm_2", width);
    g.matrix("blk.0.attn_q", 2 * width, size * g.size("attention.head_count"), 2);
    g.matrix("blk.0.attn_k", 2 * width, size * g.size("attention.head_count_kv"));
    g.matrix("blk.0.attn_v", 2 * width, size * g.size("attention.head_count_kv"));
    g.matrix("blk.0.attn_output", size * g.size("attention.head_count"), width);
    g.feed_forward("blk.0.", width, g.size("feed_forward_length"));
    if (!is_plain) {
        g.vector("enc.output_norm", 3 * width);
        return g.head;
    }
    constexpr bp_type i64 = 27;
    const uint64_t count = g.size("vocab_size") / 2;
    g.matrix("output", width, count);
    g.head.tensors.push_back(computed({.name = "d2t", .type = i64, .shape = {count}},
                                      sizeof(int64_t),
                                      [](uint64_t first, uint64_t tokens, std::byte *out) {
                                          for (uint64_t i = 0; i < tokens; ++i) {
                                              const uint64_t id = 2 * (first + i) + 1;
                                              std::memcpy(out + i * sizeof id, &id, sizeof id);
                                          }
                                      }));
    return g.head;
}

} // namespace

void write_head_case(const std::string &name, const std::filesystem::path &folder) {
    const std::string kind = name.substr(0, name.find(' '));
    nlohmann::json config = nlohmann::json::parse(case_config(name.substr(name.rfind(' ') + 1)));
    config["with_draft_head"] = kind == "mtp";
    std::filesystem::create_directories(folder);
    write_seeded_folder(config.dump(), folder / "model");
    if (kind != "mtp") {
        const Model model = load_model(folder / "model");
        write_gguf(kind == "assistant" ? gemma4_assistant(model) : eagle3(model, kind == "eagle3"),
                   folder / "head.gguf");
    }
}

Model with_head_inside(Model model) {
    if (const std::shared_ptr<const Model> head = std::move(model.draft_head)) {
        model.tensors.insert(model.tensors.end(), head->tensors.begin(), head->tensors.end());
        for (const auto &[key, value] : head->metadata.entries()) {
            model.metadata.set(key, value);
        }
    }
    return model;
}

} // namespace backplane::test
