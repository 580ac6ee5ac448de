// Calls of tools in each format: how they are read, and which ones the grammar allows.
#include <cstdlib>
#include <random>

#include <nlohmann/json.hpp>

#include "scripted_chat.hpp"

namespace backplane::test {
namespace {

using Json = nlohmann::json;

// The tags that some formats have and their templates never write.
const std::string unwritten_tags = "<|python_tag|><|constrain|><|tool_call|><|/tool_call|>"
                                   "<|tool_call_start|><|tool_call_end|>";

const std::vector<Tool> sample_tools = {
    {"edit", "Changes a file.", R"({"type": "object", "required": ["path", "line"], "properties": {
        "path": {"type": "string"},
        "line": {"type": "integer", "minimum": 1, "maximum": 99},
        "mode": {"enum": ["add", "cut"]},
        "dry": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "spans": {"type": "array", "maxItems": 2, "items": {"$ref": "#/$defs/span"}}},
        "$defs": {"span": {"type": "object", "additionalProperties": false, "required": ["tag"],
                           "properties": {"tag": {"type": "string"}, "at": {"type": "number"}}}}})"},
    {"edit.all-files"}};

const std::vector<ToolCall> sample_calls = {
    {"", "edit",
     R"({"path": "\n a \"b\" \\n {é中😀}], </parameter> <tool_call> <|\"|>\t\n", "line": 12,
                     "mode": "cut", "dry": true, "note": null, "spans": [{"tag": "}", "at": -1.5}, {"tag": ""}]})"},
    {"", "edit.all-files", "{}"},
    {"", "edit", R"({"path": "123", "line": 1, "note": "nul"})"},
    {"", "edit", R"({"path": "", "line": 1, "dry": false})"}};

void check_calls(const ReplyText &reply, const std::vector<ToolCall> &calls) {
    CHECK(reply.answer == "");
    REQUIRE(reply.calls.size() == calls.size());
    for (size_t index = 0; index < calls.size(); ++index) {
        CHECK(reply.calls[index].index == index);
        CHECK(reply.calls[index].name == calls[index].name);
        CHECK(reply.calls[index].is_custom == calls[index].is_custom);
        if (calls[index].is_custom) {
            CHECK(reply.calls[index].arguments == calls[index].arguments);
        } else {
            CHECK(Json::parse(reply.calls[index].arguments) == Json::parse(calls[index].arguments));
        }
    }
}

// Cuts the marked text in two at each place between characters, outside the tokens of tags.
void check_every_split(const ScriptedChat &chat, const std::vector<int32_t> &reply,
                       const std::vector<ToolCall> &calls) {
    const auto tools = chat.reply_options().tools;
    ReasoningSplitter splitter(chat.tokenizer, chat.prompt().text, tools);
    std::string text;
    std::set<size_t> places;
    for (const int32_t token : reply) {
        places.insert(text.size());
        text += splitter.push(token).answer;
    }
    const ReplyText expected = chat.read(reply);
    check_calls(expected, calls);
    for (const size_t place : places) {
        ToolCallParser parser(tools);
        ReplyText whole = parser.push(text.substr(0, place));
        whole += parser.push(text.substr(place));
        whole += parser.finish();
        if (!whole.answer.empty() || !parser.has_whole_calls() ||
            !std::ranges::equal(whole.calls, expected.calls, {}, &ToolCallDelta::arguments,
                                &ToolCallDelta::arguments)) {
            FAIL("a split after " << text.substr(0, place) << " changes the calls");
        }
    }
}

void check_round_trips(ScriptedChat &chat) {
    chat.options.tools = sample_tools;
    chat.options.variables["enable_thinking"] = false;
    const auto check = [&](std::vector<ToolCall> calls) {
        // In this format, nothing tells these characters in a string from the end of the string.
        for (ToolCall &call : calls) {
            if (chat.reply_options().tools->format.name == "MiniMax M2") {
                call.arguments = replace_all(call.arguments, "</parameter>", "</parameter");
            }
        }
        const std::vector<int32_t> reply = chat.written({.role = "assistant", .tool_calls = calls});
        std::string text;
        for (const int32_t token : reply) {
            text += chat.tokenizer.spelling(token);
        }
        CAPTURE(text);
        check_every_split(chat, reply, calls);
        for (const ToolChoice choice : {ToolChoice::automatic, ToolChoice::required}) {
            chat.options.tool_choice = choice;
            CHECK(chat.refused_part(reply) == "");
        }
    };
    for (const ToolCall &call : sample_calls) {
        check({call});
    }
    if (chat.reply_options().tools->allows_parallel_calls) {
        check(sample_calls);
    }

    const std::string patch = "*** a \"b\"\n+\\é😀\n";
    chat.options.tools = {
        {.name = "free", .is_custom = true},
        {.name = "patch",
         .is_custom = true,
         .grammar = GrammarSource{GrammarSource::Kind::lark, R"(start: "*** " (/.+/ "\n")+)"}}};
    check({{"", "free", patch, true}});
    check({{"", "patch", patch, true}});
    CHECK_THAT(chat.refused_part(
                   chat.written({.role = "assistant", .tool_calls = {{"", "patch", "**!", true}}})),
               has_text("!"));
}

TEST_CASE("in each format, the calls that a template writes are read back and allowed") {
    for (const auto &[name, format] : short_formats) {
        for (const TokenType type : {TokenType::control, TokenType::user_defined}) {
            CAPTURE(name, type);
            ScriptedChat chat(short_template(name), type, unwritten_tags);
            check_round_trips(chat);
            CHECK(chat.reply_options().tools->format.name == format);
        }
    }
}

TEST_CASE("calls are read back and allowed where the vocabulary has no token for their tags") {
    for (const char *name : {"qwen-json", "qwen-xml", "mistral", "olmo-3"}) {
        CAPTURE(name);
        ScriptedChat chat(short_template(name), TokenType::control, "",
                          {"<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]",
                           "<function_calls>", "</function_calls>"});
        check_round_trips(chat);
    }
}

TEST_CASE("the calls that published templates write are read back and allowed") {
    SKIP_WITHOUT_TEST_DATA();
    const std::pair<std::string, const char *> published[] = {
        {"Qwen-Qwen2.5-7B-Instruct", "Qwen JSON"},
        {"Qwen-Qwen3-0.6B", "Qwen JSON"},
        {"Qwen3-Coder", "Qwen XML"},
        {"Qwen3.5-4B", "Qwen XML"},
        {"meta-llama-Llama-3.1-8B-Instruct", "Llama 3"},
        {"meta-llama-Llama-3.2-3B-Instruct", "Llama 3"},
        {"mistralai-Mistral-Nemo-Instruct-2407", "Mistral Nemo"},
        {"Mistral-Small-3.2-24B-Instruct-2506", "Mistral"},
        {"mistralai-Ministral-3-14B-Reasoning-2512", "Mistral"},
        {"google-gemma-4-31B-it", "Gemma 4"},
        {"openai-gpt-oss-120b", "gpt-oss"},
        {"HuggingFaceTB-SmolLM3-3B", "SmolLM3"},
        {"ibm-granite-granite-3.3-2B-Instruct", "Granite 3"},
        {"ibm-granite-granite-4.0", "Qwen JSON"},
        {"GLM-4.6", "GLM-4.5"},
        {"NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "Qwen JSON"},
        {"LFM2-8B-A1B", "LFM2"},
        {"GLM-4.7-Flash", "GLM-4.5"},
        {"NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Qwen XML"},
        {"deepseek-ai-DeepSeek-V3.1", "DeepSeek V3.1"},
        {"moonshotai-Kimi-K2", "Kimi K2"}};
    size_t found = 0;
    for (const auto &[name, format] : published) {
        const char *more = std::getenv("MORE_CHAT_TEMPLATES");
        Path path = data_path("chat-templates/" + name + ".jinja");
        if (more && !std::filesystem::exists(path)) {
            path = Path(more + ("/" + name) + ".jinja");
        }
        if (std::filesystem::exists(path)) {
            CAPTURE(name);
            ScriptedChat chat(read_file(path), TokenType::control,
                              unwritten_tags + "<tool_call></tool_call>");
            check_round_trips(chat);
            CHECK(chat.reply_options().tools->format.name == format);
            ++found;
        }
    }
    CHECK(found >= 6);
}

// The schema of `edit`, written out.
bool is_valid_edit(const Json &arguments) {
    const auto is_span = [](const Json &span) {
        return span.at("tag").is_string() && span.value("at", Json(0)).is_number() &&
               span.size() == 1 + span.count("at");
    };
    const Json note = arguments.value("note", Json());
    const Json spans = arguments.value("spans", Json::array());
    const Json mode = arguments.value("mode", Json("add"));
    const auto begins_character = [](char byte) { return (byte & 0xc0) != 0x80; };
    return arguments.at("path").is_string() && arguments.at("line").is_number_integer() &&
           arguments.at("line") >= 1 && arguments.at("line") <= 99 &&
           (mode == "add" || mode == "cut") && arguments.value("dry", Json(true)).is_boolean() &&
           (note.is_null() ||
            std::ranges::count_if(note.get<std::string>(), begins_character) <= 4) &&
           spans.is_array() && spans.size() <= 2 &&
           std::all_of(spans.begin(), spans.end(), is_span) &&
           arguments.size() == 2 + arguments.count("mode") + arguments.count("dry") +
                                   arguments.count("note") + arguments.count("spans");
}

// Writes at random within the masks. It often takes the next byte of an ending, so that it ends.
std::vector<int32_t> random_reply(const ScriptedChat &chat, std::mt19937 &random) {
    const std::unique_ptr<Constraint> constraint = chat.constraint();
    std::vector<int32_t> reply;
    std::vector<int32_t> wanted;
    while (true) {
        const std::span<const uint32_t> mask = constraint->mask();
        if (wanted.empty() && random() % 3 == 0) {
            const char *endings[] = {"\n</parameter>", "\"", "'", "<|\"|>", "</arg_value>",
                                     "<|end|>",        "}",  ",", "]"};
            wanted = chat.tokens_of(endings[random() % std::size(endings)]);
        }
        if (!wanted.empty() && !ScriptedChat::allows(mask, wanted.front())) {
            wanted.clear();
        }
        int32_t token = wanted.empty() ? -1 : wanted.front();
        wanted.erase(wanted.begin(), wanted.begin() + (wanted.empty() ? 0 : 1));
        while (token < 0 || !ScriptedChat::allows(mask, token)) {
            token = static_cast<int32_t>(random() % chat.tokenizer.size());
        }
        if (chat.tokenizer.ends_generation(token)) {
            return reply;
        }
        constraint->accept(token);
        reply.push_back(token);
    }
}

TEST_CASE("in each format, a model that writes at random makes valid calls") {
    std::mt19937 random(7);
    for (const auto &[name, format] : short_formats) {
        ScriptedChat chat(short_template(name), TokenType::user_defined, unwritten_tags);
        chat.options = {.tools = sample_tools,
                        .tool_choice = ToolChoice::required,
                        .allowed_tools = {"edit"},
                        .allows_parallel_calls = false};
        for (int round = 0; round < 12; ++round) {
            const ReplyText reply = chat.read(random_reply(chat, random));
            CAPTURE(name, reply.answer);
            REQUIRE(reply.calls.size() == 1);
            CAPTURE(reply.calls[0].arguments);
            CHECK(reply.answer == "");
            CHECK(reply.calls[0].name == "edit");
            CHECK(is_valid_edit(Json::parse(reply.calls[0].arguments)));
        }
    }
}

const std::string ping = "<tool_call>\n{\"name\": \"ping\", \"arguments\": {}}\n</tool_call>";

ChatOptions ping_and_pong() {
    return {.tools = {{"ping"}, {"pong"}}};
}

TEST_CASE("the choice of tools decides what may be written") {
    const bool has_token = GENERATE(true, false);
    ScriptedChat chat(short_template("qwen-json"), TokenType::user_defined, "",
                      {has_token ? "" : "<tool_call>"});
    chat.options = ping_and_pong();
    CHECK(chat.refused_part("Hello <tool") == "");
    CHECK(chat.refused_part("I look.\n" + ping + "\n" + ping + "\n") == "");
    CHECK(chat.refused_part(R"(<tool_call>{"name":"ping","arguments":{}}</tool_call>)") == "");
    CHECK(chat.refused_part(ping + "Done.") == "Done.</s>");
    CHECK(chat.refused_part("<tool_call>\n{\"name\": \"pang") == "ang</s>");
    CHECK(chat.refused_part("<tool_call>\n{\"name\": \"ping\", \"arguments\": {\"a") == "\"a</s>");
    CHECK(chat.refused_part("<tool_call>\n{") == "</s>");

    chat.options.allows_parallel_calls = false;
    CHECK(chat.refused_part(ping + ping) == ping + "</s>");
    chat.options.tool_choice = ToolChoice::required;
    CHECK(chat.refused_part("Hello") == "Hello</s>");
    CHECK(chat.refused_part("") == "</s>");
    chat.options.allowed_tools = {"pong"};
    CHECK_THAT(chat.refused_part(ping), has_text("ing\""));

    const std::string prompt = chat.prompt().text;
    chat.options.tool_choice = ToolChoice::none;
    CHECK(chat.read(ping) == "¦" + ping);
    CHECK(chat.prompt().text == prompt);
}

TEST_CASE("with a grammar and tools, a reply is an answer that fits or calls") {
    ScriptedChat chat(short_template("qwen-json"));
    chat.options = ping_and_pong();
    chat.rules.grammar = GrammarSource{GrammarSource::Kind::regex, "[0-9]+"};
    CHECK(chat.refused_part("42") == "");
    CHECK(chat.refused_part(ping) == "");
    CHECK(chat.refused_part("4" + ping) == ping + "</s>");
    CHECK(chat.refused_part("Hi") == "Hi</s>");
}

TEST_CASE("text and reasoning are kept apart from calls") {
    ScriptedChat chat(short_template("qwen-json"), TokenType::user_defined, "<think></think>");
    chat.options = ping_and_pong();
    CHECK(chat.read(" a \n") == "¦ a \n");
    CHECK(chat.read("I look.\n\n" + ping + "\n") == "¦I look.¦ping {}");
    CHECK(chat.read("<think>" + ping + "</think>\n\n" + ping) == ping + "¦¦ping {}");
    CHECK(chat.read("<tool_call>\n{\"name\": \"ping\", \"arguments\": {\"a\": [") ==
          "¦¦ping {\"a\": [");
    CHECK(chat.read("a <tool_call>\n{\"na") == "¦a <tool_call>\n{\"na");

    chat.stops = {"{}", ".."};
    CHECK(chat.read("a." + ping) == "¦a.¦ping {}");
    CHECK(chat.read("a.." + ping) == "¦a");

    // A model that repeats the characters of a tag, such as from a file, has made no call.
    chat.stops.clear();
    const ReplyText spelled = chat.read(chat.tokenizer.encode(
        ping, {.add_bos = false, .allows_control = [](size_t, size_t) { return false; }}));
    CHECK(spelled.answer == ping);
    CHECK(spelled.calls.empty());
}

TEST_CASE("arguments are passed on while they are written") {
    for (const auto &[name, format] : short_formats) {
        CAPTURE(name);
        ScriptedChat chat(short_template(name), TokenType::control, unwritten_tags);
        chat.options.tools = sample_tools;
        ReplyDecoder decoder(chat.tokenizer, chat.prompt().text, chat.reply_options());
        size_t pieces = 0;
        const ToolCall call{"", "edit", R"({"path": "ééééé", "line": 1})"};
        for (const int32_t token : chat.written({.role = "assistant", .tool_calls = {call}})) {
            for (const ToolCallDelta &delta : decoder.push(token).calls) {
                pieces += delta.arguments.ends_with("é") ? 1 : 0;
            }
        }
        CHECK(pieces == 5);
        CHECK(decoder.has_whole_calls());
    }
}

TEST_CASE("Kimi is shown its calls under the ids that it would have given them") {
    ScriptedChat chat(short_template("kimi-k2"));
    chat.options.tools = {{"f"}, {"f:g"}};
    chat.messages.push_back(
        {.role = "assistant", .tool_calls = {{"call_a", "f", "{}"}, {"call_b", "f:g", "{}"}}});
    chat.messages.push_back({.role = "tool", .content = "B", .tool_call_id = "call_b"});
    chat.messages.push_back({.role = "tool", .content = "A", .tool_call_id = "call_a"});
    CHECK_THAT(chat.prompt().text, has_text("<|tool_call_begin|>functions.f:g:1<|") &&
                                       has_text("B answers functions.f:g:1") &&
                                       has_text("A answers functions.f:0"));
    CHECK(chat.read("<|tool_calls_section_begin|><|tool_call_begin|>functions.f:g:2"
                    "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>") ==
          "¦¦f:g {}");
}

TEST_CASE("Llama's reply is a call only if it begins as one and names a tool") {
    ScriptedChat chat(short_template("llama-3"), TokenType::control, unwritten_tags);
    chat.options = ping_and_pong();
    const std::string call = R"({"name": "ping", "parameters": {}})";
    for (const std::string &text :
         {std::string(R"({"name": "Ann"})"), std::string(R"({"name": "ping"})"), "See " + call}) {
        CHECK(chat.read(text) == "¦" + text);
        CHECK(chat.refused_part(text) == "");
    }
    for (const std::string &text :
         {" " + call, "<|python_tag|>" + call, R"({"type": "function", )" + call.substr(1)}) {
        CHECK(chat.read(text) == "¦¦ping {}");
        CHECK(chat.refused_part(text) == "");
    }
    CHECK(chat.refused_part(R"({"name": "ping", "parameters": {1})") == "1}</s>");
}

TEST_CASE("GLM-4 calls at the start of its reply, or in a message after its text") {
    ScriptedChat chat(short_template("glm-4"));
    chat.options = ping_and_pong();
    for (const auto &[reply, parts] : {std::pair{"ping\n{}", "¦¦ping {}"},
                                       {"ping is a tool", "¦ping is a tool"},
                                       {"I look.<|assistant|>pong\n{}", "¦I look.¦pong {}"}}) {
        CHECK(chat.read(reply) == parts);
        CHECK(chat.refused_part(reply) == "");
    }
}

TEST_CASE("gpt-oss reasons, comments and calls in its channels") {
    ScriptedChat chat(short_template("gpt-oss"), TokenType::control, unwritten_tags);
    chat.options = ping_and_pong();
    const std::string thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    const std::string comment = "<|channel|>commentary<|message|>I look.<|end|><|start|>assistant";
    const std::string call =
        "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}";
    const std::string answer = "<|channel|>final<|message|>7";
    CHECK(chat.read(thought + comment + call) == "Hm.¦I look.¦ping {}");
    CHECK(chat.read(thought + answer) == "Hm.¦7");
    CHECK(chat.refused_part(thought + comment + call) == "");
    CHECK(chat.refused_part(thought + answer + " or so") == "");
    CHECK(chat.refused_part(thought + "<|channel|>commentary to=python") == "python</s>");

    chat.rules.grammar = GrammarSource{GrammarSource::Kind::regex, "[0-9]+"};
    CHECK(chat.refused_part(thought + answer + " or so") == " or so</s>");
    chat.options.tool_choice = ToolChoice::required;
    CHECK(chat.refused_part(thought + answer) == "final<|message|>7</s>");
    chat.options.tool_choice = ToolChoice::none;
    CHECK_THAT(chat.refused_part(thought + call), has_text("commentary"));
}

TEST_CASE("the schema tells the type of a bare value") {
    ScriptedChat chat(short_template("qwen-xml"));
    const auto read = [&](const std::string &schema, const std::string &value) {
        chat.options.tools = {{"f", "", R"({"properties": {"a": )" + schema + "}}"}};
        const std::string reply = "<tool_call>\n<function=f>\n<parameter=a>\n" + value +
                                  "\n</parameter>\n</function>\n</tool_call>";
        return chat.refused_part(reply).empty()
                   ? Json::parse(chat.read(chat.tokens_of(reply)).calls.at(0).arguments)
                         .at("a")
                         .dump()
                   : "refused";
    };
    CHECK(read(R"({"type": "string"})", "true") == R"("true")");
    CHECK(read(R"({"type": "boolean"})", "True") == "true");
    CHECK(read(R"({"const": false})", "True") == "refused");
    CHECK(read(R"({"type": "integer"})", "one") == "refused");
    CHECK(read(R"({"type": ["string", "integer"]})", "12") == "12");
    CHECK(read(R"({"type": ["string", "integer"]})", "1.5") == R"("1.5")");
    CHECK(read(R"({"type": ["string", "integer"], "minimum": 5})", "3") == "refused");
    CHECK(read(R"({"type": "string", "pattern": "^a\\d$"})", "a1") == R"("a1")");
    CHECK(read(R"({"type": "string", "pattern": "^a\\d$"})", "ab") == "refused");
    CHECK(read("{}", "[1, null]") == "[1,null]");
    CHECK(read("{}", "[1] says") == R"("[1] says")");
    CHECK(read(R"({"type": "array", "items": {"$ref": "#/properties/a"}})", "[[]]") == "[[]]");

    chat.options.tools = {{"f", "", R"({"additionalProperties": {"type": "integer"}})"}};
    const std::string free_key =
        "<tool_call><function=f><parameter=x y>\n1\n</parameter></function></tool_call>";
    CHECK(chat.refused_part(free_key) == "");
    CHECK(chat.read(free_key) == R"(¦¦f {"x y": 1})");
    chat.options.tools = {{"f", "", R"({"type": "object", "required": null})"}};
    CHECK(chat.refused_part(free_key) == "");
}

TEST_CASE("optional members come in any order, and one that repeats counts once") {
    ScriptedChat chat(short_template("glm-4.5"));
    chat.options.tools = sample_tools;
    const auto call_with =
        [](std::initializer_list<std::pair<const char *, const char *>> members) {
            std::string text = "<tool_call>edit";
            for (const auto &[key, value] : members) {
                text += fmt::format("<arg_key>{}</arg_key><arg_value>{}</arg_value>", key, value);
            }
            return text + "</tool_call>";
        };
    const std::string call = call_with(
        {{"dry", "true"}, {"path", "a"}, {"line", "1"}, {"mode", "add"}, {"mode", "cut"}});
    CHECK(chat.refused_part(call) == "");
    CHECK(chat.read(call) == R"(¦¦edit {"dry": true, "path": "a", "line": 1, "mode": "add"})");
    CHECK(chat.refused_part(call_with({{"path", "a"}})) == "</tool_call></s>");
}

TEST_CASE("keyword arguments may have Python's quotes and constants") {
    ScriptedChat chat(short_template("lfm2"), TokenType::control, unwritten_tags);
    chat.options.tools = sample_tools;
    const std::string reply =
        R"(<|tool_call_start|>[edit(path='it\'s "a"\n', line=2, mode='add', dry=False, note=None)]<|tool_call_end|>)";
    CHECK(chat.refused_part(reply) == "");
    CHECK(
        chat.read(reply) ==
        R"(¦¦edit {"path": "it's \"a\"\n", "line": 2, "mode": "add", "dry": false, "note": null})");
}

TEST_CASE("the input of a custom tool is unescaped, wherever it is cut") {
    CustomInputReader reader;
    std::string text;
    for (const char byte : std::string_view(R"({"input": "a\"\\\n\u00e9\ud83d\ude00\ud83d!"})")) {
        text += reader.push({&byte, 1});
    }
    CHECK(text == "a\"\\\né😀\uFFFD!");
}

TEST_CASE("a tool that cannot be used is refused by name") {
    ScriptedChat chat(short_template("qwen-xml"));
    const auto with = [&](const Tool &tool) {
        chat.options.tools = {{"fine"}, tool};
        chat.constraint();
    };
    CHECK_THROWS_WITH(with({"a b"}), has_text("'a b' cannot be used: a name must"));
    CHECK_THROWS_WITH(with({"fine"}), has_text("the same name"));
    CHECK_THROWS_WITH(with({"f", "", "[1]"}), has_text("'f' cannot be used: its parameters"));
    CHECK_THROWS_WITH(with({"f", "", R"({"type": "string"})"}),
                      has_text("must describe an object"));
    CHECK_THROWS_WITH(with({"f", "", R"({"required": 5})"}), has_text("malformed"));
    CHECK_THROWS_WITH(with({"f", "", R"({"oneOf": [{}]})"}),
                      has_text("'oneOf' cannot be enforced"));
    CHECK_THROWS_WITH(with({"f", "", R"({"properties": {"a": {"$ref": "#/b"}}})"}),
                      has_text("'#/b'"));
    CHECK_THROWS_WITH(
        with({"f", "", R"({"properties": {"a": {"type": "array", "uniqueItems": true}}})"}),
        has_text("'f' cannot be used") && has_text("uniqueItems"));
    CHECK_THROWS_WITH(with({"f", "", std::string(100000, '[')}), has_text("deeper than the limit"));

    chat.options = {.allowed_tools = {"ping"}};
    CHECK_THROWS_WITH(chat.prompt(), has_text("names 'ping'"));
    chat.options = {.tool_choice = ToolChoice::required};
    CHECK_THROWS_WITH(chat.prompt(), has_text("no tools are given"));
}

TEST_CASE("the parameters of all tools share one limit, with all that they copy") {
    // Each of 100 required names copies 100 kB, which only one tool can afford.
    std::string names = R"("a")";
    for (int index = 1; index < 100; ++index) {
        names += fmt::format(R"(, "a{}")", index);
    }
    const std::string schema = fmt::format(
        R"({{"required": [{}], "additionalProperties": {{"type": "{}", "title": "{}"}}}})", names,
        GENERATE("string", "boolean"), std::string(100'000, 't'));
    ScriptedChat chat(short_template("qwen-xml"));
    chat.options.tools = {{"first", "", schema}};
    CHECK(chat.reply_options().tools->find("first")->parameters.named.size() == 100);
    chat.options.tools.push_back({"second", "", schema});
    CHECK_THROWS_WITH(chat.reply_options(), has_text("'second'") && has_text("limit of 16 MiB"));
}

TEST_CASE("a grammar holds from the end of the reasoning") {
    const bool has_tokens = GENERATE(true, false);
    ScriptedChat chat(
        "Reason in <think></think>. {{ messages[0].content }}{{ tail }}", TokenType::user_defined,
        "", has_tokens ? std::set<std::string>() : std::set<std::string>{"<think>", "</think>"});
    chat.rules.grammar = GrammarSource{GrammarSource::Kind::regex, "[0-9]+"};
    CHECK(chat.refused_part("<think>\nAny text.\n</think>\n\n42") == "");
    CHECK(chat.refused_part("42") == "");
    CHECK(chat.refused_part("<think>a</think>b") == "b</s>");
    CHECK(chat.refused_part("<think>a</think>\n\n\n1") == "\n1</s>");
    CHECK(chat.refused_part("<think>a") == "</s>");
    CHECK(chat.refused_part("4<think>") == "<think></s>");

    chat.messages = {{"user", "<think>\n"}}; // as if the template had opened it
    CHECK(chat.refused_part("a</think>4") == "");
    chat.messages = {{"user", "<think></think>\n"}};
    CHECK(chat.refused_part("<think>") == "<think></s>");
}

TEST_CASE("no token both ends the reasoning and begins an answer unseen") {
    const Tokenizer tokenizer(vocabulary({">x", ">\n"}, TokenType::normal));
    const std::vector ends = {*tokenizer.eos()};
    const ReplyConstraints constraints(tokenizer, ends, tokenizer.size());
    const auto constraint =
        constraints.prepare("<think>", {.splits_reasoning = true},
                            {GrammarSource::json_object()})(make_grammar_budget());
    CHECK(ScriptedChat::allows(constraint->mask(), *tokenizer.find(">x")));
    for (const int32_t token : tokenizer.encode("a</think", {.add_bos = false})) {
        constraint->accept(token);
    }
    CHECK(!ScriptedChat::allows(constraint->mask(), *tokenizer.find(">x")));
    CHECK(ScriptedChat::allows(constraint->mask(), *tokenizer.find(">\n")));
}

TEST_CASE("a budget ends the reasoning, between characters") {
    const bool has_tokens = GENERATE(true, false);
    ScriptedChat chat("{{ messages[0].content }}", TokenType::control,
                      has_tokens ? "<think></think>" : "");
    chat.rules.reasoning_budget = 3;
    CHECK(chat.refused_part("<think>12</think>A long answer") == "");
    CHECK(chat.refused_part("<think>123</think>A long answer") == "");
    CHECK(chat.refused_part("<think>1234") == "4</s>");
    CHECK(chat.refused_part("<think>12中4") == "4</s>");
    CHECK(chat.refused_part("No reasoning at all") == "");
    chat.rules.reasoning_budget = 0;
    CHECK(chat.refused_part("<think>1") == "1</s>");

    ScriptedChat channels(short_template("gpt-oss"), TokenType::control, unwritten_tags);
    channels.rules.reasoning_budget = 1;
    const std::string thought = "<|channel|>analysis<|message|>1<|end|><|start|>assistant";
    CHECK(channels.refused_part("<|channel|>analysis<|message|>12") == "2</s>");
    CHECK(channels.refused_part(thought + "<|channel|>final<|message|>Yes") == "");
    CHECK(channels.refused_part(thought + "<|channel|>analysis") == "analysis</s>");
}

} // namespace
} // namespace backplane::test
