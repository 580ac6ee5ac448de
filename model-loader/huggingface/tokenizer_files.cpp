#include "tokenizer_files.hpp"

#include <algorithm>

#include "file.hpp"
#include "folder.hpp"
#include "pre_tokenizers.hpp"
#include "special_tokens.hpp"
#include "vocabulary_files.hpp"

namespace backplane::huggingface {
namespace {

namespace fs = std::filesystem;

// Stores the steps both in full, and as nearly as GGUF's own keys can say it.
void add_steps(const Pipeline &pipeline, Metadata &metadata) {
    for (const auto &[key, value] : pipeline.keys.entries()) {
        metadata.set(key, value);
    }
    if (pipeline.subwords == Subwords::wordpiece) {
        return;
    }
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

// Transformers 5 ignores these switches beside a tokenizer.json. But models were published for
// transformers 4, in which they overrule that file, as they do in llama.cpp's converter.
void add_text_ends(const JsonNode &settings, const Pipeline &pipeline, Metadata &metadata) {
    metadata.set("tokenizer.ggml.add_bos_token",
                 settings["add_bos_token"].flag_or(pipeline.leading_token.has_value()));
    if (const bool adds_eos =
            settings["add_eos_token"].flag_or(pipeline.trailing_token.has_value());
        adds_eos || pipeline.subwords != Subwords::bpe) {
        metadata.set("tokenizer.ggml.add_eos_token", adds_eos);
    }
}

// Drops the byte order mark of some editors, which would become part of every prompt.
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

// Reads one id or a list of them. Published files also have -1 and ids beyond the vocabulary here.
std::vector<int32_t> ids_in_vocabulary(const JsonNode &list, const Metadata &metadata) {
    const size_t token_count = metadata.get_strings("tokenizer.ggml.tokens").size();
    std::vector<int32_t> ids;
    for (const JsonNode &id : list.is_array() ? list.members() : std::vector{list}) {
        if (id.is_string()) {
            throw id.must_be("the number of a token");
        }
        if (id.is_index_below(token_count)) {
            ids.push_back(static_cast<int32_t>(id.token_id()));
        }
    }
    return ids;
}

// Transformers stops at any of a list of tokens, where GGUF's usual key holds one.
void add_further_endings(const std::vector<int32_t> &ids, Metadata &metadata) {
    constexpr std::string_view eos_key = "tokenizer.ggml.eos_token_id";
    if (!ids.empty() && !metadata.contains(eos_key)) {
        metadata.set(eos_key, static_cast<uint32_t>(ids.front()));
    }
    if (std::ranges::any_of(ids,
                            [&](int32_t id) { return id != metadata.get<int32_t>(eos_key); })) {
        metadata.set("tokenizer.ggml.eos_token_ids", ids);
    }
}

// Only what the file names is a recommendation. In particular, most files without do_sample were
// written by transformers with nobody's choice in them, so they do not ask for greedy decoding.
void add_sampling(const JsonNode &generation, Metadata &metadata) {
    constexpr double absurd = 1e6;
    const auto add = [&](std::string_view name, std::string_view key, double lowest,
                         double highest) {
        if (const JsonNode value = generation[name]) {
            metadata.set(key, static_cast<float>(value.number(lowest, highest)));
        }
    };
    add("temperature", "general.sampling.temp", 0, absurd);
    add("top_p", "general.sampling.top_p", 0, 1);
    add("min_p", "general.sampling.min_p", 0, 1);
    add("repetition_penalty", "general.sampling.penalty_repeat", 1 / absurd, absurd);
    if (const JsonNode count = generation["top_k"]) { // Files for vLLM turn it off with -1.
        const bool is_off = count.number(-1, INT32_MAX) == -1;
        metadata.set("general.sampling.top_k",
                     static_cast<uint32_t>(is_off ? 0 : count.integer(0, INT32_MAX)));
    }
    if (!generation["do_sample"].flag_or(true)) {
        metadata.set("general.sampling.temp", 0.0f);
    }
}

} // namespace

void translate_tokenizer(const fs::path &folder, const JsonNode &config, uint32_t token_count,
                         Metadata &metadata) {
    const bool has_json = fs::exists(folder / tokenizer_file);
    const bool has_pieces = !has_json && fs::exists(folder / sentencepiece_file);
    if (!has_json && !has_pieces && !fs::exists(folder / tiktoken_file)) {
        throw FileError(
            folder, "the folder has no tokenizer.json or tokenizer.model; download one, or have "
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
        has_json ? read_tokenizer_json(folder / tokenizer_file, token_count, added_tokens, special,
                                       metadata)
        : has_pieces
            ? read_tokenizer_model(folder, token_count, settings, special, metadata)
            : read_tiktoken_model(folder / tiktoken_file, token_count, settings, special, metadata);
    if (const JsonNode space = settings["add_prefix_space"];
        space && pipeline.subwords == Subwords::bpe) {
        pipeline.set_adds_space(space.flag());
    }
    add_steps(pipeline, metadata);
    special.add_class_defaults(settings, config, metadata.get_strings("tokenizer.ggml.tokens"));
    special.store(config, pipeline, metadata);
    if (has_pieces) { // The classes that read such a file put a BOS before each text.
        pipeline.leading_token = metadata.find<uint32_t>("tokenizer.ggml.bos_token_id");
    }
    add_text_ends(settings, pipeline, metadata);
    add_chat_templates(folder, settings, metadata);
}

void translate_generation_config(const std::filesystem::path &folder, const JsonNode &config,
                                 Metadata &metadata) {
    const JsonNode generation = JsonNode::read_if_present(folder / "generation_config.json");
    const JsonNode endings = generation["eos_token_id"];
    add_further_endings(
        ids_in_vocabulary(endings ? endings : text_setting(config, "eos_token_id"), metadata),
        metadata);
    if (const auto ids = ids_in_vocabulary(generation["suppress_tokens"], metadata); !ids.empty()) {
        metadata.set("tokenizer.ggml.suppress_tokens", ids);
    }
    add_sampling(generation, metadata);
}

} // namespace backplane::huggingface
