#include "tokenizer_files.hpp"

#include <algorithm>

#include "file.hpp"
#include "pre_tokenizers.hpp"
#include "tokenizer_json.hpp"

namespace backplane::huggingface {
namespace {

namespace fs = std::filesystem;

// The config.json of a multimodal model may keep a setting with the others of its language model.
JsonNode text_setting(const JsonNode &config, std::string_view key) {
    return config[key] ? config[key] : config["text_config"][key];
}

// tokenizer_config.json spells a special token, and config.json may give its id instead.
std::optional<uint32_t> special_id(std::string_view role, const JsonNode &settings,
                                   const JsonNode &config, const StringList &tokens) {
    if (const JsonNode token = settings[fmt::format("{}_token", role)]) {
        const std::string text = token.is_string() ? token.text() : token["content"].text();
        for (uint32_t id = 0; id < tokens.size(); ++id) {
            if (tokens[id] == text) {
                return id;
            }
        }
    }
    // Published files also have lists, -1 and ids beyond the vocabulary here.
    const JsonNode id = text_setting(config, fmt::format("{}_token_id", role));
    return id.is_index_below(tokens.size()) ? std::optional(id.token_id()) : std::nullopt;
}

// Both in full, and as nearly as GGUF's own keys can say it.
void add_steps(const Pipeline &pipeline, Metadata &metadata) {
    store_text_steps(pipeline.steps, metadata);
    if (!pipeline.is_byte_level) {
        metadata.set("tokenizer.ggml.pre", "default");
        metadata.set("tokenizer.ggml.add_space_prefix", pipeline.adds_space());
        return;
    }
    metadata.set("tokenizer.ggml.pre", pre_tokenizer_like(pipeline.steps).names.front());
    if (pipeline.ignores_merges) { // which older libraries dropped on saving
        metadata.set(ignore_merges_key, *pipeline.ignores_merges);
    }
}

void add_special_tokens(const JsonNode &settings, const JsonNode &config, const Pipeline &pipeline,
                        Metadata &metadata) {
    const auto add = [&](std::string_view key, std::string_view role,
                         std::optional<uint32_t> from_template) {
        const StringList &tokens = metadata.get_strings("tokenizer.ggml.tokens");
        if (const auto id =
                from_template ? from_template : special_id(role, settings, config, tokens)) {
            metadata.set(key, *id);
        }
    };
    add("tokenizer.ggml.bos_token_id", "bos", pipeline.leading_token);
    add("tokenizer.ggml.eos_token_id", "eos", pipeline.trailing_token);
    add("tokenizer.ggml.unknown_token_id", "unk", {});
    add("tokenizer.ggml.padding_token_id", "pad", {});

    metadata.set("tokenizer.ggml.add_bos_token",
                 settings["add_bos_token"].flag_or(pipeline.leading_token.has_value()));
    if (settings["add_eos_token"].flag_or(pipeline.trailing_token.has_value())) {
        metadata.set("tokenizer.ggml.add_eos_token", true);
    }
}

// Transformers stops at any of a list of tokens, where GGUF's usual key holds one.
void add_further_endings(const JsonNode &endings, Metadata &metadata) {
    const size_t token_count = metadata.get_strings("tokenizer.ggml.tokens").size();
    std::vector<int32_t> ids;
    for (const JsonNode &id : endings.is_array() ? endings.members() : std::vector{endings}) {
        if (id.is_index_below(token_count)) {
            ids.push_back(static_cast<int32_t>(id.token_id()));
        }
    }
    constexpr std::string_view eos_key = "tokenizer.ggml.eos_token_id";
    if (!ids.empty() && !metadata.contains(eos_key)) {
        metadata.set(eos_key, static_cast<uint32_t>(ids.front()));
    }
    if (std::ranges::any_of(ids,
                            [&](int32_t id) { return id != metadata.get<int32_t>(eos_key); })) {
        metadata.set("tokenizer.ggml.eos_token_ids", ids);
    }
}

// Without the mark that some editors put first, which would become part of every prompt.
std::string read_template(const fs::path &path) {
    const InputFile file(path);
    if (file.size() > max_json_bytes) {
        throw FileError(path, "a template beyond the limit of {} MiB", max_json_bytes >> 20);
    }
    constexpr std::string_view byte_order_mark = "\ufeff";
    const std::string text = file.read_text(0, file.size());
    return text.substr(text.starts_with(byte_order_mark) ? byte_order_mark.size() : 0);
}

void add_chat_templates(const fs::path &folder, const JsonNode &settings, Metadata &metadata) {
    constexpr std::string_view key = "tokenizer.chat_template";
    if (const fs::path path = folder / "chat_template.jinja"; fs::exists(path)) {
        metadata.set(key, read_template(path));
        return;
    }
    // Multimodal models may have theirs only in the processor's file.
    const JsonNode templates =
        settings["chat_template"]
            ? settings["chat_template"]
            : JsonNode::read_if_present(folder / "chat_template.json")["chat_template"];
    if (templates.is_string()) {
        metadata.set(key, templates.text());
        return;
    }
    StringList other_names;
    for (const JsonNode &entry : templates.members()) {
        const std::string name = entry["name"].text();
        if (name == "default") {
            metadata.set(key, entry["template"].text());
        } else {
            metadata.set(fmt::format("{}.{}", key, name), entry["template"].text());
            other_names.push_back(name);
        }
    }
    if (!other_names.empty()) {
        metadata.set("tokenizer.chat_templates", std::move(other_names));
    }
}

} // namespace

void translate_tokenizer(const fs::path &folder, const JsonNode &config, uint32_t token_count,
                         Metadata &metadata) {
    if (!fs::exists(folder / "tokenizer.json")) {
        throw FileError(folder, "the folder has no tokenizer.json; download it, or have "
                                "transformers write it with the tokenizer's save_pretrained()");
    }
    Pipeline pipeline = read_tokenizer_json(folder / "tokenizer.json", token_count, metadata);

    const JsonNode settings = JsonNode::read_if_present(folder / "tokenizer_config.json");
    if (const JsonNode space = settings["add_prefix_space"]) {
        pipeline.set_adds_space(space.flag());
    }
    add_steps(pipeline, metadata);
    add_special_tokens(settings, config, pipeline, metadata);

    const JsonNode endings =
        JsonNode::read_if_present(folder / "generation_config.json")["eos_token_id"];
    add_further_endings(endings ? endings : text_setting(config, "eos_token_id"), metadata);
    add_chat_templates(folder, settings, metadata);
}

} // namespace backplane::huggingface
