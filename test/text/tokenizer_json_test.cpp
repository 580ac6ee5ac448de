// The expected words and tokens are those of the Python package tokenizers.
#include <fmt/core.h>

#include "huggingface/tokenizer_files.hpp"
#include "huggingface/tokenizer_pipeline.hpp"
#include "pre_tokenizers.hpp"
#include "testing.hpp"
#include "token_spelling.hpp"
#include "tokenizer.hpp"
#include "word_splitter.hpp"

namespace backplane::test {
namespace {

using Ids = std::vector<int32_t>;
using Cases = std::vector<std::pair<std::string, std::string>>;

const std::string mark_spaces =
    R"({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})";

// Each is followed by |. The stages stand before one that makes the vocabulary SentencePiece's.
std::string words_of(const std::string &normalizer, const std::string &pre_tokenizer,
                     const std::string &text) {
    const std::string document = fmt::format(
        R"({{"normalizer": {{"type": "Sequence", "normalizers": [{}, {}]}}, "pre_tokenizer": {},
            "model": {{"byte_fallback": true}}}})",
        normalizer, R"({"type": "Replace", "pattern": {"String": "▁"}, "content": "▁"})",
        pre_tokenizer);
    std::string words;
    WordSplitter(huggingface::translate_pipeline(JsonNode::parse("tokenizer.json", document)).steps)
        .split({text}, [&](auto word) { words.append(word).append("|"); });
    return words;
}

struct Folder {
    TemporaryDirectory directory;

    Metadata load(const std::string &stages, const std::string &model, uint32_t token_count) const {
        write_file(directory / "tokenizer.json", "{" + stages + R"(, "model": {)" + model + "}}");
        Metadata metadata;
        huggingface::translate_tokenizer(
            directory.path(),
            JsonNode::parse("config.json", R"({"text_config": {"eos_token_id": 0}})"), token_count,
            metadata);
        return metadata;
    }

    // No merge joins "a" and "bb", though their scores would.
    Metadata sentencepiece(const std::string &stages) const {
        return load(stages + R"(, "added_tokens": [
                        {"id": 0, "content": "<s>", "special": true},
                        {"id": 4, "content": "▁▁"},
                        {"id": 8, "content": "<l>", "special": true, "lstrip": true},
                        {"id": 9, "content": "<r>", "special": true, "rstrip": true},
                        {"id": 10, "content": "<image>", "special": true}])",
                    R"("byte_fallback": true, "merges": ["b b", "▁ ▁", "a b", "ab b"],
                       "vocab": {"<s>": 0, "▁": 1, "a": 2, "b": 3, "▁▁": 4, "bb": 5, "ab": 6,
                                 "abb": 7})",
                    10);
    }

    // No merge leads to "ab".
    Metadata byte_level(const std::string &stages, const std::string &option = "") const {
        return load(stages, option + R"("vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3}, "merges": [])",
                    4);
    }
};

Ids encoded(const Metadata &metadata, const std::string &text) {
    return Tokenizer(metadata).encode(text, {.parse_special = true});
}

} // namespace

TEST_CASE("the normalizers of a tokenizer.json") {
    const Cases cases = {
        {R"({"type": "NFC"})", " \u1eb8\u0301 \ufb01x,.  1234_\u0130 "},
        {R"({"type": "NFD"})", " E\u0323\u0301 \ufb01x,.  1234_I\u0307 "},
        {R"({"type": "NFKC"})", " \u1eb8\u0301 fix,.  1234_\u0130 "},
        {R"({"type": "NFKD"})", " E\u0323\u0301 fix,.  1234_I\u0307 "},
        {R"({"type": "Lowercase"})", " e\u0301\u0323 \ufb01x,.  1234_i\u0307 "},
        {R"({"type": "StripAccents"})", " E \ufb01x,.  1234_\u0130 "},
        {R"({"type": "Strip", "strip_left": true, "strip_right": true})",
         "E\u0301\u0323 \ufb01x,.  1234_\u0130"},
        {R"({"type": "Prepend", "prepend": "a"})", "a E\u0301\u0323 \ufb01x,.  1234_\u0130 "},
        {R"({"type": "Replace", "pattern": {"Regex": "\\d{2}"}, "content": "$"})",
         " E\u0301\u0323 \ufb01x,.  $$_\u0130 "},
        {R"({"type": "Replace", "pattern": {"String": "."}, "content": ""})",
         " E\u0301\u0323 \ufb01x,  1234_\u0130 "},
    };
    for (const auto &[normalizer, expected] : cases) {
        CAPTURE(normalizer);
        CHECK(words_of(normalizer, "null", " E\u0301\u0323 \ufb01x,.  1234_\u0130 ") ==
              expected + "|");
    }
    CHECK(words_of(R"({"type": "NFC"})", "null",
                   "e\u0301\xff"
                   "e\u0301") == "é\xffé|");
}

TEST_CASE("the pre-tokenizers of a tokenizer.json") {
    const auto split = [](const char *pattern, const char *behavior, bool inverts = false) {
        return fmt::format(
            R"({{"type": "Split", "pattern": {{"Regex": "{}"}}, "behavior": "{}", "invert": {}}})",
            pattern, behavior, inverts);
    };
    const Cases cases = {
        {split("[,.]", "Removed"), "a|b  1234_c|"},
        {split("[,.]", "Isolated"), "a|,|.|b  1234_c|"},
        {split("[,.]", "MergedWithPrevious"), "a,|.|b  1234_c|"},
        {split("[,.]", "MergedWithNext"), "a|,|.b  1234_c|"},
        {split("[,.]", "Contiguous"), "a|,.|b  1234_c|"},
        {split("[,.]", "Removed", true), ",|.|"},
        {split(R"~((?=\\d{3}_))~", "Isolated"), "a,.b  1|234_c|"},
        {split("[1[,.]]+", "Isolated"), "a|,.|b  |1|234_c|"},
        {R"({"type": "Digits", "individual_digits": false})", "a,.b  |1234|_c|"},
        {R"({"type": "Punctuation", "behavior": "Isolated"})", "a|,|.|b  1234|_|c|"},
        {R"({"type": "Whitespace"})", "a|,.|b|1234_c|"},
        {R"({"type": "WhitespaceSplit"})", "a,.b|1234_c|"},
        {R"({"type": "CharDelimiterSplit", "delimiter": "."})", "a,|b  1234_c|"},
        {R"({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true})",
         "▁a,.b|▁|▁1234_c|"},
        {R"({"type": "ByteLevel", "add_prefix_space": true})",
         "\u0120a|,.|b|\u0120|\u01201234|_|c|"},
    };
    for (const auto &[pre_tokenizer, expected] : cases) {
        CAPTURE(pre_tokenizer);
        CHECK(words_of(R"({"type": "NFC"})", pre_tokenizer, "a,.b  1234_c") == expected);
    }
}

TEST_CASE("steps that cannot be honoured, or would never end, are refused") {
    const auto replace = [](const std::string &pattern, const std::string &content) {
        return fmt::format(
            R"({{"type": "Replace", "pattern": {{"Regex": "{}"}}, "content": "{}"}})", pattern,
            content);
    };
    const std::string growth = replace("a", std::string(50, 'a'));
    const Cases cases = {
        {R"({"type": "Precompiled"})", "'Precompiled', which is not supported"},
        {replace("(", ""), "its pattern '('"},
        {replace("[a-z&&[^b]]", ""), "intersect"},
        {replace("(a|a?)+[bc]$", ""), "limit"},
        {growth + "," + growth, "64 times"},
    };
    for (const auto &[normalizer, message] : cases) {
        CHECK_THROWS_WITH(words_of(normalizer, "null", std::string(60, 'a') + "b!"),
                          has_text(message));
    }
}

TEST_CASE_METHOD(Folder, "SentencePiece's leading space goes where each model puts it") {
    const Metadata gemma = sentencepiece(R"("normalizer": )" + mark_spaces);
    CHECK(encoded(gemma, "abb   a<s>a") == Ids{2, 5, 4, 1, 2, 0, 2});
    CHECK_FALSE(gemma.get<bool>("tokenizer.ggml.add_space_prefix"));
    CHECK(Tokenizer(gemma).piece(4) == "  ");
    CHECK(Tokenizer(gemma).size() == 10);
    CHECK(Tokenizer(gemma).eos() == 0);

    const Metadata phi = sentencepiece(R"("normalizer": {"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"}, )" +
                                       mark_spaces + "]}");
    CHECK(encoded(phi, " a<s>a") == Ids{4, 2, 0, 1, 2});
    CHECK(encoded(phi, "a \u3000<l><r>\n b") == Ids{1, 2, 8, 9, 1, 3});

    const std::string metaspace = R"("pre_tokenizer": {"type": "Metaspace", "replacement": "▁",
        "prepend_scheme": "first", "split": false})";
    CHECK(encoded(sentencepiece(metaspace), "a<s>a") == Ids{1, 2, 0, 2});
    CHECK(encoded(sentencepiece(metaspace), " a") == Ids{1, 2});
    write_file(directory / "tokenizer_config.json", R"({"add_prefix_space": false})");
    CHECK(encoded(sentencepiece(metaspace), "a") == Ids{2});
}

TEST_CASE_METHOD(Folder, "a byte-level tokenizer.json gets GGUF's name for it, if there is one") {
    const auto stages_of = [](const char *name) {
        return fmt::format(
            R"("normalizer": {{"type": "NFC"}}, "pre_tokenizer": {{"type": "Sequence",
               "pretokenizers": [{{"type": "Split", "pattern": {{"Regex": "{}"}}}},
                                 {{"type": "ByteLevel", "use_regex": false}}]}})",
            replace_all(pre_tokenizer_named(name).patterns[0], "\\", "\\\\"));
    };
    for (const char *name : {"llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o"}) {
        CHECK(byte_level(stages_of(name)).get<std::string>("tokenizer.ggml.pre") == name);
    }
    CHECK(encoded(byte_level(stages_of("qwen2")), "ab") == Ids{0, 1});
    CHECK(encoded(byte_level(stages_of("qwen2"), R"("ignore_merges": true,)"), "ab") == Ids{3});
    CHECK_FALSE(has_nameless_pre_tokenizer(byte_level(stages_of("qwen2"))));

    const Metadata nameless = byte_level(R"("normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": true})");
    CHECK(has_nameless_pre_tokenizer(nameless));
    CHECK(encoded(nameless, "A?B") == Ids{2, 0, 1});
}

TEST_CASE_METHOD(Folder, "the chat template is found in each of its files") {
    const auto found = [&] {
        return byte_level(R"("pre_tokenizer": {"type": "ByteLevel"})")
            .get<std::string>("tokenizer.chat_template");
    };
    write_file(directory / "chat_template.json", R"({"chat_template": "third"})");
    CHECK(found() == "third");
    write_file(directory / "tokenizer_config.json", "\ufeff{\"chat_template\": \"second\"}");
    CHECK(found() == "second");
    write_file(directory / "chat_template.jinja", "\ufefffirst");
    CHECK(found() == "first");
}

} // namespace backplane::test
