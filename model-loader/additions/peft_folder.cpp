// Reads an adapter as PEFT saves it. Its model may be a GGUF file, so the translation of names and
// rows goes by that model's architecture, and not by a config.json.
#include <algorithm>
#include <cmath>

#include "json_file.hpp"
#include "readers.hpp"
#include "safetensors.hpp"

namespace backplane::additions {
namespace {

// transformers' name for a linear module within a layer, and GGUF's. Where a name has several rows,
// the first that the model has counts.
constexpr std::pair<std::string_view, std::string_view> peft_modules[] = {
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.qkv_proj", "attn_qkv"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.out_proj", "attn_output"},
    {"self_attn.q_a_proj", "attn_q_a"},
    {"self_attn.q_b_proj", "attn_q_b"},
    {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.gate_up_proj", "ffn_gate_up"},
    {"mlp.down_proj", "ffn_down"},
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
    {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
    {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
    {"mlp.shared_experts.down_proj", "ffn_down_shexp"},
    {"shared_mlp.input_linear", "ffn_gate_up_shexp"},
    {"shared_mlp.input_linear", "ffn_gate_up"},
    {"shared_mlp.output_linear", "ffn_down_shexp"},
    {"shared_mlp.output_linear", "ffn_down"},
    {"feed_forward.w1", "ffn_gate"},
    {"feed_forward.w3", "ffn_up"},
    {"feed_forward.w2", "ffn_down"},
    {"conv.in_proj", "shortconv.in_proj"},
    {"conv.out_proj", "shortconv.out_proj"},
    {"mamba.in_proj", "ssm_in"},
    {"mamba.out_proj", "ssm_out"},
    {"linear_attn.in_proj_qkv", "attn_qkv"},
    {"linear_attn.in_proj_z", "attn_gate"},
    {"linear_attn.in_proj_a", "ssm_alpha"},
    {"linear_attn.in_proj_b", "ssm_beta"},
    {"linear_attn.out_proj", "ssm_out"},
    {"per_layer_input_gate", "inp_gate"},
    {"per_layer_projection", "proj"},
    {"attn.c_attn", "attn_qkv"},
    {"attn.c_proj", "attn_output"},
    {"mlp.c_fc", "ffn_up"},
    {"mlp.c_proj", "ffn_down"},
};

// Returns the names that the module's matrix may have in the model.
std::vector<std::string> matrix_names(std::string_view module) {
    if (module.find("vis") != std::string_view::npos) { // "vision_tower" and "visual"
        return {};
    }
    if (module.ends_with(".lm_head")) {
        return {"output.weight"};
    }
    if (module.ends_with(".per_layer_model_projection")) {
        return {"per_layer_model_proj.weight"};
    }
    std::vector<std::string> names;
    for (const auto &[own, usual] : peft_modules) {
        if (module.ends_with(fmt::format(".{}", own))) {
            const std::string_view before = module.substr(0, module.size() - own.size() - 1);
            names.push_back(
                fmt::format("blk.{}.{}.weight", before.substr(before.rfind('.') + 1), usual));
        }
    }
    return names;
}

// GGUF pairs neighbouring rows of these models' queries and keys, where transformers pairs halves.
void pair_neighbours(LowRankUpdate &update, const Model &model, const std::string &name) {
    const std::string architecture = architecture_of(model);
    const bool is_reordered = architecture == "llama" || architecture == "mistral3" ||
                              architecture == "smollm3" || architecture.starts_with("granite");
    if (!is_reordered || !(name.ends_with(".attn_q.weight") || name.ends_with(".attn_k.weight"))) {
        return;
    }
    const Tensor *queries =
        model.find_tensor(name.substr(0, name.rfind("attn_")) + "attn_q.weight");
    const auto heads = model.metadata.get<uint32_t>(architecture + ".attention.head_count");
    const uint64_t size = queries && heads != 0 ? row_count(*queries) / heads : 0;
    if (size != 0 && size % 2 == 0 && row_count(update.b) % size == 0) {
        update.b = picked_rows(update.b, row_count(update.b), interleaving(size, 2));
    }
}

// GGUF has the first value head of each key head of Qwen 3.5, then the second of each, and so on.
void tile_value_heads(LowRankUpdate &update, const Model &model, const std::string &name) {
    const std::string prefix = architecture_of(model) + ".ssm.";
    const auto number = [&](const char *key) { return model.metadata.get<uint32_t>(prefix + key); };
    if (!(prefix.starts_with("qwen35") || prefix.starts_with("qwen4exp")) ||
        !model.metadata.find<bool>(prefix + "v_head_reordered").value_or(true)) {
        return;
    }
    const uint64_t heads = std::max(number("time_step_rank"), 1U);
    const uint64_t key_heads = std::max(number("group_count"), 1U);
    const bool has_head_rows =
        name.ends_with(".ssm_alpha.weight") || name.ends_with(".ssm_beta.weight");
    const uint64_t size = has_head_rows ? 1 : std::max<uint64_t>(number("inner_size") / heads, 1);
    const uint64_t rows = row_count(update.b);
    if (name.ends_with(".ssm_out.weight") && update.a.shape[0] == heads * size) {
        update.a = picked_columns(update.a, heads * size, interleaving(heads, key_heads, size));
    } else if ((has_head_rows || name.ends_with(".attn_gate.weight") ||
                name.ends_with(".attn_qkv.weight")) &&
               rows >= heads * size) {
        update.b =
            picked_rows(update.b, rows, interleaving(heads, key_heads, size, rows - heads * size));
    }
}

// A key of alpha_pattern is the end of a module's name, or the whole name after a caret.
double alpha_for(const JsonNode &config, const std::string &module) {
    constexpr double limit = 1e9;
    for (const JsonNode &entry : config["alpha_pattern"].members()) {
        std::string ending = entry.key();
        std::erase_if(ending, [](char letter) { return letter == '^' || letter == '\\'; });
        if (ending.find_first_of("*+?[(|") != std::string::npos) {
            throw entry.unsupported("name modules there by their endings, or merge the adapter");
        }
        if (module.ends_with("." + ending)) {
            return entry.number(-limit, limit);
        }
    }
    return config["lora_alpha"] ? config["lora_alpha"].number(-limit, limit) : 8;
}

void refuse_other_methods(const JsonNode &config) {
    constexpr std::string_view advice = "only plain LoRA is; merge the adapter into its model";
    if (config["peft_type"].text_or("LORA") != "LORA") {
        throw config["peft_type"].unsupported(advice);
    }
    if (config["use_dora"].flag_or(false)) {
        throw config["use_dora"].unsupported(advice);
    }
    for (const char *key : {"alora_invocation_tokens", "layer_replication", "target_parameters"}) {
        if (!config[key].members().empty()) {
            throw config[key].unsupported(advice);
        }
    }
    // These methods move a part of the model's own weights into the adapter.
    if (const JsonNode start = config["init_lora_weights"]; start.is_string()) {
        for (const std::string_view method : {"pissa", "olora", "corda"}) {
            if (start.text().starts_with(method)) {
                throw start.unsupported("have PEFT convert the adapter to plain LoRA");
            }
        }
    }
}

} // namespace

void read_peft_folder(Adapter &adapter, const Model &model) {
    for (const char *file : {"adapter_config.json", "adapter_model.safetensors"}) {
        if (!std::filesystem::exists(adapter.path / file)) {
            throw FileError(adapter.path,
                            "the folder has no {}; name one that PEFT saved with safetensors",
                            file);
        }
    }
    const JsonNode config = JsonNode::read(adapter.path / "adapter_config.json");
    refuse_other_methods(config);
    Model file = read_safetensors_file(adapter.path / "adapter_model.safetensors");

    // PEFT saves the frozen matrix beside an update of the output head.
    std::erase_if(file.tensors, [](const Tensor &tensor) {
        return tensor.name.ends_with(".lm_head.base_layer.weight");
    });
    for (auto &entry : pair_matrices(file, ".lora_A.weight", ".lora_B.weight")) {
        const std::string &module = entry.first;
        const double rank = entry.second.rank();
        const double divisor = config["use_rslora"].flag_or(false) ? std::sqrt(rank) : rank;
        entry.second.factor = static_cast<float>(alpha_for(config, module) / divisor);
        const auto takes_it = [&](const std::string &name) {
            LowRankUpdate update = entry.second;
            pair_neighbours(update, model, name);
            tile_value_heads(update, model, name);
            return add_update(adapter, model, name, update);
        };
        if (std::ranges::none_of(matrix_names(module), takes_it)) {
            throw FileError(adapter.path,
                            "the adapter changes {}, which is no plain matrix of this language "
                            "model; name the model that it was trained on, or merge it",
                            quoted_excerpt(module));
        }
    }
}

} // namespace backplane::additions
