#include "tokenizer_pipeline.hpp"

#include <algorithm>

#include "token_spelling.hpp"

namespace backplane::huggingface {
namespace {

// A stage is absent, one step, or a Sequence with its steps under `list_key`.
std::vector<JsonNode> steps_of(const JsonNode &stage, std::string_view list_key) {
    if (!stage) {
        return {};
    }
    return stage["type"].text() == "Sequence" ? stage[list_key].members() : std::vector{stage};
}

bool is(const JsonNode &step, std::string_view type) {
    return step["type"].text() == type;
}

void check_model(const JsonNode &model) {
    if (model["type"].text_or("BPE") != "BPE") {
        throw model["type"].unsupported("only BPE tokenizers are");
    }
    for (const char *affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
        if (!model[affix].text_or("").empty()) {
            throw model[affix].unsupported();
        }
    }
}

std::vector<std::string> split_patterns(const std::vector<JsonNode> &steps) {
    std::vector<std::string> patterns;
    for (const JsonNode &step : steps) {
        if (is(step, "ByteLevel") && &step == &steps.back()) {
            step["add_prefix_space"].require_default(false);
            if (step["use_regex"].flag_or(true)) {
                patterns.emplace_back(gpt2_pattern);
            }
        } else if (is(step, "Digits") && step["individual_digits"].flag_or(false)) {
            patterns.emplace_back(digit_pattern);
        } else if (is(step, "Split") && step["behavior"].text() == "Isolated" &&
                   step["pattern"]["Regex"]) {
            patterns.push_back(step["pattern"]["Regex"].text());
        } else {
            throw step.unsupported();
        }
    }
    return patterns;
}

Pipeline recognize_byte_level(const JsonNode &tokenizer, const std::vector<JsonNode> &steps) {
    if (!steps_of(tokenizer["normalizer"], "normalizers").empty()) {
        throw tokenizer["normalizer"].unsupported();
    }
    const std::vector<std::string> patterns = split_patterns(steps);
    for (const PreTokenizer &known : known_pre_tokenizers()) {
        if (std::ranges::equal(known.patterns, patterns)) {
            // Older libraries dropped ignore_merges on saving, so only its presence tells.
            if (!known.keeps_known_words) {
                tokenizer["model"]["ignore_merges"].require_default(false);
            }
            return {.byte_level = &known};
        }
    }
    throw tokenizer["pre_tokenizer"].unsupported("those of GPT-2, Llama 3, Qwen 2 and SmolLM are");
}

// Older files mark spaces in the normalizer, and newer ones in the pre-tokenizer.
Pipeline recognize_sentencepiece(const JsonNode &tokenizer, const std::vector<JsonNode> &steps) {
    Pipeline pipeline;
    bool marks_spaces = false;
    for (const JsonNode &step : steps_of(tokenizer["normalizer"], "normalizers")) {
        if (is(step, "Prepend") && step["prepend"].text() == space_mark) {
            pipeline.adds_space = true;
        } else if (is(step, "Replace") && step["pattern"]["String"].text_or("") == " " &&
                   step["content"].text() == space_mark) {
            marks_spaces = true;
        } else {
            throw step.unsupported();
        }
    }
    for (const JsonNode &step : steps) {
        if (!is(step, "Metaspace") || step["replacement"].text() != space_mark ||
            step["split"].flag_or(true)) {
            throw step.unsupported();
        }
        marks_spaces = true;
        pipeline.adds_space |= step["prepend_scheme"].text_or("always") != "never";
    }
    if (!marks_spaces) {
        throw tokenizer["pre_tokenizer"].unsupported("ByteLevel and Metaspace are");
    }
    if (const JsonNode fallback = tokenizer["model"]["byte_fallback"]; !fallback.flag_or(false)) {
        throw fallback.unsupported("SentencePiece vocabularies need it to be true");
    }
    tokenizer["model"]["ignore_merges"].require_default(false);
    return pipeline;
}

// The template for a single text may put one token before it and one after.
void recognize_template(const JsonNode &step, Pipeline &pipeline) {
    std::optional<uint32_t> *side = &pipeline.leading_token;
    for (const JsonNode &item : step["single"].members()) {
        if (item["Sequence"]) {
            side = &pipeline.trailing_token;
            continue;
        }
        const std::string name = item["SpecialToken"]["id"].text();
        for (const JsonNode &id : step["special_tokens"][name]["ids"].members()) {
            if (*side) {
                throw step["single"].unsupported();
            }
            *side = id.token_id();
        }
    }
}

} // namespace

Pipeline recognize_pipeline(const JsonNode &tokenizer) {
    check_model(tokenizer["model"]);
    const std::vector<JsonNode> steps = steps_of(tokenizer["pre_tokenizer"], "pretokenizers");
    Pipeline pipeline = !steps.empty() && is(steps.back(), "ByteLevel")
                            ? recognize_byte_level(tokenizer, steps)
                            : recognize_sentencepiece(tokenizer, steps);

    for (const JsonNode &step : steps_of(tokenizer["post_processor"], "processors")) {
        if (is(step, "TemplateProcessing")) {
            recognize_template(step, pipeline);
        } else if (!is(step, "ByteLevel")) { // which only adjusts offsets
            throw step["type"].unsupported();
        }
    }
    return pipeline;
}

} // namespace backplane::huggingface
