#include "generation_config.hpp"

#include <algorithm>

#include "special_tokens.hpp"

namespace backplane::huggingface {
namespace {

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
