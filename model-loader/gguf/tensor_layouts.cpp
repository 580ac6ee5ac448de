#include "tensor_layouts.hpp"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <unordered_set>
#include <utility>

#include <fmt/format.h>

#include "tensor_views.hpp"

namespace backplane {
namespace {

// Gives the tensors that take the place of one, or none to keep it. `name` is what follows
// "blk.N.", and so are the names of the results.
using Replace = std::function<std::vector<Tensor>(const Tensor &tensor, std::string_view name)>;

// The rows of a rotated matrix are rotated under any name. `successors` goes by the old names.
void rename_rotated(Metadata &metadata,
                    const std::map<std::string, std::vector<std::string>> &successors) {
    constexpr std::string_view key = "prism.hadamard.weight_names";
    if (successors.empty() || !metadata.contains(key)) {
        return;
    }
    const StringList &listed = metadata.get_strings(key);
    StringList renamed;
    for (size_t index = 0; index < listed.size(); ++index) {
        const auto found = successors.find(std::string(listed[index]));
        if (found == successors.end()) {
            renamed.push_back(listed[index]);
            continue;
        }
        for (const std::string &name : found->second) {
            renamed.push_back(name);
        }
    }
    metadata.set(key, std::move(renamed));
}

void replace_layer_tensors(Model &model, const Replace &replace) {
    constexpr std::string_view layers = "blk.";
    std::unordered_set<std::string> names;
    std::map<std::string, std::vector<std::string>> successors;
    for (Tensor &tensor : std::exchange(model.tensors, {})) {
        const size_t start =
            tensor.name.starts_with(layers) ? tensor.name.find('.', layers.size()) + 1 : 0;
        std::vector<Tensor> parts;
        if (start != 0) {
            parts = replace(tensor, std::string_view(tensor.name).substr(start));
        }
        for (Tensor &part : parts) {
            part.name.insert(0, tensor.name, 0, start);
            successors[tensor.name].push_back(part.name);
        }
        if (parts.empty()) {
            parts.push_back(std::move(tensor));
        }
        for (Tensor &part : parts) {
            if (!names.insert(part.name).second) {
                throw std::invalid_argument(
                    fmt::format("tensor {} occurs twice, in two forms", part.name));
            }
            model.tensors.push_back(std::move(part));
        }
    }
    rename_rotated(model.metadata, successors);
}

// Returns ".weight" or ".bias" if `name` is `stem` with that suffix, and otherwise nothing.
std::string_view suffix_after(std::string_view stem, std::string_view name) {
    const std::string_view rest = name.starts_with(stem) ? name.substr(stem.size()) : "";
    return rest == ".weight" || rest == ".bias" ? rest : "";
}

Tensor under_name(Tensor tensor, std::string_view stem, std::string_view suffix) {
    tensor.name = fmt::format("{}{}", stem, suffix);
    return tensor;
}

// Files with split matrices describe the cache as one head, which is the latent and the rotated
// key.
void use_keys_of_split_latents(Metadata &metadata) {
    const std::string prefix = "deepseek2.attention.";
    const auto latent = metadata.get<uint32_t>(prefix + "kv_lora_rank");
    for (const char *length : {"key_length", "value_length"}) {
        metadata.set(prefix + length + "_mla", metadata.get<uint32_t>(prefix + length));
    }
    metadata.set(prefix + "key_length",
                 latent + metadata.get<uint32_t>("deepseek2.rope.dimension_count"));
    metadata.set(prefix + "value_length", latent);
    metadata.set(prefix + "head_count_kv", 1U);
}

} // namespace

void rename_layer_tensors(Model &model, std::span<const OtherName> names) {
    replace_layer_tensors(model, [&](const Tensor &tensor, std::string_view name) {
        for (const auto &[other, usual] : names) {
            const std::string_view suffix = suffix_after(other, name);
            const bool has_suffix = usual.find('.') != std::string_view::npos;
            if (name == other || (!suffix.empty() && !has_suffix)) {
                return std::vector{under_name(tensor, usual, suffix)};
            }
        }
        return std::vector<Tensor>();
    });
}

void split_attention_matrices(Model &model) {
    replace_layer_tensors(model, [&](const Tensor &joined, std::string_view name) {
        const std::string_view suffix = suffix_after("attn_qkv", name);
        if (suffix.empty()) {
            return std::vector<Tensor>();
        }
        const std::string key =
            model.metadata.get<std::string>("general.architecture") + ".attention.head_count";
        const auto heads = model.metadata.get<uint32_t>(key);
        const uint64_t kv_heads = model.metadata.find<uint32_t>(key + "_kv").value_or(heads);
        const uint64_t all_heads = heads + 2 * kv_heads;
        if (heads == 0 || kv_heads == 0 || row_count(joined) % all_heads != 0) {
            throw std::invalid_argument(
                fmt::format("tensor {} has {} rows, which {} and {}_kv do not divide into heads",
                            joined.name, row_count(joined), key, key));
        }
        const uint64_t queries = row_count(joined) / all_heads * heads;
        const uint64_t keys = row_count(joined) / all_heads * kv_heads;
        return std::vector{under_name(row_range(joined, 0, queries), "attn_q", suffix),
                           under_name(row_range(joined, queries, keys), "attn_k", suffix),
                           under_name(row_range(joined, queries + keys, keys), "attn_v", suffix)};
    });
}

void split_alternating_experts(Model &model) {
    replace_layer_tensors(model, [](const Tensor &joined, std::string_view name) {
        const std::string_view suffix = suffix_after("ffn_gate_up_exps", name);
        if (suffix.empty()) {
            return std::vector<Tensor>();
        }
        const auto part = [&](uint64_t turn) {
            return suffix == ".bias" ? alternate_columns(joined, turn)
                                     : alternate_rows(joined, 1, turn);
        };
        return std::vector{under_name(part(0), "ffn_gate_exps", suffix),
                           under_name(part(1), "ffn_up_exps", suffix)};
    });
}

void split_delta_net_matrices(Model &model) {
    replace_layer_tensors(model, [&](const Tensor &joined, std::string_view name) {
        if (name != "ssm_in.weight") {
            return std::vector<Tensor>();
        }
        const uint64_t heads = model.metadata.get<uint32_t>("qwen3next.ssm.group_count");
        const uint64_t key = model.metadata.get<uint32_t>("qwen3next.ssm.state_size");
        const uint64_t values =
            model.metadata.get<uint32_t>("qwen3next.ssm.inner_size") / std::max<uint64_t>(heads, 1);
        const std::vector runs = {key, key, values, values};
        return std::vector{
            under_name(ungrouped_rows(joined, heads, runs, 0, 3), "attn_qkv", ".weight"),
            under_name(ungrouped_rows(joined, heads, runs, 3, 1), "attn_gate", ".weight")};
    });
}

void split_qwen4_matrices(Model &model) {
    struct Joined {
        std::string_view name;
        std::string_view first;
        std::string_view second;
        const char *rows_of_second; // a key
    };
    constexpr Joined table[] = {
        {"attn_qkv_gate.weight", "attn_qkv", "attn_gate", "qwen4exp.ssm.inner_size"},
        {"ssm_beta_alpha.weight", "ssm_beta", "ssm_alpha", "qwen4exp.ssm.time_step_rank"},
        {"hc_attn_down_inject.weight", "hc_attn_down", "hc_attn_inject",
         "qwen4exp.hyper_connection.count"},
        {"hc_ffn_down_inject.weight", "hc_ffn_down", "hc_ffn_inject",
         "qwen4exp.hyper_connection.count"},
    };
    replace_layer_tensors(model, [&](const Tensor &tensor, std::string_view name) {
        const Joined *joined = std::ranges::find(table, name, &Joined::name);
        if (joined == std::end(table)) {
            return std::vector<Tensor>();
        }
        const uint64_t last = model.metadata.get<uint32_t>(joined->rows_of_second);
        const uint64_t first = row_count(tensor) - std::min(last, row_count(tensor));
        return std::vector{under_name(row_range(tensor, 0, first), joined->first, ".weight"),
                           under_name(row_range(tensor, first, last), joined->second, ".weight")};
    });
}

void split_latent_matrices(Model &model) {
    const bool is_split = model.find_tensor("blk.0.attn_k_b.weight") != nullptr; // Some have both.
    replace_layer_tensors(model, [&](const Tensor &joined, std::string_view name) {
        if (name != "attn_kv_b.weight" || is_split) {
            return std::vector<Tensor>();
        }
        const auto size = [&](const std::string &key) {
            return model.metadata.get<uint32_t>("deepseek2." + key);
        };
        const uint32_t heads = size("attention.head_count");
        const uint32_t plain = size("attention.key_length") - size("rope.dimension_count");
        return std::vector{
            under_name(latent_key_matrices(joined, heads, plain), "attn_k_b", ".weight"),
            under_name(latent_value_matrices(joined, heads, plain), "attn_v_b", ".weight")};
    });
    if (!is_split && model.find_tensor("blk.0.attn_k_b.weight")) {
        use_keys_of_split_latents(model.metadata);
    }
}

void drop_tokens_without_embeddings(Model &model) {
    const Tensor *embeddings = model.find_tensor("token_embd.weight");
    if (!embeddings || embeddings->shape.size() != 2) {
        return;
    }
    const uint64_t count = row_count(*embeddings);
    for (const std::string_view key :
         {"tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"}) {
        const Value *whole = model.metadata.find_value(key);
        if (!whole || !whole->is_array || whole->size() <= count) {
            continue;
        }
        Value kept{.type = whole->type, .is_array = true, .numbers = whole->numbers};
        kept.numbers.resize(count * element_bytes(kept.type));
        for (size_t id = 0; id < count && kept.type == ValueType::string; ++id) {
            kept.strings.push_back(whole->strings[id]);
        }
        model.metadata.set(key, std::move(kept));
    }
}

} // namespace backplane
