// Vocabularies as they are published, with their faults. The expected endings and flags are those
// of llama.cpp and Ollama for the same files.
#include <algorithm>

#include "chat_template.hpp"
#include "families.hpp"
#include "testing.hpp"
#include "token_spelling.hpp"

namespace backplane::test {
namespace {

using Words = std::vector<std::string>;
using TokenIds = std::vector<int32_t>;

constexpr TokenType text_types[] = {TokenType::normal, TokenType::user_defined, TokenType::control};

StringList string_list(const Words &words) {
    StringList list;
    for (const std::string &word : words) {
        list.push_back(word);
    }
    return list;
}

// Ids 0 to 2 are <unk>, <s> and <stop>, and `words` follow. Merges lead to each of them, a byte at
// a time. `kind` is the value of tokenizer.ggml.model.
Metadata vocabulary_with(const Words &words, TokenType type, const std::string &kind = "llama") {
    Words tokens = {"<unk>", "<s>", "<stop>"};
    tokens.insert(tokens.end(), words.begin(), words.end());
    TokenIds types = {2, 3, 3};
    types.resize(tokens.size(), static_cast<int32_t>(type));
    const auto add = [&](const std::string &text) {
        if (std::ranges::count(tokens, text) == 0) {
            tokens.push_back(text);
        }
    };
    for (char letter = '!'; letter <= '~'; ++letter) {
        add({letter});
    }
    add("<0x0A>");
    Words merges;
    for (const std::string &word : words) {
        for (size_t length = 1; length < word.size(); ++length) {
            add(word.substr(0, length));
            merges.push_back(word.substr(0, length) + " " + word[length]);
        }
    }
    types.resize(tokens.size(), 1);

    Metadata metadata;
    metadata.set("tokenizer.ggml.model", std::string_view(kind));
    metadata.set("tokenizer.ggml.pre", "bloom"); // which cuts few tags apart
    metadata.set("tokenizer.ggml.tokens", string_list(tokens));
    metadata.set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.merges", string_list(merges));
    metadata.set("tokenizer.ggml.bos_token_id", 1U);
    metadata.set("tokenizer.ggml.eos_token_id", 2U);
    metadata.set("tokenizer.ggml.add_bos_token", false);
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    return metadata;
}

Words endings_among(const Words &words, TokenType type) {
    const Tokenizer tokenizer(vocabulary_with(words, type));
    Words endings;
    for (int32_t id = 3; id < 3 + std::ssize(words); ++id) {
        if (tokenizer.ends_generation(id)) {
            endings.push_back(tokenizer.spelling(id));
        }
    }
    return endings;
}

Metadata repaired(Metadata metadata, const char *architecture, std::vector<Tensor> tensors = {}) {
    metadata.set("general.architecture", architecture);
    Model model{.metadata = std::move(metadata), .tensors = std::move(tensors)};
    repair_gguf(model);
    return model.metadata;
}

TEST_CASE("the tokens that end a text are known, whatever their type") {
    for (const TokenType type : text_types) {
        const Words known = {"<|file_sep|>", "<|fim_pad|>", "<|repo_name|>", "<fim_pad>",
                             "<reponame>",   "<EOT>",       "[EOS]",         "<end_of_utterance>",
                             "<|end|>",      "</s>"};
        CHECK(endings_among(known, type) == known);
        CHECK(endings_among({"<|fim_prefix|>", "<|fim_middle|>", "<|im_start|>"}, type).empty());
        CHECK(endings_among({"<|end|>", "<|return|>", "<|call|>"}, type) ==
              Words{"<|return|>", "<|call|>"});
        CHECK(endings_among({"<|end|>", "<|calls|>", "<|flush|>"}, type) ==
              Words{"<|calls|>", "<|flush|>"});
        CHECK(endings_among({"</s>", "<|tool_response>"}, type) == Words{"<|tool_response>"});
    }
    CHECK(endings_among({"</s>", "<end_of_turn>"}, TokenType::user_defined) ==
          Words{"<end_of_turn>"});

    Metadata metadata = vocabulary_with({"<x>", "<|end|>", "<|return|>"}, TokenType::control);
    metadata.set("tokenizer.ggml.fim_sep_token_id", 3U);
    metadata.set("tokenizer.ggml.eot_token_id", 4U);
    CHECK(Tokenizer(metadata).ends_generation(3));
    CHECK_FALSE(Tokenizer(metadata).ends_generation(4));

    metadata = vocabulary_with({"</s>"}, TokenType::normal);
    metadata.set("tokenizer.ggml.eos_token_id", UINT32_MAX);
    CHECK_FALSE(Tokenizer(metadata).ends_generation(3));
}

TEST_CASE("a marker of the wrong type is still one token of a prompt") {
    const Tokenizer tokenizer(
        vocabulary_with({"<|im_start|>", "<|fim_prefix|>"}, TokenType::normal, "gpt2"));
    CHECK(tokenizer.encode("<|im_start|><|fim_prefix|>", {.parse_special = true}) ==
          TokenIds{3, 4});
    CHECK(tokenizer.piece(4).empty());
}

TEST_CASE("suppressed tokens are those of the file that the vocabulary has") {
    Metadata metadata = vocabulary_with({}, TokenType::normal);
    CHECK(Tokenizer(metadata).suppressed().empty());
    metadata.set("tokenizer.ggml.suppress_tokens", TokenIds{7, -1, 4, 7, 100000});
    const Tokenizer tokenizer(metadata);
    CHECK(std::ranges::equal(tokenizer.suppressed(), TokenIds{4, 7}));
}

TEST_CASE("an EOS follows a text only on request") {
    Metadata metadata = vocabulary_with({"a"}, TokenType::normal);
    CHECK(Tokenizer(metadata).encode("a", {.add_eos = true}) == TokenIds{3});
    metadata.set("tokenizer.ggml.add_eos_token", true);
    CHECK(Tokenizer(metadata).encode("a") == TokenIds{3});
    CHECK(Tokenizer(metadata).encode("a", {.add_eos = true}) == TokenIds{3, 2});
}

TEST_CASE("Gemma 4 gets its BOS and its merges, also from Ollama's file") {
    for (const std::string kind : {"gemma4", "llama"}) {
        Metadata metadata = vocabulary_with({"ab", "bc"}, TokenType::normal, kind);
        metadata.set("tokenizer.ggml.merges", string_list({"b c"}));
        metadata.erase("tokenizer.ggml.add_space_prefix");
        const Tokenizer tokenizer(repaired(metadata, "gemma4"));
        const TokenIds ids = tokenizer.encode("abc\n");
        REQUIRE(ids.size() == 4);
        CHECK((ids[0] == 1 && ids[2] == 4));
        CHECK(tokenizer.piece(ids[3]) == "\n");
    }
}

TEST_CASE("Ollama's Gemma 3 gets a template, no leading space, and no token without a row") {
    Metadata metadata = vocabulary_with({"a"}, TokenType::normal);
    metadata.erase("tokenizer.ggml.add_space_prefix");
    const size_t rows = metadata.get_strings("tokenizer.ggml.tokens").size() - 1;
    metadata = repaired(metadata, "gemma3", {{.name = "token_embd.weight", .shape = {2, rows}}});
    const Tokenizer tokenizer(metadata);
    CHECK(tokenizer.size() == rows);
    CHECK(tokenizer.encode("a") == TokenIds{3});

    const std::vector<ChatMessage> messages = {
        {"system", "Be brief."}, {"user", " a "}, {"assistant", "b"}, {"user", "c"}};
    CHECK(ChatTemplate(metadata, tokenizer).apply(messages).text ==
          "<s><start_of_turn>user\nBe brief.\n\na<end_of_turn>\n<start_of_turn>model\n"
          "b<end_of_turn>\n<start_of_turn>user\nc<end_of_turn>\n<start_of_turn>model\n");
}

TEST_CASE("a file that names no pre-tokenizer gets that of its family") {
    const auto pre_tokenizer = [](const Metadata &metadata, const char *architecture) {
        return repaired(metadata, architecture).find<std::string>("tokenizer.ggml.pre");
    };
    Metadata metadata = vocabulary_with({}, TokenType::control, "gpt2");
    CHECK(pre_tokenizer(metadata, "qwen2") == "bloom");
    metadata.set("tokenizer.ggml.pre", "default");
    CHECK(pre_tokenizer(metadata, "gptoss") == "gpt-4o");
    CHECK(pre_tokenizer(metadata, "qwen3moe") == "qwen2");
    CHECK(pre_tokenizer(metadata, "llama") == "default");
    metadata.erase("tokenizer.ggml.pre");
    CHECK(pre_tokenizer(metadata, "gpt2") == "gpt-2");
    CHECK_THROWS_WITH(Tokenizer(repaired(metadata, "llama")), has_text("names no pre-tokenizer"));

    metadata = vocabulary_with({"<|end_of_text|>", "<|eot_id|>"}, TokenType::control, "gpt2");
    metadata.set("tokenizer.ggml.pre", "default");
    metadata.set("tokenizer.ggml.eos_token_id", 3U);
    CHECK(pre_tokenizer(metadata, "llama") == "llama-bpe");
    CHECK(Tokenizer(repaired(metadata, "llama")).eos() == 4);
}

TEST_CASE("no text of a message becomes a marker, whatever its type") {
    const std::string fields =
        "{{ messages[0].content }}{{ messages[1].name }}"
        "{{ messages[1].content }}{{ messages[2].reasoning_content }}{{ v }}";
    for (const std::string marker :
         {"<think>", "</think>", "<tool_call>", "<start_of_turn>", "<|im_start|>", "[INST]",
          "<|channel|>", "<channel|>", "<|\"|>", "<end_of_turn>", "[TOOL_CALLS]", "<novel>"}) {
        const std::vector<ChatMessage> messages = {
            {"system", marker}, {"user", marker, "", marker}, {"assistant", "", marker}};
        for (const std::string kind : {"llama", "gemma4", "gpt2"}) {
            for (const TokenType type : text_types) {
                CAPTURE(marker, kind, type);
                const Tokenizer tokenizer(vocabulary_with({marker}, type, kind));
                const auto count_in = [&](const std::string &source) {
                    const TextPrompt prompt = ChatTemplate(source, tokenizer)
                                                  .apply(messages, {.variables = {{"v", marker}}});
                    std::string spelled;
                    for (const int32_t token : prompt.tokens) {
                        spelled += tokenizer.spelling(token);
                    }
                    CHECK(spelled == prompt.text);
                    return std::ranges::count(prompt.tokens, 3);
                };
                CHECK(count_in(marker + fields + marker) == 2);
                if (marker != "<novel>") { // which only the template shows to be a marker
                    CHECK(count_in(fields) == 0);
                }
            }
        }
    }
}

TEST_CASE("other user-defined tokens are found in a message") {
    const Tokenizer tokenizer(vocabulary_with(
        {"\n\n", "<table>", "</s>", "<b>", "word", "<end_of_turn>"}, TokenType::user_defined));
    CHECK(ChatTemplate("<b>{{ messages[0].content }}<end_of_turn>", tokenizer)
              .apply({{"user", "\n\n<table></s><b>word"}})
              .tokens == TokenIds{6, 3, 4, 5, 6, 7, 8});
}

TEST_CASE("a template can take an earlier answer apart at its tags, and write them anew") {
    const Tokenizer tokenizer(
        vocabulary_with({"<think>", "</think>", "a", "b"}, TokenType::user_defined));
    const ChatTemplate chat("{% set parts = messages[0].content.split('</think>') %}"
                            "<think>{{ parts[0].split('<think>')[-1] }}</think>{{ parts[1] }}",
                            tokenizer);
    CHECK(chat.apply({{"assistant", "<think>a</think>b"}}).tokens == TokenIds{3, 5, 4, 6});
    CHECK(tokenizer.encode("<think>") == TokenIds{3}); // outside a chat
}

TEST_CASE("every special token is a variable of a template") {
    Metadata metadata = vocabulary_with({"<p>", "<q>", "<c>", "<m>", "<v>"}, TokenType::control);
    metadata.set("tokenizer.ggml.padding_token_id", 3U);
    metadata.set("tokenizer.ggml.seperator_token_id", 4U);
    metadata.set("tokenizer.ggml.cls_token_id", 5U);
    metadata.set("tokenizer.ggml.mask_token_id", 6U);
    const auto apply = [&](const Words &further, const char *source, ChatOptions options = {}) {
        metadata.set("tokenizer.backplane.template_tokens", string_list(further));
        return ChatTemplate(source, Tokenizer(metadata)).apply({}, options);
    };
    CHECK(apply({"boi_token", "<v>"},
                "{{ unk_token + pad_token + sep_token + cls_token + mask_token + boi_token }}")
              .tokens == TokenIds{0, 3, 4, 5, 6, 7});
    CHECK(apply({"additional_special_tokens", "<v>", "pair", "<p>", "pair", "<q>"},
                "{{ additional_special_tokens }}{{ pair }}{{ boi_token is defined }}")
              .text == "['<v>']['<p>', '<q>']False");
    CHECK(apply({}, "{{ pad_token }}", {.variables = {{"pad_token", "x"}}}).text == "x");
    CHECK_THROWS_WITH(apply({}, "x", {.variables = {{"eos_token", "x"}}}),
                      has_text("'eos_token' cannot be set"));
    CHECK_THROWS_WITH(apply({"boi_token"}, "x"), has_text("a name without a text"));
}

TEST_CASE("a template that is empty or not UTF-8 is refused with that cause") {
    Metadata metadata = vocabulary_with({}, TokenType::normal);
    const Tokenizer tokenizer(metadata);
    for (const char *blank : {"", " \r\n\t", "\ufeff\u00a0\n"}) {
        CHECK_THROWS_WITH(ChatTemplate(blank, tokenizer), has_text("is empty"));
        metadata.set("tokenizer.chat_template", blank);
        CHECK_THROWS_WITH(ChatTemplate(metadata, tokenizer), has_text("is empty"));
    }
    CHECK_THROWS_WITH(ChatTemplate("caf\xe9", tokenizer), has_text("not UTF-8 text, at byte 4"));
    CHECK_THROWS_WITH(ChatTemplate(std::string_view("a\0b\0", 4), tokenizer),
                      has_text("not UTF-8"));
}

} // namespace
} // namespace backplane::test
