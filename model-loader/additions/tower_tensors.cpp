// transformers, llama.cpp's converter and several versions of Ollama each name and lay out a
// tower's tensors in their own way. One translation takes them all.
#include <algorithm>
#include <cstring>

#include <fmt/format.h>

#include "readers.hpp"

namespace backplane::additions {
namespace {

// Each run of whole words is replaced, in this order.
constexpr std::pair<std::string_view, std::string_view> tower_words[] = {
    {"vision_tower", ""},
    {"vision_model", ""},
    {"vision_embedder", ""},
    {"embed_vision", ""},
    {"multimodal_embedder", ""},
    {"visual", ""},
    {"embeddings", ""},
    {"encoder", ""},
    {"self_attn", ""},
    {"mlp", ""},
    {"linear", ""},
    {"layers", "blk"},
    {"blocks", "blk"},

    {"patch_embedding", "patch_embd"},
    {"patch_embed.proj", "patch_embd"},
    {"patch_embed", "patch_embd"},
    {"patch_embedder.input_proj", "patch_embd"},
    {"patch_dense", "patch_embd"},
    {"patch_ln1", "patch_norm.1"},
    {"patch_ln2", "patch_norm.2"},
    {"pos_norm", "patch_norm.3"},
    {"position_embedding", "position_embd"},
    {"pos_embed", "position_embd"},
    {"patch_embedder.position_embedding_table", "position_embd.weight"},

    {"post_layernorm", "post_ln"},
    {"merger.norm", "post_ln"},
    {"merger.linear_fc1", "mm.0"},
    {"merger.linear_fc2", "mm.2"},
    {"deepstack_merger_list", "deepstack"},
    {"deepstack_merger", "deepstack"},
    {"connector.modality_projection.proj", "mm.model.fc"},
    {"multi_modal_projector", "mm"},
    {"mm_input_projection_weight", "input_projection.weight"},
    {"mm_input_projection", "input_projection"},
    {"mm_soft_emb_norm", "soft_emb_norm"},
    {"embedding_projection", "mm.input_projection"},

    {"linear_fc1", "fc1"},
    {"linear_fc2", "fc2"},
};

// These hold only within a layer.
constexpr std::pair<std::string_view, std::string_view> tower_layer_words[] = {
    {"layer_norm1", "ln1"},
    {"norm1", "ln1"},
    {"input_layernorm", "ln1"},
    {"attn_norm", "ln1"},
    {"layer_norm2", "ln2"},
    {"norm2", "ln2"},
    {"pre_feedforward_layernorm", "ln2"},
    {"ffn_norm", "ln2"},
    {"post_attention_layernorm", "attn_post_norm"},
    {"post_attention_norm", "attn_post_norm"},
    {"post_feedforward_layernorm", "ffn_post_norm"},
    {"post_ffw_norm", "ffn_post_norm"},
    {"attn.qkv", "attn_qkv"},
    {"q_proj", "attn_q"},
    {"k_proj", "attn_k"},
    {"v_proj", "attn_v"},
    {"q_norm", "attn_q_norm"},
    {"k_norm", "attn_k_norm"},
    {"attn.proj", "attn_out"},
    {"out_proj", "attn_out"},
    {"o_proj", "attn_out"},
    {"attn_output", "attn_out"},
    {"fc1", "ffn_up"},
    {"fc2", "ffn_down"},
    {"gate_proj", "ffn_gate"},
    {"up_proj", "ffn_up"},
    {"down_proj", "ffn_down"},
};

std::string usual_name(std::string_view own) {
    for (const std::string_view wrapper : {"v.", "model."}) {
        own.remove_prefix(own.starts_with(wrapper) ? wrapper.size() : 0);
    }
    std::string name = fmt::format(".{}.", own);
    const auto replace_all = [&](const auto &words) {
        for (const auto &[from, to] : words) {
            if (const size_t at = name.find(fmt::format(".{}.", from)); at != std::string::npos) {
                name.replace(at + 1, from.size() + (to.empty() ? 1 : 0), to);
            }
        }
    };
    replace_all(tower_words);
    if (name.starts_with(".blk.")) {
        replace_all(tower_layer_words);
    }
    return name.size() < 2 ? "" : name.substr(1, name.size() - 2);
}

Tensor summed(Tensor first, Tensor second) {
    if (first.shape != second.shape) {
        throw std::invalid_argument(fmt::format("the frames of {} differ in shape", first.name));
    }
    const auto read = [a = widened_to_f32(first), b = widened_to_f32(std::move(second))](
                          uint64_t start, uint64_t count, std::byte *out) {
        std::vector<float> sums(count);
        std::vector<float> more(count);
        a.read(start * sizeof(float), std::as_writable_bytes(std::span(sums)));
        b.read(start * sizeof(float), std::as_writable_bytes(std::span(more)));
        std::ranges::transform(sums, more, sums.begin(), std::plus());
        std::memcpy(out, sums.data(), count * sizeof(float));
    };
    return computed({.name = first.name, .shape = first.shape}, sizeof(float), read);
}

class TowerTranslation {
public:
    explicit TowerTranslation(Model &tower)
        : tower_(tower), type_(tower.metadata.get<std::string>("clip.projector_type")),
          width_(std::max(tower.metadata.get<uint32_t>("clip.vision.embedding_length"), 1U)) {
        for (Tensor &tensor : tower.tensors) {
            const std::string name = usual_name(tensor.name);
            put(name, std::move(tensor));
        }
    }

    void run() {
        translate_embeddings();
        for (uint32_t layer = 0; tensors_.contains(fmt::format("blk.{}.ln1.weight", layer));) {
            translate_layer(fmt::format("blk.{}.", layer++));
        }
        number_deepstack_by_layer();
        if (type_ == "gemma3") {
            change("mm.input_projection.weight", transposed);
            if (tower_.format == "safetensors") {
                change("mm.soft_emb_norm.weight", [](Tensor gain) {
                    return with_values(std::move(gain), [](float shift) { return 1 + shift; });
                });
            }
        }
        tower_.tensors.clear();
        for (auto &[name, tensor] : tensors_) {
            tower_.tensors.push_back(std::move(tensor));
        }
    }

private:
    void put(const std::string &name, Tensor tensor) {
        tensor.name = name;
        tensors_[name] = std::move(tensor);
    }

    std::optional<Tensor> take(const std::string &name) {
        auto node = tensors_.extract(name);
        return node ? std::optional(std::move(node.mapped())) : std::nullopt;
    }

    void change(const std::string &name, const std::function<Tensor(Tensor)> &view) {
        if (std::optional<Tensor> tensor = take(name)) {
            put(name, view(*std::move(tensor)));
        }
    }

    Tensor as_matrix(Tensor tensor, bool has_wide_rows) const {
        const uint64_t other = tensor.element_count() / width_;
        if (other * width_ != tensor.element_count() ||
            (tensor.shape.size() > 2 && bp_traits(tensor.type).block_length != 1)) {
            throw std::invalid_argument(
                fmt::format("tensor {} does not fit its width", tensor.name));
        }
        tensor.shape = has_wide_rows ? std::vector{width_, other} : std::vector{other, width_};
        return tensor;
    }

    // Qwen's patches have two frames of a video. An image is both, so their matrices add up.
    void translate_embeddings() {
        const uint64_t side = tower_.metadata.get<uint32_t>("clip.vision.patch_size");
        const std::optional<Tensor> second = take("patch_embd.weight.1");
        change("patch_embd.weight", [&, area = side * side](Tensor stored) {
            const Tensor matrix = as_matrix(std::move(stored), false);
            const auto frame = [&](uint64_t number) {
                return picked_columns(matrix, 3 * area, [=](uint64_t column) {
                    return (column / area * 2 + number) * area + column % area;
                });
            };
            return second                        ? summed(matrix, as_matrix(*second, false))
                   : matrix.shape[0] == 6 * area ? summed(frame(0), frame(1))
                                                 : matrix;
        });
        if (std::optional<Tensor> alternating = take("pos_embedding")) {
            const Tensor table = as_matrix(*std::move(alternating), true);
            const uint64_t rows = row_count(table) / 2 * 2;
            put("position_embd.weight", picked_rows(table, rows, interleaving(rows, rows / 2)));
        }
        change("position_embd.weight",
               [&](Tensor table) { return as_matrix(std::move(table), true); });
    }

    void translate_layer(const std::string &layer) {
        // Early converters swapped the names of these two.
        const auto up = tensors_.find(layer + "ffn_up.weight");
        const bool is_swapped = up != tensors_.end() && up->second.shape[0] != width_;
        for (const std::string suffix : {".weight", ".bias"}) {
            if (is_swapped && tensors_.contains(layer + "ffn_up" + suffix)) {
                const std::optional<Tensor> down = take(layer + "ffn_up" + suffix);
                put(layer + "ffn_up" + suffix,
                    take(layer + "ffn_down" + suffix).value_or(Tensor{}));
                put(layer + "ffn_down" + suffix, *down);
            }
            if (const std::optional<Tensor> joined = take(layer + "attn_qkv" + suffix)) {
                const uint64_t rows = row_count(*joined) / 3;
                for (uint64_t part = 0; part < 3; ++part) {
                    put(fmt::format("{}attn_{}{}", layer, "qkv"[part], suffix),
                        row_range(*joined, part * rows, rows));
                }
            }
        }

        // Gemma 4 pairs the halves of each half of a head, which RoPE takes as neighbours.
        if (const auto gain = tensors_.find(layer + "attn_q_norm.weight"); gain != tensors_.end()) {
            const uint64_t head_size = gain->second.shape[0];
            tower_.metadata.set("clip.vision.attention.key_length",
                                static_cast<uint32_t>(head_size));
            for (const char *name : {"attn_q", "attn_k", "attn_q_norm", "attn_k_norm"}) {
                change(layer + name + ".weight", [&](const Tensor &tensor) {
                    if (head_size % 4 != 0 || row_count(tensor) % head_size != 0) {
                        throw std::invalid_argument("tensor " + tensor.name +
                                                    " is not whole heads");
                    }
                    return picked_rows(tensor, row_count(tensor), interleaving(head_size / 2, 2));
                });
            }
        }
    }

    // A projector file has these numbers already.
    void number_deepstack_by_layer() {
        const auto layers =
            tower_.metadata.find_array<uint32_t>("clip.vision.deepstack_visual_indexes");
        const std::vector<uint32_t> tapped = layers.value_or(std::vector<uint32_t>{8, 16, 24});
        if (!tensors_.contains("deepstack.0.fc1.weight") ||
            tower_.metadata.contains("clip.vision.is_deepstack_layers")) {
            return;
        }
        std::map<std::string, Tensor> renamed;
        for (size_t index = 0; index < tapped.size(); ++index) {
            for (const char *part :
                 {"norm.weight", "norm.bias", "fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"}) {
                if (std::optional<Tensor> found =
                        take(fmt::format("deepstack.{}.{}", index, part))) {
                    renamed[fmt::format("deepstack.{}.{}", tapped[index], part)] =
                        *std::move(found);
                }
            }
        }
        for (auto &[name, tensor] : renamed) {
            put(name, std::move(tensor));
        }
    }

    Model &tower_;
    std::string type_;
    uint64_t width_;
    std::map<std::string, Tensor> tensors_;
};

} // namespace

void translate_tower_tensors(Model &tower) {
    TowerTranslation(tower).run();
}

} // namespace backplane::additions
