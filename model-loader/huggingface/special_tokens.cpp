#include "special_tokens.hpp"

namespace backplane::huggingface {
namespace {

struct RoleKey {
    std::string_view role;
    std::string_view key;
};

constexpr RoleKey role_keys[] = {
    {"bos_token", "tokenizer.ggml.bos_token_id"},
    {"eos_token", "tokenizer.ggml.eos_token_id"},
    {"unk_token", "tokenizer.ggml.unknown_token_id"},
    {"pad_token", "tokenizer.ggml.padding_token_id"},
    {"sep_token", "tokenizer.ggml.seperator_token_id"}, // GGUF spells it so.
    {"mask_token", "tokenizer.ggml.mask_token_id"},
};

// What transformers' classes of tokenizers give a role that no file names.
struct ClassDefault {
    std::string_view class_name; // its start
    std::string_view model_type; // likewise, for a folder that names no class
    std::string_view role;
    std::string_view text;
};

constexpr ClassDefault class_defaults[] = {
    {"GPT2", "gpt2", "bos_token", "<|endoftext|>"}, {"GPT2", "gpt2", "eos_token", "<|endoftext|>"},
    {"GPT2", "gpt2", "unk_token", "<|endoftext|>"}, {"Qwen", "qwen", "eos_token", "<|endoftext|>"},
    {"Qwen", "qwen", "unk_token", "<|endoftext|>"}, {"Qwen", "qwen", "pad_token", "<|endoftext|>"},
    {"Llama", "llama", "bos_token", "<s>"},         {"Llama", "llama", "eos_token", "</s>"},
    {"Llama", "llama", "unk_token", "<unk>"},       {"Gemma", "gemma", "bos_token", "<bos>"},
    {"Gemma", "gemma", "eos_token", "<eos>"},       {"Gemma", "gemma", "unk_token", "<unk>"},
    {"Gemma", "gemma", "pad_token", "<pad>"},       {"Gemma", "gemma", "mask_token", "<mask>"},
};

// A token is saved as its text, or as an object with its options.
std::string text_of_token(const JsonNode &token) {
    return token.is_object() ? token["content"].text() : token.text();
}

std::optional<uint32_t> id_of_text(std::string_view text, const StringList &tokens) {
    for (uint32_t id = 0; id < tokens.size(); ++id) {
        if (tokens[id] == text) {
            return id;
        }
    }
    return std::nullopt;
}

// Published files also have lists, -1 and ids beyond the vocabulary in config.json.
std::optional<uint32_t> id_in_config(std::string_view role, const JsonNode &config, size_t count) {
    const JsonNode id = text_setting(config, fmt::format("{}_id", role));
    return id.is_index_below(count) ? std::optional(id.token_id()) : std::nullopt;
}

} // namespace

JsonNode text_setting(const JsonNode &config, std::string_view key) {
    return config[key] ? config[key] : config["text_config"][key];
}

void SpecialTokens::read_role(const JsonNode &token) {
    if (token.is_null()) {
        by_role_[token.key()] = {};
    } else if (token.is_string() || (token.is_object() && token["content"])) {
        by_role_[token.key()] = {text_of_token(token)};
    }
}

void SpecialTokens::read(const JsonNode &roles) {
    for (const JsonNode &entry : roles.members()) {
        if (entry.key().ends_with("_token")) { // Switches such as add_bos_token are passed over.
            read_role(entry);
        }
    }
    for (const char *group :
         {"additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"}) {
        const JsonNode tokens = roles[group];
        std::vector<std::string> list;
        for (const JsonNode &token : tokens.members()) {
            if (tokens.is_object()) {
                read_role(token);
            } else {
                list.push_back(text_of_token(token));
            }
        }
        if (!list.empty()) { // Transformers 5 saves it as extra_special_tokens.
            by_role_["additional_special_tokens"] = std::move(list);
        }
    }
}

void SpecialTokens::read_defaults(const JsonNode &roles) {
    SpecialTokens defaults;
    defaults.read(roles);
    by_role_.merge(defaults.by_role_);
}

void SpecialTokens::add_class_defaults(const JsonNode &settings, const JsonNode &config,
                                       const StringList &tokens) {
    const JsonNode name = settings["tokenizer_class"];
    for (const auto &[class_name, model_type, role, text] : class_defaults) {
        const bool applies = name.is_string()
                                 ? name.text().starts_with(class_name)
                                 : config["model_type"].text_or("").starts_with(model_type);
        if (applies && !id_in_config(role, config, tokens.size()) && id_of_text(text, tokens)) {
            by_role_.try_emplace(std::string(role), 1, std::string(text));
        }
    }
}

std::vector<std::string_view> SpecialTokens::texts() const {
    std::vector<std::string_view> all;
    for (const auto &[role, tokens] : by_role_) {
        all.insert(all.end(), tokens.begin(), tokens.end());
    }
    return all;
}

void SpecialTokens::store(const JsonNode &config, const Pipeline &pipeline,
                          Metadata &metadata) const {
    auto unsaid = by_role_;
    for (const auto &[role, key] : role_keys) {
        const StringList &tokens = metadata.get_strings("tokenizer.ggml.tokens");
        const auto named = unsaid.find(std::string(role));
        const bool has_text = named != unsaid.end() && !named->second.empty();

        // GGUF's BOS and EOS are also the tokens that are put around a text.
        std::optional<uint32_t> id = role == "bos_token"   ? pipeline.leading_token
                                     : role == "eos_token" ? pipeline.trailing_token
                                                           : std::nullopt;
        if (!id && has_text) {
            id = id_of_text(named->second[0], tokens);
        }
        if (!id) {
            id = id_in_config(role, config, tokens.size());
        }
        if (!id) {
            continue;
        }
        if (has_text && *id < tokens.size() && tokens[*id] == named->second[0]) {
            unsaid.erase(named);
        } else if (named != unsaid.end() && !has_text) {
            named->second = {""}; // A template prints nothing for it, whatever config.json has.
        }
        metadata.set(key, *id);
    }

    StringList pairs;
    for (const auto &[role, tokens] : unsaid) {
        for (const std::string &text : tokens) {
            pairs.push_back(role);
            pairs.push_back(text);
        }
    }
    if (!pairs.empty()) {
        metadata.set("tokenizer.backplane.template_tokens", std::move(pairs));
    }
}

} // namespace backplane::huggingface
