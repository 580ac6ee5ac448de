#include "head_folders.hpp"

#include <cstring>

#include <nlohmann/json.hpp>

#include "draft_heads.hpp"
#include "tensor_views.hpp"
#include "test_files.hpp"

namespace backplane::test {
namespace {

using Json = nlohmann::json;

// GGUF's names, and what stands in their place.
constexpr std::pair<std::string_view, std::string_view> folder_names[] = {
    {"enc.output_norm.", "input_norm."},
    {"output_norm.", "norm."},
    {"attn_output.", "self_attn.o_proj."},
    {"output.", "lm_head."},
    {"token_embd.", "embed_tokens."},
    {"nextn.", ""},
    {"attn_norm.", "input_layernorm."},
    {"attn_norm_2.", "hidden_norm."},
    {"attn_q.", "self_attn.q_proj."},
    {"attn_k.", "self_attn.k_proj."},
    {"attn_v.", "self_attn.v_proj."},
    {"attn_q_norm.", "self_attn.q_norm."},
    {"post_attention_norm.", "post_attention_layernorm."},
    {"post_ffw_norm.", "post_feedforward_layernorm."},
    {"ffn_gate.", "mlp.gate_proj."},
    {"ffn_up.", "mlp.up_proj."},
    {"ffn_down.", "mlp.down_proj."},
    {"layer_output_scale.weight", "layer_scalar"},
};

void replace_part(std::string &name, std::string_view part, std::string_view replacement) {
    if (const size_t at = name.find(part); at != std::string::npos) {
        name.replace(at, part.size(), replacement);
    }
}

class Safetensors {
public:
    void add(const std::string &name, std::string_view dtype, std::vector<uint64_t> shape,
             std::string_view bytes) {
        std::ranges::reverse(shape);
        records_[name] = {{"dtype", dtype},
                          {"shape", shape},
                          {"data_offsets", {data_.size(), data_.size() + bytes.size()}}};
        data_ += bytes;
    }

    std::string bytes() const {
        const std::string header = records_.dump();
        const uint64_t size = header.size();
        return std::string(reinterpret_cast<const char *>(&size), sizeof size) + header + data_;
    }

private:
    Json records_;
    std::string data_;
};

std::string bytes_of(const Tensor &tensor) {
    std::string bytes(tensor.byte_count(), '\0');
    tensor.read(0, std::as_writable_bytes(std::span(bytes)));
    return bytes;
}

// The plain EAGLE-3 drafts every other token, so token i lies i + 1 further on.
void add_token_tables(Safetensors &file, uint64_t count) {
    std::string distances(count * sizeof(uint64_t), '\0');
    for (uint64_t distance = 1; distance <= count; ++distance) {
        std::memcpy(&distances[(distance - 1) * sizeof distance], &distance, sizeof distance);
    }
    file.add("d2t", "I64", {count}, distances);
    file.add("t2d", "BOOL", {2 * count}, std::string(2 * count, '\1'));
}

Json assistant_config(Json text) {
    const uint32_t width = text["hidden_size"];
    text.update({{"hidden_size", width / 2},
                 {"intermediate_size", 3 * width / 2},
                 {"num_hidden_layers", 2},
                 {"num_kv_shared_layers", 2},
                 {"layer_types", Json::array({"sliding_attention", "full_attention"})},
                 {"hidden_size_per_layer_input", 0},
                 {"enable_moe_block", false},
                 {"use_double_wide_mlp", false}});
    return {
        {"model_type", "gemma4_assistant"}, {"backbone_hidden_size", width}, {"text_config", text}};
}

Json eagle_config(Json layer, bool is_plain) {
    layer.update({{"model_type", "llama"}, {"num_hidden_layers", 1}});
    if (is_plain) {
        layer["draft_vocab_size"] = layer["vocab_size"].get<uint32_t>() / 2;
        layer["eagle_aux_hidden_state_layer_ids"] = {0, 2, 3};
        return layer;
    }
    return {{"architectures", Json::array({"Eagle3DraftModel"})},
            {"eagle_aux_hidden_state_layer_ids", {0, 2, 3}},
            {"norm_before_residual", true},
            {"norm_before_fc", true},
            {"transformer_layer_config", layer}};
}

} // namespace

void write_head_folder(const std::string &name, const std::filesystem::path &folder) {
    const bool is_assistant = name.starts_with("assistant");
    const bool is_plain = name.starts_with("eagle3 ");
    const Model head = load_draft_head(folder / "head.gguf", {});
    Safetensors file;
    for (Tensor tensor : head.tensors) {
        if (tensor.name == "d2t") {
            add_token_tables(file, tensor.shape[0]);
            continue;
        }
        if (tensor.name == "rope_freqs.weight") {
            continue;
        }
        if (!is_assistant &&
            (tensor.name.ends_with("_q.weight") || tensor.name.ends_with("_k.weight"))) {
            const uint64_t size = head.metadata.get<uint32_t>("eagle3.attention.key_length");
            tensor = picked_rows(tensor, tensor.shape[1], [=](uint64_t row) {
                return row - row % size + row % (size / 2) * 2 + row % size / (size / 2);
            });
        }
        std::string own = tensor.name;
        for (const auto &[part, replacement] : folder_names) {
            replace_part(own, part, replacement);
        }
        replace_part(own, "ffn_norm.",
                     is_assistant ? "pre_feedforward_layernorm." : "post_attention_layernorm.");
        replace_part(own, is_plain ? "blk.0." : "blk.", is_plain ? "midlayer." : "layers.");
        const bool is_inside = is_assistant && !tensor.name.starts_with("nextn.");
        file.add((is_inside ? "model." : "") + own, "F32", tensor.shape, bytes_of(tensor));
    }
    if (is_assistant) {
        file.add("masked_embedding.token_ordering", "I64", {1}, std::string(sizeof(int64_t), '\0'));
    }

    const Json outer = Json::parse(read_file(folder / "model/config.json"));
    const Json text = outer.value("text_config", outer);
    std::filesystem::create_directory(folder / "head");
    write_file(folder / "head/config.json",
               (is_assistant ? assistant_config(text) : eagle_config(text, is_plain)).dump());
    write_file(folder / "head/model.safetensors", file.bytes());
}

} // namespace backplane::test
