#include "tokenizer_pipeline.hpp"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <map>

#include "base64.hpp"
#include "embedder_keys.hpp"
#include "pre_tokenizers.hpp"
#include "token_spelling.hpp"

namespace backplane::huggingface {
namespace {

using Kind = TextStep::Kind;
using Steps = std::vector<TextStep>;

// A stage is absent, one step, or a Sequence with its stages under `list_key`.
std::vector<JsonNode> steps_of(const JsonNode &stage, std::string_view list_key) {
    if (!stage) {
        return {};
    }
    if (stage["type"].text() != "Sequence") {
        return {stage};
    }
    std::vector<JsonNode> steps;
    for (const JsonNode &member : stage[list_key].members()) {
        std::ranges::move(steps_of(member, list_key), std::back_inserter(steps));
    }
    return steps;
}

bool is(const JsonNode &step, std::string_view type) {
    return step["type"].text() == type;
}

// The first files name no type, which then shows in their settings.
Subwords subwords_of(const JsonNode &model) {
    const std::string type = model["type"].text_or(model["max_input_chars_per_word"] ? "WordPiece"
                                                   : model["unk_id"]                 ? "Unigram"
                                                                                     : "BPE");
    if (type == "WordPiece") {
        return Subwords::wordpiece;
    }
    if (type == "Unigram") {
        model["byte_fallback"].require_default(false);
        return Subwords::unigram;
    }
    if (type != "BPE") {
        throw model["type"].unsupported("the kinds known are BPE, Unigram and WordPiece");
    }
    for (const char *affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
        if (!model[affix].text_or("").empty()) {
            throw model[affix].unsupported();
        }
    }
    return Subwords::bpe;
}

std::string literal_pattern(std::string_view text) {
    std::string pattern;
    for (const char c : text) {
        if (std::ispunct(static_cast<unsigned char>(c))) {
            pattern += '\\';
        }
        pattern += c;
    }
    return pattern;
}

// In Oniguruma's dialect, which is ours, ^ and $ match at every line. In that of fancy_regex they
// match only at the ends of the text, unless the pattern says otherwise.
std::string with_text_anchors(std::string_view pattern) {
    if (pattern.find("(?m") != std::string_view::npos) {
        return std::string(pattern);
    }
    std::string result;
    for (int class_depth = 0; !pattern.empty();) {
        const std::string_view atom = pattern.substr(0, pattern.front() == '\\' ? 2 : 1);
        class_depth = std::max(0, class_depth + (atom == "[") - (atom == "]"));
        if (class_depth == 0 && (atom == "^" || atom == "$")) {
            result += atom == "^" ? R"(\A)" : R"(\z)";
        } else {
            result += atom;
        }
        pattern.remove_prefix(atom.size());
    }
    return result;
}

std::string pattern_of(const JsonNode &step) {
    const JsonNode regex = step["pattern"]["Regex"];
    if (!regex) {
        return literal_pattern(step["pattern"]["String"].text());
    }
    if (!regex.is_object()) { // Version 2.0 of the format names the dialect beside the pattern.
        return regex.text();
    }
    const std::string syntax = regex["syntax"].text_or("fancy_regex");
    if (syntax != "fancy_regex" && syntax != "oniguruma") {
        throw regex["syntax"].unsupported();
    }
    const std::string pattern = regex["pattern"].text();
    return syntax == "oniguruma" ? pattern : with_text_anchors(pattern);
}

void add_strip(bool strips_left, bool strips_right, Steps &steps) {
    if (strips_left) {
        steps.push_back({Kind::replace, R"(\A\s+)"});
    }
    if (strips_right) { // tried once for each run of spaces
        steps.push_back({Kind::replace, R"((?<!\s)\s++\z)"});
    }
}

void add_normalizer(const JsonNode &step, Steps &steps) {
    static const std::map<std::string, TextStep, std::less<>> plain = {
        {"NFC", {Kind::nfc}},
        {"NFD", {Kind::nfd}},
        {"NFKC", {Kind::nfkc}},
        {"NFKD", {Kind::nfkd}},
        {"Lowercase", {Kind::lowercase}},
        {"StripAccents", {Kind::replace, R"(\p{M})"}},
        {"ByteLevel", {Kind::spell_bytes}},
    };
    if (const auto found = plain.find(step["type"].text()); found != plain.end()) {
        steps.push_back(found->second);
    } else if (is(step, "Prepend")) {
        steps.push_back({.kind = Kind::prepend, .text = step["prepend"].text()});
    } else if (is(step, "Replace")) {
        steps.push_back({Kind::replace, pattern_of(step), step["content"].text()});
    } else if (is(step, "Strip")) {
        add_strip(step["strip_left"].flag_or(true), step["strip_right"].flag_or(true), steps);
    } else {
        throw step["type"].unsupported();
    }
}

void add_character_map(const JsonNode &map, Pipeline &pipeline) {
    const std::optional<std::string> bytes = from_base64(map.text_or(""));
    if (!bytes || pipeline.keys.contains(character_map_key)) {
        throw map.must_be("base64, and the only such map");
    }
    store_character_map(*bytes, pipeline.keys);
    pipeline.steps.push_back({Kind::map_characters});
}

TextStep split_step(const JsonNode &step, const std::string &pattern) {
    const std::string behavior = step["behavior"].text_or("Isolated");
    if (behavior == "Isolated") {
        return {Kind::isolate, pattern};
    }
    if (behavior == "Contiguous") {
        return {Kind::isolate, "(?:" + pattern + ")++"};
    }
    if (behavior == "Removed") {
        return {step["invert"].flag_or(false) ? Kind::keep : Kind::remove, pattern};
    }
    step["invert"].require_default(false);
    if (behavior == "MergedWithPrevious") {
        return {Kind::cut_after, pattern};
    }
    if (behavior == "MergedWithNext") {
        return {Kind::cut_before, pattern};
    }
    throw step["behavior"].unsupported();
}

// Puts SentencePiece's mark in place of each match of `spaces`, and before the pieces that `scheme`
// names.
void add_space_marks(const JsonNode &step, const std::string &spaces, std::string_view scheme,
                     Steps &steps) {
    const std::string mark(space_mark);
    if (step["replacement"].text() != mark) {
        throw step["replacement"].unsupported();
    }
    steps.push_back({Kind::replace, spaces, mark});
    if (scheme != "never") {
        steps.push_back(
            {.kind = scheme == "first" ? Kind::prefix_first : Kind::prefix, .text = mark});
    }
}

void add_metaspace(const JsonNode &step, Steps &steps) {
    const bool adds_space = step["add_prefix_space"].flag_or(true);
    add_space_marks(step, " ", adds_space ? step["prepend_scheme"].text_or("always") : "never",
                    steps);
    if (step["split"].flag_or(true)) {
        steps.push_back({Kind::cut_before, std::string(space_mark)});
    }
}

// Version 2.0 of the format has this stage for what Metaspace and ByteLevel did to spaces.
void add_piece_normalizer(const JsonNode &step, Steps &steps) {
    if (is(step, "PrefixSpace")) {
        steps.push_back({.kind = Kind::prefix, .text = " "});
        return;
    }
    if (!is(step, "Metaspace")) {
        throw step["type"].unsupported();
    }
    const std::string scheme = step["prepend"].text_or("always");
    const std::string match = step["whitespace_match"].text_or("only_space");
    if (match == "only_space") {
        add_space_marks(step, " ", scheme, steps);
    } else if (match == "any_unicode") { // A word that has the mark already gets no second one.
        add_strip(true, true, steps);
        add_space_marks(step, fmt::format(R"(\s+{}?)", space_mark), scheme, steps);
    } else {
        throw step["whitespace_match"].unsupported();
    }
}

void add_byte_level(const JsonNode &step, Steps &steps) {
    if (step["add_prefix_space"].flag_or(false)) {
        steps.push_back({.kind = Kind::prefix, .text = " "});
    }
    if (step["use_regex"].flag_or(true)) {
        steps.push_back({Kind::isolate, std::string(gpt2_pattern)});
    }
    steps.push_back({Kind::spell_bytes});
}

void add_pre_tokenizer(const JsonNode &step, Steps &steps) {
    if (is(step, "ByteLevel")) {
        add_byte_level(step, steps);
    } else if (is(step, "Metaspace")) {
        add_metaspace(step, steps);
    } else if (is(step, "Split")) {
        steps.push_back(split_step(step, pattern_of(step)));
    } else if (is(step, "Punctuation")) {
        steps.push_back(split_step(step, R"([\p{P}$+<=>^`|~])"));
    } else if (is(step, "Digits")) {
        const bool is_single = step["individual_digits"].flag_or(false);
        steps.push_back({Kind::isolate, std::string(digit_pattern) + (is_single ? "" : "+")});
    } else if (is(step, "Whitespace")) {
        steps.push_back({Kind::keep, R"([\w\x{200c}\x{200d}]+|[^\w\x{200c}\x{200d}\s]+)"});
    } else if (is(step, "WhitespaceSplit")) {
        steps.push_back({Kind::remove, R"(\s+)"});
    } else if (is(step, "CharDelimiterSplit")) {
        steps.push_back({Kind::remove, literal_pattern(step["delimiter"].text())});
    } else {
        throw step["type"].unsupported();
    }
}

void check_sentencepiece(const JsonNode &tokenizer, const Pipeline &pipeline) {
    if (std::ranges::none_of(pipeline.steps, [](const TextStep &step) {
            return step.kind == Kind::replace && step.text == space_mark;
        })) {
        throw tokenizer["pre_tokenizer"].unsupported(
            "a vocabulary must be byte-level, or mark spaces as SentencePiece does");
    }
    if (pipeline.subwords == Subwords::unigram) {
        return;
    }
    if (const JsonNode fallback = tokenizer["model"]["byte_fallback"]; !fallback.flag_or(false)) {
        throw fallback.unsupported("SentencePiece vocabularies need it to be true");
    }
    tokenizer["model"]["ignore_merges"].require_default(false);
}

bool is_leading_space(const TextStep &step) {
    return step.kind != Kind::replace && (step.text == " " || step.text == space_mark);
}

// The template for a single text may put one token before it and one after.
void recognize_template(const JsonNode &step, Pipeline &pipeline) {
    std::optional<uint32_t> *side = &pipeline.leading_token;
    for (const JsonNode &item : step["single"].members()) {
        if (item["Sequence"] || item["seq"]) {
            side = &pipeline.trailing_token;
            continue;
        }
        // Version 2.0 of the format has the ids in the item itself.
        const JsonNode token =
            item["ids"] ? item : step["special_tokens"][item["SpecialToken"]["id"].text()];
        for (const JsonNode &id : token["ids"].members()) {
            if (*side) {
                throw step["single"].unsupported();
            }
            *side = id.token_id();
        }
    }
}

void set_pair_form(uint32_t separators, uint32_t second_type, Pipeline &pipeline) {
    pipeline.keys.set(pair_separators_key, separators);
    pipeline.keys.set(pair_type_key, second_type);
}

// Only encoders have a token on both sides of a text, and only they read pairs.
void recognize_pair_template(const JsonNode &items, Pipeline &pipeline) {
    uint32_t texts = 0;
    uint32_t separators = 0;
    for (const JsonNode &item : items.members()) {
        if (!item["Sequence"] && !item["seq"]) {
            separators += texts == 1 ? 1 : 0;
        } else if (++texts == 2 && pipeline.leading_token && pipeline.trailing_token) {
            const JsonNode type = (item["Sequence"] ? item["Sequence"] : item)["type_id"];
            set_pair_form(separators, type ? type.token_id() : 0, pipeline);
        }
    }
}

uint32_t id_of_pair(const JsonNode &token) {
    const std::vector<JsonNode> pair = token.members();
    if (pair.size() != 2) {
        throw token.must_be("a token and its id");
    }
    return pair[1].token_id();
}

void read_wordpiece_settings(const JsonNode &tokenizer, Metadata &keys) {
    const auto only_step = [&](std::string_view stage, std::string_view list, const char *type) {
        const std::vector<JsonNode> steps = steps_of(tokenizer[stage], list);
        if (steps.size() != 1 || !is(steps[0], type)) {
            throw tokenizer[stage].unsupported(fmt::format("WordPiece runs with {} alone", type));
        }
        return steps[0];
    };
    const JsonNode normalizer = only_step("normalizer", "normalizers", "BertNormalizer");
    only_step("pre_tokenizer", "pretokenizers", "BertPreTokenizer");
    normalizer["clean_text"].require_default(true);
    const JsonNode model = tokenizer["model"];
    if (const JsonNode prefix = model["continuing_subword_prefix"]; prefix.text_or("##") != "##") {
        throw prefix.must_be("'##'");
    }
    const bool lowercases = normalizer["lowercase"].flag_or(true);
    keys.set(lowercase_key, lowercases);
    keys.set(strip_accents_key, normalizer["strip_accents"].flag_or(lowercases));
    keys.set(split_ideographs_key, normalizer["handle_chinese_chars"].flag_or(true));
    keys.set(max_word_length_key, model["max_input_chars_per_word"].size_or(100));
}

void read_steps(const JsonNode &tokenizer, Pipeline &pipeline) {
    for (const JsonNode &step : steps_of(tokenizer["normalizer"], "normalizers")) {
        if (is(step, "Precompiled") && pipeline.subwords == Subwords::unigram) {
            add_character_map(step["precompiled_charsmap"], pipeline);
        } else {
            add_normalizer(step, pipeline.steps);
        }
    }
    if (const JsonNode step = tokenizer["piece_normalizer"]) {
        add_piece_normalizer(step, pipeline.steps);
    }
    for (const JsonNode &step : steps_of(tokenizer["pre_tokenizer"], "pretokenizers")) {
        add_pre_tokenizer(step, pipeline.steps);
    }
    if (tokenizer["model"]["byte_level"].flag_or(false)) {
        pipeline.steps.push_back({Kind::spell_bytes});
    }
    pipeline.is_byte_level =
        std::ranges::count(pipeline.steps, Kind::spell_bytes, &TextStep::kind) > 0;
    if (!pipeline.is_byte_level) {
        check_sentencepiece(tokenizer, pipeline);
    }
    if (const JsonNode ignores = tokenizer["model"]["ignore_merges"]) {
        pipeline.ignores_merges = ignores.flag();
    }
}

} // namespace

bool Pipeline::adds_space() const {
    return std::ranges::any_of(steps, is_leading_space);
}

void Pipeline::set_adds_space(bool wanted) {
    if (!wanted) {
        std::erase_if(steps, is_leading_space);
    } else if (!adds_space()) {
        steps.insert(steps.begin(),
                     {.kind = is_byte_level ? Kind::prefix : Kind::prefix_first, .text = " "});
    }
}

Pipeline translate_pipeline(const JsonNode &tokenizer) {
    if (const std::string version = tokenizer["version"].text_or("1.0");
        version != "1.0" && version != "2.0") {
        throw tokenizer["version"].unsupported("the versions known are 1.0 and 2.0");
    }
    Pipeline pipeline{.subwords = subwords_of(tokenizer["model"])};
    if (pipeline.subwords == Subwords::wordpiece) {
        read_wordpiece_settings(tokenizer, pipeline.keys);
    } else {
        read_steps(tokenizer, pipeline);
    }
    for (const JsonNode &step : steps_of(tokenizer["post_processor"], "processors")) {
        if (is(step, "TemplateProcessing")) {
            recognize_template(step, pipeline);
            recognize_pair_template(step["pair"], pipeline);
        } else if (is(step, "BertProcessing") || is(step, "RobertaProcessing")) {
            pipeline.leading_token = id_of_pair(step["cls"]);
            pipeline.trailing_token = id_of_pair(step["sep"]);
            set_pair_form(is(step, "BertProcessing") ? 1 : 2, is(step, "BertProcessing") ? 1 : 0,
                          pipeline);
        } else if (!is(step, "ByteLevel")) { // which only adjusts offsets
            throw step["type"].unsupported();
        }
    }
    return pipeline;
}

} // namespace backplane::huggingface
