#include "draft_heads.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "tensor_views.hpp"

namespace backplane::huggingface {
namespace {

std::optional<Tensor> take_tensor(Model &model, std::string_view name) {
    const auto found = std::ranges::find_if(
        model.tensors, [&](const Tensor &tensor) { return without_wrappers(tensor.name) == name; });
    if (found == model.tensors.end()) {
        return std::nullopt;
    }
    Tensor taken = std::move(*found);
    model.tensors.erase(found);
    return taken;
}

// Qwen3.8 has a matrix for the token and one for the hidden row, where the others have one for
// both.
void join_projections(Model &head) {
    const std::optional<Tensor> of_token = take_tensor(head, "mtp.fc_embedding.weight");
    const std::optional<Tensor> of_hidden = take_tensor(head, "mtp.fc_hidden.weight");
    try {
        if (of_token && of_hidden) {
            head.tensors.emplace_back(side_by_side(*of_token, *of_hidden)).name = "mtp.fc.weight";
        }
    } catch (const std::invalid_argument &error) {
        throw FileError(head.path, "{}", printable(error.what()));
    }
}

// A folder has what to add to each drafted token's number, and GGUF the sums.
Tensor drafted_tokens(const Tensor &distances) {
    return computed(
        distances, sizeof(uint64_t), [=](uint64_t first, uint64_t count, std::byte *out) {
            std::vector<uint64_t> ids(count);
            distances.read(first * sizeof(uint64_t), std::as_writable_bytes(std::span(ids)));
            for (uint64_t i = 0; i < count; ++i) {
                ids[i] += first + i;
            }
            std::memcpy(out, ids.data(), count * sizeof(uint64_t));
        });
}

// ModelOpt names the layers whose outputs a head reads, and the others those whose inputs it reads.
void set_tapped_layers(const JsonNode &config, const Keys &keys) {
    constexpr std::string_view key = "eagle_aux_hidden_state_layer_ids";
    const JsonNode ids = config[key] ? config[key] : config["eagle_config"][key];
    std::vector<int32_t> layers;
    for (const JsonNode &id : ids.members()) {
        layers.push_back(static_cast<int32_t>(id.token_id()) + (config[key] ? 0 : 1));
    }
    if (!layers.empty()) {
        keys.set("target_layers", layers);
    }
}

} // namespace

// Qwen keeps what surrounds its layers under names of its own. DeepSeek and GLM number their head
// as one more layer, with copies of the model's two tables.
uint32_t translate_draft_head(Model &head, Architecture architecture, uint32_t layer_count) {
    constexpr std::pair<std::string_view, std::string_view> qwen_names[] = {
        {"mtp.fc.", "eh_proj."},
        {"mtp.pre_fc_norm_embedding.", "enorm."},
        {"mtp.pre_fc_norm_hidden.", "hnorm."},
        {"mtp.norm.", "shared_head.norm."},
        {"mtp.hyper_connection_mixer.", "mixer."}};
    constexpr std::string_view own_layers = "mtp.layers.";
    join_projections(head);
    uint32_t end = 0;
    for (Tensor &tensor : head.tensors) {
        std::string name(without_wrappers(tensor.name));
        for (const auto &[start, usual] : qwen_names) {
            if (name.starts_with(start)) {
                name.replace(0, start.size(), fmt::format("{}0.{}", own_layers, usual));
            }
        }
        const bool counts_from_0 = name.starts_with(own_layers);
        const size_t number = counts_from_0 ? own_layers.size() : name.find('.') + 1;
        uint32_t layer = 0;
        const char *rest = std::from_chars(&name[number], name.data() + name.size(), layer).ptr;
        layer += counts_from_0 ? layer_count : 0;
        end = std::max(end, layer + 1);
        tensor.name = fmt::format("layers.{}{}", layer, rest);
    }
    std::erase_if(head.tensors, [](const Tensor &tensor) {
        return tensor.name.find(".embed_tokens.") != std::string::npos ||
               tensor.name.find(".shared_head.head.") != std::string::npos ||
               tensor.name.find(".mixer.block_inject_weight.") != std::string::npos;
    });
    if (!head.find_tensor(fmt::format("layers.{}.eh_proj.weight", layer_count))) {
        return 0;
    }

    // Its norms are stored as the model's last one is.
    const Rearrange as_norm =
        std::ranges::find(architecture.tensors, "output_norm", &TensorRule::gguf_name)->rearrange;
    architecture.derived_tensors.clear();
    architecture.add({{"layers.*.eh_proj", "blk.*.nextn.eh_proj"},
                      {"layers.*.enorm", "blk.*.nextn.enorm", as_norm},
                      {"layers.*.hnorm", "blk.*.nextn.hnorm", as_norm},
                      {"layers.*.shared_head.norm", "blk.*.nextn.shared_head_norm", as_norm},
                      {"layers.*.final_layernorm", "blk.*.nextn.shared_head_norm", as_norm},
                      {"layers.*.mixer.hc_norm", "blk.*.nextn.hc_head_norm", as_norm},
                      {"layers.*.mixer.input_mix_weight_down", "blk.*.nextn.hc_head_down"},
                      {"layers.*.mixer.input_mix_weight_up", "blk.*.nextn.hc_head_up"}});
    translate_tensors(head, architecture);
    return end - layer_count;
}

bool is_eagle3(const JsonNode &config) {
    const auto names_it = [](const JsonNode &name) {
        return name.is_string() && name.text().find("Eagle3") != std::string::npos;
    };
    return config["draft_vocab_size"] ||
           std::ranges::any_of(config["architectures"].members(), names_it);
}

// Speculators keeps the settings of the layer apart.
Architecture translate_eagle3(const JsonNode &config, const Keys &keys) {
    const JsonNode layer =
        config["transformer_layer_config"] ? config["transformer_layer_config"] : config;
    layer["num_hidden_layers"].integer(1, 1);
    config["norm_output"].require_default(false);
    for (const std::string_view flag : {"norm_before_residual", "norm_before_fc"}) {
        keys.set(flag, config[flag].flag_or(false));
    }
    set_tapped_layers(config, keys);
    Architecture architecture = translate_llama(layer, keys);
    architecture.buffers.emplace_back("t2d");
    architecture.add({{"fc", "fc"},
                      {"input_norm", "enc.output_norm"},
                      {"layers.*.hidden_norm", "blk.*.attn_norm_2"}});
    return architecture;
}

Model read_head_weights(const ReadWeights &read_weights, const Architecture &architecture) {
    Model head = read_weights(
        [&](std::string_view name) { return use_of(name, architecture) == TensorUse::language; });
    for (Tensor &tensor : head.tensors) {
        if (constexpr std::string_view only_layer = "midlayer.";
            tensor.name.starts_with(only_layer)) {
            tensor.name.replace(0, only_layer.size(), "layers.0.");
        }
    }
    const std::optional<Tensor> distances = take_tensor(head, "d2t");
    translate_tensors(head, architecture);
    if (distances) {
        head.tensors.push_back(drafted_tokens(*distances));
    }
    return head;
}

} // namespace backplane::huggingface
