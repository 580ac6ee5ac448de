// Conversations as clients send them, in templates that cannot take all of them.
#include "infill.hpp"
#include "scripted_chat.hpp"

namespace backplane::test {
namespace {

using Messages = std::vector<ChatMessage>;

const std::string each_turn = "{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}";

std::string rendered(const std::string &source, const Messages &messages,
                     const ChatOptions &options = {}) {
    return ChatTemplate(source, Tokenizer(vocabulary())).apply(messages, options).text;
}

std::string refusing(const std::string &condition) {
    return "{% for m in messages %}{% if " + condition +
           " %}{{ raise_exception('No') }}{% endif %}{% endfor %}" + each_turn;
}

TEST_CASE("system messages reach the model, each in its place") {
    const Messages messages = {{"system", "S"}, {"developer", "D"}, {"user", "a"},
                               {"system", "T"}, {"assistant", "b"}, {"system", "U"},
                               {"user", "c"}};
    CHECK(rendered(each_turn, messages) ==
          "[system: S][system: D][user: a][system: T][assistant: b][system: U][user: c]");

    const std::string only_first = "[system: S\n\nD][user: a\n\nT][assistant: b][user: U\n\nc]";
    const std::string dropping = "{% for m in messages %}{% if loop.first or m.role != 'system' %}"
                                 "[{{ m.role }}: {{ m.content }}]{% endif %}{% endfor %}";
    const std::string hoisting =
        "{% set messages = messages | selectattr('role', 'eq', 'system') | list + "
        "messages | rejectattr('role', 'eq', 'system') | list %}" +
        each_turn;
    const std::string without_system = refusing("m.role == 'system'");
    CHECK(rendered(without_system, messages) ==
          "[user: S\n\nD\n\na\n\nT][assistant: b][user: U\n\nc]");
    for (const std::string &source :
         {refusing("m.role == 'system' and not loop.first"), dropping, hoisting}) {
        CHECK(rendered(source, messages) == only_first);
        CHECK(only_first.starts_with(rendered(source, {messages.begin(), messages.begin() + 4})));
    }
    CHECK(rendered(without_system, {{"system", "S"}}) == "[user: S]");
    CHECK(rendered(without_system, {{"system", "S"}, {"assistant", "a"}}) ==
          "[user: S][assistant: a]");
}

TEST_CASE("messages of one role are joined only for a template that wants turns") {
    const Messages messages = {{"user", "a"}, {"user", "b"}};
    CHECK(rendered(each_turn, messages) == "[user: a][user: b]");
    CHECK(rendered(refusing("not loop.first and loop.previtem.role == m.role"), messages) ==
          "[user: a\n\nb]");
}

TEST_CASE("a last message of the assistant is continued") {
    const std::string source = each_turn + "{{ '[assistant: ' if add_generation_prompt }}";
    const ChatOptions options{.continues_last_message = true};
    CHECK(rendered(source, {{"user", "a"}, {"assistant", "a "}}, options) ==
          "[user: a][assistant: a ");
    CHECK(rendered(source, {{"user", "a"}, {"assistant", ""}}, options) == "[user: a][assistant: ");
    CHECK(rendered(source, {{"user", "a"}}, options) == "[user: a][assistant: ");
    CHECK(rendered(source, {{"assistant", "a"}}) == "[assistant: a][assistant: ");
    CHECK(rendered("{{ messages[-1].content | trim }}.", {{"assistant", "a "}}, options) == "a");
    CHECK_THROWS_WITH(rendered("x", {{"assistant", "a"}}, options),
                      has_text("cannot be continued"));
}

const Messages two_calls = {
    {"user", "Go."},
    {.role = "assistant",
     .tool_calls = {{"call_0123456789a", "f", R"({"b":1,"a":"x"})"}, {"B23456789", "g", ""}}},
    {.role = "tool", .content = "G", .tool_call_id = "B23456789"},
    {.role = "tool", .content = "F", .tool_call_id = "call_0123456789a"}};

TEST_CASE("calls and their results reach a template that takes one call at a time") {
    CHECK_THAT(
        rendered(short_template("gpt-oss"), two_calls, {.tools = {{"f"}, {"g"}}}),
        has_text(R"(functions.f<|channel|>commentary json<|message|>{"b": 1, "a": "x"}<|call|>)"
                 "<|start|>tool<|message|>F<|end|><|start|>assistant to=functions.g"
                 "<|channel|>commentary json<|message|>{}<|call|><|start|>tool<|message|>G"));
    CHECK_THAT(
        rendered(short_template("llama-3"), two_calls),
        has_text("\nF<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n{\"name\": \"g\""));

    Messages talking = two_calls;
    talking[1].content = "I look.";
    talking[1].reasoning = "Hm.";
    CHECK_THAT(rendered(short_template("gpt-oss"), talking), has_text("Hm.\n\nI look.<|end|>"));
}

TEST_CASE("Mistral's template gets ids of nine characters, and the user's words after a result") {
    Messages messages = two_calls;
    messages.push_back({"user", "Stop."});
    CHECK(std::regex_search(
        rendered(short_template("mistral"), messages),
        std::regex(
            R"(f\[CALL_ID\](\w{9})\[.*g\[CALL_ID\]B23456789\[.*\]B23456789 G.*\]\1 F\n\nStop)")));
}

TEST_CASE("calls are written for a template that writes none") {
    CHECK(
        rendered(short_template("phi-4"), {two_calls.begin(), two_calls.begin() + 3},
                 {.tools = {{"f", "Does."}}}) ==
        R"(<|system|>You are a helpful assistant with some tools.<|tool|>[{"name": "f", )"
        R"("description": "Does.", "parameters": {"type": "object", "properties": {}}}]<|/tool|><|end|>)"
        R"(<|user|>Go.<|end|><|assistant|><|tool_call|>[{"name": "f", "arguments": {"b": 1, "a": "x"}}, )"
        R"({"name": "g", "arguments": {}}]<|/tool_call|><|end|><|tool|>G<|end|><|assistant|>)");
}

TEST_CASE("a call that was cut off can be sent back") {
    CHECK_THAT(rendered(short_template("qwen-xml"),
                        {{.role = "assistant", .tool_calls = {{"", "f", "{\"a"}}}}),
               has_text("<parameter=arguments>\n{\"a\n"));
}

TEST_CASE("tools and calls are never dropped in silence") {
    const std::string unknown_format = "{{ tools }}{% for m in messages %}{{ m }}{% endfor %}";
    for (const std::string &source : {each_turn, unknown_format}) {
        CHECK_THROWS_WITH(rendered(source, {{"user", "a"}}, {.tools = {{"f"}}}),
                          has_text("no format of tool calls"));
    }
    CHECK(rendered(each_turn, {{"user", "a"}},
                   {.tools = {{"f"}}, .tool_choice = ToolChoice::none}) == "[user: a]");
    CHECK_THROWS_WITH(rendered(each_turn, two_calls), has_text("cannot write"));
    CHECK_THROWS_WITH(
        rendered("{% if quiet %}{% set tools = none %}{% endif %}" + short_template("qwen-json"),
                 {{"user", "a"}}, {.variables = {{"quiet", true}}, .tools = {{"ping"}}}),
        has_text("leaves it out"));
}

TEST_CASE("no byte of a tool, a call or a result becomes a marker") {
    for (const auto &[name, format] : short_formats) {
        CAPTURE(name);
        ScriptedChat chat(short_template(name), TokenType::user_defined,
                          "<|tool_call|><|tool_call_start|>");
        const auto markers_with = [&](const std::string &text) {
            const std::string quoted = json_string(text);
            chat.options.tools = {
                {"f", text, fmt::format(R"({{"properties": {{{0}: {{"enum": [{0}]}}}}}})", quoted)},
                {"g", text, "", true, GrammarSource{GrammarSource::Kind::regex, text}}};
            chat.messages = {{"user", "a"},
                             {.role = "assistant",
                              .tool_calls = {{text, text, fmt::format("{{{0}: [{0}]}}", quoted)},
                                             {"", "g", text, true}}},
                             {.role = "tool", .content = text, .tool_call_id = text}};
            std::vector<int32_t> tokens = chat.prompt().tokens;
            std::erase_if(tokens, [&](int32_t token) { return !chat.tokenizer.is_marker(token); });
            return tokens;
        };
        std::string all_markers;
        for (int32_t id = 0; id < std::ssize(chat.tokenizer); ++id) {
            all_markers += chat.tokenizer.is_marker(id) ? chat.tokenizer.spelling(id) : "";
        }
        CHECK(markers_with(all_markers) == markers_with("plain"));
    }
}

std::string infill_tokens(const std::vector<std::string> &tags, const Infill &infill,
                          size_t context = 99) {
    const Metadata metadata = vocabulary(tags);
    const Tokenizer tokenizer(metadata);
    std::string text;
    for (const int32_t token : make_infill_prompt(infill, metadata, tokenizer, context).tokens) {
        text += tokenizer.is_marker(token) ? "«" + tokenizer.spelling(token) + "»"
                                           : tokenizer.piece(token);
    }
    return text;
}

TEST_CASE("a prompt to fill in the middle has the model's own tokens and order") {
    const std::vector<std::string> qwen = {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>",
                                           "<|file_sep|>", "<|repo_name|>"};
    CHECK(infill_tokens(qwen, {"p</s>", "s", "m"}) ==
          "«<s>»«<|fim_prefix|>»p</s>«<|fim_suffix|>»s«<|fim_middle|>»m");
    const Infill with_file{"p", "s", "", {{"a.c", "A\n"}}};
    CHECK(infill_tokens(qwen, with_file) ==
          "«<s>»«<|repo_name|>»project\n«<|file_sep|>»a.c\nA\n«<|file_sep|>»file\n"
          "«<|fim_prefix|>»p«<|fim_suffix|>»s«<|fim_middle|>»");
    CHECK(infill_tokens({"[PREFIX]", "[SUFFIX]"}, with_file) ==
          "«<s>»«[SUFFIX]»s«[PREFIX]»A\n\n\np");
    CHECK_THROWS_WITH(infill_tokens({}, with_file), has_text("no tokens to fill in the middle"));
    CHECK_THROWS_AS(infill_tokens(qwen, {"p", "s"}, 5), PromptTooLong);
}

TEST_CASE("a prompt is refused only beyond the context, and far beyond it is not counted") {
    const Tokenizer tokenizer(vocabulary({"ba", "abab"}, TokenType::normal));
    const auto refusal = [&](const std::string &text, size_t context) -> std::string {
        try {
            tokenizer.encode(text, {.add_bos = false, .parse_special = true, .context = context});
            return "none";
        } catch (const PromptTooLong &error) {
            return error.tokens ? std::to_string(*error.tokens) : "uncounted";
        }
    };
    const auto repeated = [](const std::string &part, size_t count) {
        std::string text;
        while (count-- > 0) {
            text += part;
        }
        return text;
    };
    const std::string word = repeated("abab", 20000);
    CHECK(refusal(word, 20000) == "none");
    CHECK(refusal(word, 19999) == "20000");
    for (const std::string &text : {word, repeated("x", 20000), repeated("</s>", 20000)}) {
        CHECK(refusal(text, 100) == "uncounted");
    }

    const ChatTemplate chat("{{ messages[0].content }}", tokenizer);
    CHECK(chat.apply({{"user", "xx"}}, {}, 3).tokens.size() == 3);
    CHECK_THROWS_WITH(chat.apply({{"user", "xxx"}}, {}, 3), has_text("it has 4 tokens"));
}

} // namespace
} // namespace backplane::test
