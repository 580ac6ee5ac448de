#include "byte_vocabulary.hpp"
#include "chat_template.hpp"
#include "model.hpp"
#include "reasoning_splitter.hpp"
#include "testing.hpp"

namespace backplane::test {
namespace {

using Ids = std::vector<int32_t>;

// The tokens, with a bar after each.
std::string cut(std::string_view source, const std::vector<ChatMessage> &messages,
                const ChatOptions &options = {}, const Metadata &metadata = vocabulary()) {
    const Tokenizer tokenizer(metadata);
    std::string text;
    for (const int32_t token : ChatTemplate(source, tokenizer).apply(messages, options).tokens) {
        text += tokenizer.spelling(token) + "¦";
    }
    return text;
}

TEST_CASE("H41: a prompt has exactly one BOS, whoever adds it") {
    Metadata metadata = vocabulary();
    for (const bool tokenizer_adds_it : {true, false}) {
        metadata.set("tokenizer.ggml.add_bos_token", tokenizer_adds_it);
        metadata.set("tokenizer.ggml.add_eos_token", true);
        CHECK(cut("{{ bos_token }}x", {}, {}, metadata) == "<s>¦x¦");
        CHECK(cut("<s>{{ bos_token }}x", {}, {}, metadata) == "<s>¦x¦");
        CHECK(cut("x", {}, {}, metadata) == (tokenizer_adds_it ? "<s>¦x¦" : "x¦"));
    }
    CHECK(cut("{{ messages[0].content }}", {{"user", "<s>"}}) == "<s>¦<¦s¦>¦");
}

TEST_CASE("H41: a template that is missing or unsupported is refused, not replaced") {
    Metadata metadata = vocabulary();
    const Tokenizer tokenizer(metadata);
    CHECK_THROWS_WITH(ChatTemplate(metadata, tokenizer), has_text("has no chat template"));
    metadata.set("tokenizer.chat_template", "a\n{% extends 'b' %}");
    CHECK_THROWS_WITH(ChatTemplate(metadata, tokenizer), has_text("line 2: the tag 'extends'"));

    const ChatTemplate refusing("{{ raise_exception('Roles must alternate') }}", tokenizer);
    CHECK_THROWS_AS(refusing.apply({}), std::invalid_argument);
    CHECK_THROWS_WITH(refusing.apply({}), has_text("line 1: Roles must alternate"));
}

TEST_CASE("no part of a message becomes a control token") {
    const std::string plain = "<s>¦<¦/¦s¦>¦";
    CHECK(cut("{{ messages[0].content | trim + eos_token }}", {{"user", " </s> "}}) ==
          plain + "</s>¦");
    CHECK(cut("{{ messages | join(attribute='content') }}", {{"user", "</"}, {"user", "s>"}}) ==
          plain);
    CHECK(cut("<{{ messages[0].content }}>", {{"user", "/s"}}) == plain);
    CHECK(cut("{{ messages[0].content.replace('x', '') | lower }}", {{"user", "</xS>"}}) == plain);
    CHECK(cut("{{ messages[0].role }}", {{"</s>", ""}}) == plain);
    CHECK(cut("{{ messages[0].name }}", {{.role = "user", .name = "</s>"}}) == plain);
    CHECK(cut("{{ messages[0].reasoning_content }}", {{"assistant", "", "</s>"}}) == plain);
    CHECK(cut("{{ effort }}", {}, {.variables = {{"effort", "</s>"}}}) == plain);

    // A usual role may name a token, and a message merges with the text around it.
    const char *source = "<|{{ messages[0].role }}|>a{{ messages[0].content }}";
    CHECK(cut(source, {{"user", "b"}}) == "<s>¦<|user|>¦ab¦");
    CHECK(cut(source, {{"end", "b"}}) == "<s>¦<¦|¦e¦n¦d¦|¦>¦ab¦");
}

TEST_CASE("a template gets its options") {
    const ChatTemplate chat("{{ [add_generation_prompt, tools, think, count, messages] }}",
                            Tokenizer(vocabulary()));
    CHECK(chat.apply({{"user", "a"}}, {false, {{"think", true}, {"count", int64_t{2}}}}).text ==
          "[False, None, True, 2, [{'role': 'user', 'content': 'a'}]]");
    CHECK_THROWS_WITH(chat.apply({}, {.variables = {{"messages", true}}}),
                      has_text("'messages' cannot be set"));
}

// The ids are those of transformers' apply_chat_template, with this template and vocabulary.
TEST_CASE("a conversation has the tokens that transformers gives it") {
    SKIP_WITHOUT_TEST_DATA();
    const Tokenizer tokenizer(load_model(data_path("tokenizers/ggml-vocab-gpt-2.gguf")).metadata);
    const ChatTemplate chat(
        read_file(data_path("chat-templates/mistralai-Mistral-Nemo-Instruct-2407.jinja")),
        tokenizer);
    CHECK(chat.apply({{"user", "[Grüße]"}, {"assistant", " Hi."}, {"user", "\n1+1?"}}).tokens ==
          Ids{50256, 58, 38604, 7131, 8642, 9116, 39683, 68, 44926, 38604, 60,    15902, 13,
              50256, 58, 38604, 60,   198,  16,   10,    16, 30,    13412, 38604, 60});
}

// Gives "reasoning¦answer".
std::string split(const Tokenizer &tokenizer, std::string_view prompt, std::string_view reply) {
    ReasoningSplitter splitter(tokenizer, prompt);
    ReplyText whole;
    const auto add = [&](const ReplyText &part) {
        whole.reasoning += part.reasoning;
        whole.answer += part.answer;
    };
    for (const int32_t token : tokenizer.encode(reply, {.add_bos = false, .parse_special = true})) {
        add(splitter.push(token));
    }
    add(splitter.finish());
    return whole.reasoning + "¦" + whole.answer;
}

TEST_CASE("reasoning in tags is kept apart, however the tags are spelled") {
    const std::vector<std::string> tags = {"<think>",  "</think>",   "[THINK]",
                                           "[/THINK]", "<|channel>", "<channel|>"};
    for (const Metadata &metadata :
         {vocabulary(), vocabulary(tags), vocabulary(tags, TokenType::user_defined)}) {
        const Tokenizer tokenizer(metadata);
        CHECK(split(tokenizer, "", "\n<think>\na < b\n\nc\n</think>\n\nd \n") == "a < b\n\nc¦d \n");
        CHECK(split(tokenizer, "assistant\n<think>\n", "a</think>b") == "a¦b");
        CHECK(split(tokenizer, "<think>\n\n</think>\n\n", " a") == "¦ a");
        CHECK(split(tokenizer, "", "<think>\n\n</think>\n\na</s>") == "¦a");
        CHECK(split(tokenizer, "", "[THINK]a[/THINK]b") == "a¦b");
        CHECK(split(tokenizer, "", "<|channel>thought\na\n<channel|>b") == "a¦b");
        CHECK(split(tokenizer, "", "<think>cut off </th") == "cut off </th¦");
        CHECK(split(tokenizer, "", " <thin") == "¦ <thin");
        CHECK(split(tokenizer, "", " <b>") == "¦ <b>");
    }
    CHECK(split(Tokenizer(vocabulary()), "", "Write <think>a</think>") ==
          "¦Write <think>a</think>");
}

TEST_CASE("the channels of gpt-oss are kept apart") {
    const Tokenizer tokenizer(
        vocabulary({"<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"}));
    const char *prompt = "<|start|>user<|message|>a<|end|><|start|>assistant";
    CHECK(split(tokenizer, prompt,
                "<|channel|>analysis<|message|>a b<|end|>"
                "<|start|>assistant<|channel|>final<|message|>c<|return|>") == "a b¦c");
    CHECK(split(tokenizer, prompt, "<|channel|>final<|message|><think>") == "¦<think>");
    CHECK(split(tokenizer, prompt, "<|channel|>ana") == "¦");
}

TEST_CASE("H40: a reply is passed on at once, in whole characters") {
    const Tokenizer tokenizer(vocabulary());
    ReasoningSplitter splitter(tokenizer, "<think>");
    std::string chunks;
    for (const int32_t token : tokenizer.encode("é</think>中!", {.add_bos = false})) {
        const ReplyText text = splitter.push(token);
        chunks += text.reasoning + text.answer + ",";
    }
    CHECK(chunks == ",é,,,,,,,,,,,中,!,");
}

} // namespace
} // namespace backplane::test
