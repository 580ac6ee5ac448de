#include "tokenizer_files.hpp"

#include "file.hpp"
#include "folder.hpp"
#include "pre_tokenizers.hpp"
#include "special_tokens.hpp"
#include "tokenizer_json.hpp"

namespace backplane::huggingface {
namespace {

namespace fs = std::filesystem;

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

void add_text_ends(const JsonNode &settings, const Pipeline &pipeline, Metadata &metadata) {
    metadata.set("tokenizer.ggml.add_bos_token",
                 settings["add_bos_token"].flag_or(pipeline.leading_token.has_value()));
    if (settings["add_eos_token"].flag_or(pipeline.trailing_token.has_value())) {
        metadata.set("tokenizer.ggml.add_eos_token", true);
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
    if (!fs::exists(folder / tokenizer_file)) {
        throw FileError(folder, "the folder has no tokenizer.json; download it, or have "
                                "transformers write it with the tokenizer's save_pretrained()");
    }
    const JsonNode settings = JsonNode::read_if_present(folder / "tokenizer_config.json");
    const JsonNode added_tokens = settings["added_tokens_decoder"];
    SpecialTokens special;
    special.read(settings);
    if (!added_tokens) { // Beside that list, transformers takes the older file to be out of date.
        special.read(JsonNode::read_if_present(folder / "special_tokens_map.json"));
    }
    Pipeline pipeline =
        read_tokenizer_json(folder / tokenizer_file, token_count, added_tokens, special, metadata);
    if (const JsonNode space = settings["add_prefix_space"]) {
        pipeline.set_adds_space(space.flag());
    }
    add_steps(pipeline, metadata);
    special.store(config, pipeline, metadata);
    add_text_ends(settings, pipeline, metadata);
    add_chat_templates(folder, settings, metadata);
}

} // namespace backplane::huggingface
