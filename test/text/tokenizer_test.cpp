#include <array>
#include <future>
#include <random>
#include <sstream>

#include <fmt/format.h>

#include "gguf_writer.hpp"
#include "pre_tokenizers.hpp"
#include "testing.hpp"
#include "token_spelling.hpp"
#include "tokenizer.hpp"
#include "utf8_stream.hpp"
#include "word_splitter.hpp"

namespace backplane::test {
namespace {

using Ids = std::vector<int32_t>;

StringList list_of(std::initializer_list<std::string_view> strings) {
    StringList list;
    for (const std::string_view text : strings) {
        list.push_back(text);
    }
    return list;
}

// Ids 0 to 2 are <unk>, <s> and </s>; 3 to 9 the words below; 10 + b is byte b.
Metadata sentencepiece_vocabulary() {
    StringList tokens =
        list_of({"<unk>", "<s>", "</s>", "▁", "a", "b", "aa", "ab", "<tool>", "<tool>s"});
    Ids types = {2, 3, 3, 1, 1, 1, 1, 1, 4, 4};
    std::vector<float> scores = {0, 0, 0, -9, -9, -9, -2, -1};
    for (int byte = 0; byte < 256; ++byte) {
        tokens.push_back(fmt::format("<0x{:02X}>", byte));
    }
    types.resize(tokens.size(), 6);
    scores.resize(tokens.size());

    Metadata metadata;
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.scores", scores);
    return metadata;
}

// No merge leads to "abc".
Metadata byte_level_vocabulary(const char *pre_tokenizer) {
    Metadata metadata;
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", pre_tokenizer);
    metadata.set("tokenizer.ggml.tokens", list_of({"a", "b", "c", "ab", "bc", "abc", "Ġ", "ĠĠ"}));
    metadata.set("tokenizer.ggml.merges", list_of({"b c", "a b", "Ġ Ġ"}));
    return metadata;
}

Tokenizer published(const std::string &name) {
    return Tokenizer(load_model(data_path("tokenizers/ggml-vocab-" + name + ".gguf")).metadata);
}

std::string decoded(const Tokenizer &tokenizer, const Ids &ids) {
    std::string text;
    for (const int32_t id : ids) {
        text += tokenizer.piece(id);
    }
    return text;
}

std::string words_of(std::string_view pre_tokenizer, const std::string &text) {
    keep_fuzz_seed("text", text);
    std::string words;
    std::vector<TextStep> steps = pre_tokenizer_named(pre_tokenizer).steps();
    steps.pop_back(); // which spells the bytes
    WordSplitter(steps).split({text}, [&](auto word) { words.append(word).append("|"); });
    return words;
}

void check_published_cases(const std::string &name) {
    const Tokenizer tokenizer = published(name);
    const std::string stem = "tokenizers/ggml-vocab-" + name + ".gguf";
    const std::string separator = "\n__ggml_vocab_test__\n";
    std::string texts = read_file(data_path(stem + ".inp"));
    std::istringstream lines(read_file(data_path(stem + ".out")));

    int count = 0;
    for (std::string line; std::getline(lines, line); ++count) {
        const std::string text = texts.substr(0, texts.find(separator));
        texts.erase(0, text.size() + separator.size());
        std::istringstream numbers(line);
        const Ids expected(std::istream_iterator<int32_t>(numbers), {});
        CAPTURE(name, text);
        keep_fuzz_seed("text", text);
        CHECK(tokenizer.encode(text, {.add_bos = false}) == expected);
    }
    CHECK(count == 46);
}

} // namespace

TEST_CASE("every published case matches") {
    SKIP_WITHOUT_TEST_DATA();
    check_published_cases(GENERATE("llama-spm", "phi-3", "gpt-2"));
}

TEST_CASE("every published case of WordPiece matches") {
    SKIP_WITHOUT_TEST_DATA();
    SKIP_UNLESS(std::filesystem::exists(data_path("tokenizers/ggml-vocab-bert-bge.gguf")),
                "the test data lacks llama.cpp's ggml-vocab-bert-bge.gguf, with its .inp and .out");
    check_published_cases("bert-bge");
}

TEST_CASE("any bytes come back from a published vocabulary") {
    SKIP_WITHOUT_TEST_DATA();
    std::mt19937 random(1);
    std::string noise(20000, '\0');
    std::ranges::generate(noise, [&] { return static_cast<char>(random()); });
    const Tokenizer gpt2 = published("gpt-2");
    const Tokenizer llama = published("llama-spm");
    CHECK((decoded(gpt2, gpt2.encode(noise)) == noise));
    CHECK((decoded(llama, llama.encode(noise)) == " " + noise));
}

// The expected words are those of the Python package tokenizers, with each model's own steps.
TEST_CASE("pre-tokenizers cut text as their models do") {
    const std::string text = "I'LL pay  12345€ (déjà)!\r\n\n  we've\u00a0中文 \u180e½  ";
    CHECK(words_of("gpt-2", text) ==
          "I|'|LL| pay| | 12345|€| (|déjà|)!|\r\n\n | we|'ve|\u00a0|中文| \u180e|½|  |");
    CHECK(words_of("llama-bpe", text) ==
          "I|'LL| pay| | |123|45|€| (|déjà|)!\r\n\n| | we|'ve|\u00a0中文| \u180e|½|  |");
    CHECK(words_of("qwen2", text) ==
          "I|'LL| pay| | |1|2|3|4|5|€| (|déjà|)!\r\n\n| | we|'ve|\u00a0中文| \u180e|½|  |");
    CHECK(words_of("smollm", text) ==
          "I|'|LL| pay|  |1|2|3|4|5|€| (|déjà|)!|\r\n\n | we|'ve|\u00a0|中文| \u180e|½|  |");
}

TEST_CASE("newer pre-tokenizers heed case and marks") {
    const std::string text = "camelCase HTTPs I'LL 12345 क\u093fत\u093eब a/\n/b";
    CHECK(words_of("tekken", text) ==
          "camel|Case| HTTPs| I|'LL| |1|2|3|4|5| क\u093fत\u093eब| a|/\n/|b|");
    CHECK(words_of("gpt-4o", text) ==
          "camel|Case| HTTPs| I'LL| |123|45| क\u093fत\u093eब| a|/\n/|b|");
    CHECK(words_of("qwen35", text) ==
          "camelCase| HTTPs| I|'LL| |1|2|3|4|5| क\u093fत\u093eब| a|/\n|/b|");
    CHECK(words_of("bailingmoe", text) ==
          "camelCase| HTTPs| I|'LL| |1|2|3|4|5| क|\u093fत|\u093eब| a|/\n|/b|");
    CHECK(words_of("seed-coder", text) ==
          "camelCase| HTTPs| I|'LL| |1|2|3|4|5| क|\u093fत|\u093eब| a|/|\n|/b|");
    CHECK(words_of("kimi-k2", "camelCase中文ab I'LL 12345 漢字、かな字。a/\n/b") ==
          "camel|Case|中文|ab| I'LL| |123|45| |漢字|、かな|字|。a|/\n|/b|");
    CHECK(words_of("qwen2", "e\u0301") == "é|");
}

TEST_CASE("every pre-tokenizer keeps all of a text") {
    const std::string text = "I'LL pay  12345€ (déjà)!\r\n\n  we've 中文\xff  ";
    for (const PreTokenizer &entry : known_pre_tokenizers()) {
        for (const std::string_view name : entry.names) {
            CHECK(&pre_tokenizer_named(name) == &entry);
        }
        CHECK(replace_all(words_of(entry.names[0], text), "|", "") == text);
    }
}

TEST_CASE("Gemma 4 merges by its list, and adds no space") {
    Metadata metadata = sentencepiece_vocabulary();
    metadata.set("tokenizer.ggml.model", "gemma4");
    metadata.set("tokenizer.ggml.merges", list_of({"a a", "a b"}));
    CHECK(Tokenizer(metadata).encode("aab \n", {.add_bos = false}) == Ids{6, 5, 3, 10 + '\n'});
}

TEST_CASE("Phi-3's markers swallow the white space after them") {
    SKIP_WITHOUT_TEST_DATA();
    CHECK(published("phi-3").encode("<|user|>\nHello<|end|>\n<|assistant|>\n",
                                    {.add_bos = false, .parse_special = true}) ==
          Ids{32010, 15043, 32007, 32001});
}

TEST_CASE("threads can share a tokenizer") {
    const Tokenizer tokenizer(byte_level_vocabulary("qwen2"));
    const std::string text = replace_all(std::string(2000, '.'), ".", "abc  ab ");
    const auto encode = [&] { return tokenizer.encode(text); };
    std::array others = {std::async(std::launch::async, encode),
                         std::async(std::launch::async, encode)};
    const Ids expected = encode();
    CHECK((others[0].get() == expected && others[1].get() == expected));
}

TEST_CASE("bytes that are not UTF-8 are words of their own") {
    CHECK(words_of("llama-bpe", "no\xff\xed\xa0 way\xe4") == "no|\xff|\xed|\xa0| way|\xe4|");
}

TEST_CASE("SentencePiece joins the best score first, and falls back to bytes") {
    const Tokenizer tokenizer(sentencepiece_vocabulary());
    CHECK(tokenizer.encode("aab aaa") == Ids{1, 3, 4, 7, 3, 6, 4});
    CHECK(tokenizer.encode("é\xff", {.add_bos = false}) == Ids{3, 10 + 0xc3, 10 + 0xa9, 10 + 0xff});
    CHECK(tokenizer.encode("") == Ids{1});
    CHECK(decoded(tokenizer, {1, 3, 7, 10 + '\n', 2, -1, 266}) == " ab\n");
}

TEST_CASE("byte-level BPE follows its merges, unless the model keeps known words") {
    CHECK(Tokenizer(byte_level_vocabulary("gpt-2")).encode("abc ab") == Ids{0, 4, 6, 3});
    CHECK(Tokenizer(byte_level_vocabulary("llama-bpe")).encode("abc ab") == Ids{5, 6, 3});
    CHECK(Tokenizer(byte_level_vocabulary("gpt-2")).piece(7) == "  ");
}

TEST_CASE("control tokens are found on request, and user-defined ones always") {
    const Tokenizer tokenizer(sentencepiece_vocabulary());
    CHECK(tokenizer.encode("<s>a</s>", {.parse_special = true}) == Ids{1, 3, 4, 2});
    CHECK(decoded(tokenizer, tokenizer.encode("<s>")) == " <s>");
    CHECK(tokenizer.encode("<tool>s<tool>") == Ids{1, 9, 8});
    CHECK(tokenizer.spelling(2) == "</s>");
    CHECK(tokenizer.ends_generation(2));
    CHECK_FALSE(tokenizer.ends_generation(1));
}

TEST_CASE("control tokens can be allowed in only a part of a text") {
    const Tokenizer tokenizer(sentencepiece_vocabulary());
    const Ids ids = tokenizer.encode(
        "a<s>b</s>", {.add_bos = false,
                      .parse_special = true,
                      .allows_control = [](size_t offset, size_t) { return offset > 1; }});
    CHECK(ids == Ids{3, 4, 10 + '<', 10 + 's', 10 + '>', 5, 2});
    CHECK(tokenizer.eos() == 2);
}

TEST_CASE("the ends of turns are known by name, whatever type the file gives them") {
    Metadata metadata = byte_level_vocabulary("gpt-2");
    metadata.set("tokenizer.ggml.tokens", list_of({"<|end|>", "<turn|>", "</s>"}));
    const Tokenizer phi(metadata);
    CHECK((phi.ends_generation(0) && phi.ends_generation(1) && !phi.ends_generation(2)));
    CHECK(phi.piece(0).empty());

    metadata.set("tokenizer.ggml.tokens", list_of({"<|end|>", "<|return|>", "<|call|>"}));
    const Tokenizer gpt_oss(metadata);
    CHECK_FALSE(gpt_oss.ends_generation(0));
    CHECK((gpt_oss.ends_generation(1) && gpt_oss.ends_generation(2)));
}

TEST_CASE("a file can say that it has no BOS") {
    Metadata metadata = sentencepiece_vocabulary();
    metadata.set("tokenizer.ggml.bos_token_id", uint32_t{0xffffffff});
    const Tokenizer tokenizer(metadata);
    CHECK_FALSE(tokenizer.bos());
    CHECK_FALSE(tokenizer.adds_bos());
    CHECK(tokenizer.encode("a") == Ids{3, 4});
}

// Quadratic time would run into the time limit of the test.
TEST_CASE("one word of a megabyte is no trouble") {
    constexpr size_t length = 1 << 20;
    CHECK(Tokenizer(sentencepiece_vocabulary()).encode(std::string(length, 'a')).size() ==
          2 + length / 2);
    CHECK(Tokenizer(byte_level_vocabulary("llama-bpe")).encode(std::string(length, ' ')).size() ==
          length / 2);
    const std::string marks = replace_all(std::string(length / 4, '.'), ".", "\u0301\u0323");
    CHECK(Tokenizer(byte_level_vocabulary("qwen2")).encode("cc" + marks) == Ids{2}); // and no ć
}

TEST_CASE("unknown and damaged tokenizers are refused by name") {
    CHECK_THROWS_WITH(Tokenizer(byte_level_vocabulary("novel")), has_text("'novel'"));
    Metadata metadata = sentencepiece_vocabulary();
    metadata.set("tokenizer.ggml.scores", std::vector<float>{1});
    CHECK_THROWS_WITH(Tokenizer(metadata), has_text("tokenizer.ggml.scores"));
    metadata.set("tokenizer.ggml.model", "rwkv");
    CHECK_THROWS_WITH(Tokenizer(metadata), has_text("'rwkv'"));
}

TEST_CASE("WordPiece takes the longest tokens of each cleaned word, or gives the word up") {
    Metadata metadata;
    metadata.set("tokenizer.ggml.model", "bert");
    metadata.set("tokenizer.ggml.tokens",
                 list_of({"[UNK]", "[CLS]", "[SEP]", "▁a", "▁ab", "a", "bc", "▁$", "▁日", "▁Á"}));
    metadata.set("tokenizer.ggml.token_type", Ids{3, 3, 3, 1, 1, 1, 1, 1, 1, 1});
    const auto encode = [&](const std::string &text) {
        return Tokenizer(metadata).encode(text, {.add_bos = false, .context = 200});
    };
    CHECK(Tokenizer(metadata).encode("ÁB", {.add_eos = true}) == Ids{1, 4, 2});
    CHECK(encode("aabc abc ab") == Ids{3, 5, 6, 0, 4}); // "ab" leaves a "c", and is not taken back
    CHECK(encode("a$a日a\u00a0a\u200b\x01\xff"
                 "b") == Ids{3, 7, 3, 8, 3, 4});
    CHECK(encode("a▁a") == Ids{0});
    CHECK(encode(std::string(100, 'a')).size() == 100);
    CHECK(encode(std::string(101, 'a')) == Ids{0});
    CHECK(encode(std::string(100000, 'a')) == Ids{0});
    CHECK_THROWS_AS(encode(std::string(100000, '$')), PromptTooLong);
    metadata.set(lowercase_key, false);
    CHECK(encode("Á A") == Ids{9, 0});
}

TEST_CASE("Unigram takes the tokens with the best sum of scores") {
    Metadata metadata;
    metadata.set("tokenizer.ggml.model", "t5");
    metadata.set("tokenizer.ggml.tokens",
                 list_of({"<unk>", "</s>", "▁", "a", "b", "▁ab", "▁a", "bb", "aa"}));
    metadata.set("tokenizer.ggml.token_type", Ids{2, 3, 1, 1, 1, 1, 1, 1, 1});
    metadata.set("tokenizer.ggml.scores", std::vector<float>{0, 0, -3, -3, -5, -2, -2, -4, -1});
    const Tokenizer tokenizer(metadata);
    CHECK(tokenizer.encode(" ab \n abb", {.add_eos = true}) == Ids{5, 6, 7, 1}); // -6 beats -7
    CHECK(tokenizer.encode("a日本a 日") == Ids{6, 0, 3, 2, 0});
    CHECK(tokenizer.encode(std::string(3 << 19, '?'), {.context = 9}) == Ids{2, 0});
    CHECK_THROWS_AS(tokenizer.encode(std::string(3 << 19, 'a'), {.context = 9}), PromptTooLong);

    store_character_map(std::string("\xff\0\0\0abcd", 8), metadata);
    CHECK_THROWS_WITH(Tokenizer(metadata), has_text("precompiled_charsmap is damaged"));
}

TEST_CASE("a stream holds a character back until it is whole") {
    Utf8Stream stream;
    std::vector<std::string> chunks;
    for (const char &byte : std::string("aé中🦙")) {
        chunks.push_back(stream.push({&byte, 1}));
    }
    CHECK(chunks == std::vector<std::string>{"a", "", "é", "", "", "中", "", "", "", "🦙"});

    CHECK(stream.push("\x80\xff\xe4z\xf0\x9f") == "\x80\xff\xe4z");
    CHECK(stream.finish() == "\xf0\x9f");
    CHECK(stream.finish().empty());
}

TEST_CASE("the tokenize command takes a file's bytes exactly") {
    const TemporaryDirectory directory;
    const std::string model = directory / "vocabulary.gguf";
    GgufWriter(model, sentencepiece_vocabulary(), {}).commit();
    keep_fuzz_seed("gguf", read_file(model));
    const auto tokenize = [&](const std::string &text, const std::string &option) {
        write_file(directory / "text", text);
        const RunResult result =
            run_host({"tokenize", "-m", model, "-f", directory / "text", "--json", option});
        CHECK(result.status == 0);
        return replace_all(replace_all(result.out, " ", ""), "\n", "");
    };
    CHECK(tokenize("ab\r\n", "--no-mmap") ==
          R"({"tokens":[1,3,7,23,20],"pieces":["<s>","","ab","\r","\n"]})");
    CHECK(tokenize("\xff", "--no-bos") == "{\"tokens\":[3,265],\"pieces\":[\"\",\"\ufffd\"]}");
    CHECK(tokenize("", "--no-bos") == R"({"tokens":[],"pieces":[]})");
    CHECK(run_host({"tokenize", "-m", model, "-p", "ab", "--no-bos"}).out ==
          "     3 \" \"\n     7 \"ab\"\n");
}

} // namespace backplane::test
