// OpenAI's Chat Completions.
#include "handlers.hpp"
#include "openai.hpp"

namespace backplane::server {
namespace {

ToolCall read_chat_call(Field &call) {
    const auto type = call.find("type");
    const bool is_custom = type && type->one_of({"function", "custom"}) == 1;
    Field details = call.require(is_custom ? "custom" : "function");
    ToolCall read{.id = call.text_or_empty("id"),
                  .name = details.require("name").text(),
                  .is_custom = is_custom};
    if (const auto arguments = details.find(is_custom ? "input" : "arguments")) {
        read.arguments =
            arguments->json().is_object() ? arguments->object_text() : arguments->text();
    }
    return read;
}

class ChatCompletionWriter final : public ChoiceWriter {
public:
    ChatCompletionWriter(const ServedModel &model, const Options &options, bool has_logprobs)
        : ChoiceWriter(model, options, 1, has_logprobs, "chatcmpl-",
                       options.streams ? "chat.completion.chunk" : "chat.completion") {}

private:
    void write_text(JsonWriter &json, const Delta &delta) override {
        const ReplyText &text = delta.text;
        json.object(options_.streams ? "delta" : "message");
        if (delta.is_first) {
            json.member("role", "assistant");
        }
        if (!text.answer.empty() || (delta.is_first && text.calls.empty())) {
            json.member("content", text.answer);
        } else if (delta.is_first) {
            json.member("content", nullptr);
        }
        if (!text.reasoning.empty()) {
            json.member("reasoning_content", text.reasoning);
        }
        if (!text.calls.empty()) {
            json.array("tool_calls");
            for (const ToolCallDelta &call : text.calls) {
                write_call(json, call);
            }
            json.end();
        }
        json.end();
    }

    void write_call(JsonWriter &json, const ToolCallDelta &call) const {
        const char *type = call.is_custom ? "custom" : "function";
        json.object();
        if (options_.streams) {
            json.member("index", call.index);
        }
        if (call.name.empty()) {
            json.object(type);
        } else {
            json.member("id", new_id("call_")).member("type", type);
            json.object(type).member("name", call.name);
        }
        json.member(call.is_custom ? "input" : "arguments", call.arguments).end().end();
    }

    void write_logprobs(JsonWriter &json, size_t /*choice*/, const Delta &delta) override {
        write_scored_tokens(json.array("content"), delta.scored, model_.tokenizer());
        json.end().member("refusal", nullptr);
    }

    static void write_scored_tokens(JsonWriter &json, std::span<const Token> tokens,
                                    const Tokenizer &tokenizer) {
        const auto begin_token = [&](const ScoredToken &token) -> JsonWriter & {
            const std::string bytes = tokenizer.spelling(token.id);
            json.object().member("token", bytes).member("logprob", logprob_of(token));
            json.array("bytes");
            for (const unsigned char byte : bytes) {
                json.value(int{byte});
            }
            return json.end();
        };
        for (const Token &token : tokens) {
            begin_token(token.sampled).array("top_logprobs");
            for (const ScoredToken &other : token.top) {
                begin_token(other).end();
            }
            json.end().end();
        }
    }
};

} // namespace

// Clients keep notes of their own in messages, so only the members that hold content are refused.
ChatMessage read_chat_message(Field &field) {
    const Field role = field.require("role");
    role.one_of({"system", "developer", "user", "assistant", "tool"});
    ChatMessage message{.role = role.text(),
                        .name = field.text_or_empty("name"),
                        .tool_call_id = field.text_or_empty("tool_call_id")};
    // Ollama's client leaves out what is empty, as the result of a tool may be.
    const bool may_be_empty = message.role == "assistant" || message.role == "tool";
    if (const auto content = may_be_empty ? field.find("content") : field.require("content")) {
        message = with_content(std::move(message), *content);
    }
    append_part(message.content, field.text_or_empty("refusal"));
    for (const char *key : {"thinking", "reasoning", "reasoning_content"}) {
        if (const auto reasoning = field.find(key)) {
            message.reasoning = reasoning->text();
        }
    }
    if (const auto calls = field.find("tool_calls")) {
        for (Field &call : calls->elements(max_messages)) {
            message.tool_calls.push_back(read_chat_call(call));
        }
    }
    read_ollama_images(field, message);
    for (const char *key : {"audio", "function_call"}) {
        if (const auto lacking = field.find(key); lacking && !lacking->json().empty()) {
            lacking->refuse_as_unsupported();
        }
    }
    return message;
}

void read_chat_tools(Field &body, ChatOptions &options) {
    if (const auto tools = body.find("tools")) {
        for (Field &tool : tools->elements(max_tools)) {
            options.tools.push_back(read_openai_tool(tool));
        }
    }
    read_tool_choice(body, options);
}

Request read_chat_request(Field &body, const ServedModel &model, size_t context) {
    Chat chat(body, model);
    if (body.flag("logprobs")) {
        chat.request.logprobs = 0;
    }
    if (const auto field = body.find("top_logprobs"); field && field->integer(0, max_logprobs)) {
        if (!chat.request.logprobs) {
            field->refuse("needs 'logprobs' to be true");
        }
        chat.request.logprobs = field->integer(0, max_logprobs);
    }
    if (const auto format = body.find("response_format")) {
        read_response_format(*format, chat.request);
    }
    if (!body.text_or_empty("suffix").empty()) {
        body.require("suffix").refuse_as_unsupported();
    }
    read_chat_tools(body, chat.options);
    const Field messages = body.require("messages");
    body.refuse_other_members();

    for (Field &message : messages.elements(max_messages)) {
        chat.messages.push_back(read_chat_message(message));
    }
    chat.make_prompt(messages, model, context);
    return std::move(chat.request);
}

Reply create_chat_completion(const Call &call) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    const ChoiceWriter::Options options(body);
    Request request = read_chat_request(body, call.model, call.model.context());

    auto writer =
        std::make_unique<ChatCompletionWriter>(call.model, options, request.logprobs.has_value());
    Generation generation = generate_one(std::move(request), options.streams, std::move(writer));
    generation.answers_each = options.choices_per_prompt;
    return generation;
}

} // namespace backplane::server
