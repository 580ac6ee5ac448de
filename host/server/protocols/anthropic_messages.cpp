// Anthropic's Messages.
#include "handlers.hpp"
#include "parameters.hpp"
#include "replies.hpp"

namespace backplane::server {
namespace {

// ---- Requests ----

void read_assistant_block(Field &block, ChatMessage &turn, std::optional<std::string> &words) {
    const Field type = block.require("type");
    type.one_of({"text", "thinking", "redacted_thinking", "tool_use"});
    if (type.text() == "text") {
        join_part(words, block.require("text").text());
    } else if (type.text() == "thinking") {
        append_part(turn.reasoning, block.text_or_empty("thinking"));
    } else if (type.text() == "tool_use") {
        turn.tool_calls.push_back({block.require("id").text(), block.require("name").text(),
                                   block.require("input").object_text()});
    }
}

// Templates have no mark for a failed call, so its result says so itself.
ChatMessage read_tool_result(Field &block) {
    ChatMessage result{.role = "tool",
                       .content = block.flag("is_error") ? "Error: " : "",
                       .tool_call_id = block.require("tool_use_id").text()};
    const auto content = block.find("content");
    return content ? with_content(std::move(result), *content) : result;
}

// A message stays where it is, also a system message. Moving one up would change the start of the
// prompt, and nothing after it could come from the cache.
void read_anthropic_message(Field &field, Chat &chat) {
    const Field role = field.require("role");
    const bool is_assistant = role.one_of({"assistant", "user", "system"}) == 0;
    const Field content = field.require("content");
    if (!content.json().is_array()) {
        append_part(is_assistant ? chat.assistant_turn().content
                                 : chat.messages.emplace_back(ChatMessage{role.text()}).content,
                    content.text());
        return;
    }
    std::optional<std::string> own_words;
    MessageParts parts({role.text()}); // They follow the results, which must follow the calls.
    for (Field &block : content.elements(max_messages)) {
        if (is_assistant) {
            read_assistant_block(block, chat.assistant_turn(), own_words);
        } else if (block.require("type").text() == "tool_result") {
            chat.messages.push_back(read_tool_result(block));
        } else {
            parts.add(block);
        }
    }
    if (own_words) {
        append_part(chat.assistant_turn().content, *own_words);
    } else if (!parts.is_empty()) {
        chat.messages.push_back(parts.finish());
    }
}

void read_anthropic_tools(Field &body, ChatOptions &options) {
    if (const auto tools = body.find("tools")) {
        for (Field &tool : tools->elements(max_tools)) {
            // The other types have no schema, since only Anthropic's models know them.
            if (const auto type = tool.find("type")) {
                type->one_of({"custom"});
            }
            options.tools.push_back(read_function(tool, "input_schema"));
        }
    }
    if (auto choice = body.find("tool_choice")) {
        options.allows_parallel_calls = !choice->flag("disable_parallel_tool_use");
        const Field type = choice->require("type");
        type.one_of({"auto", "any", "tool", "none"});
        if (type.text() == "tool") {
            require_tool(options, choice->require("name").text());
        } else if (type.text() != "auto") {
            options.tool_choice = type.text() == "any" ? ToolChoice::required : ToolChoice::none;
        }
    }
}

// In this protocol a model does not think unless it is asked to. Where the request leaves that to
// the model, or says nothing, the server's --reasoning decides first.
void read_thinking(Field &body, Chat &chat) {
    auto &variables = chat.options.variables;
    auto thinking = body.find("thinking");
    if (!thinking) {
        variables.emplace("enable_thinking", false);
        return;
    }
    const Field type = thinking->require("type");
    if (type.one_of({"enabled", "disabled", "adaptive", "between_tools"}) < 2) {
        variables["enable_thinking"] = type.text() == "enabled";
    } else {
        variables.emplace("enable_thinking", true);
    }
    if (const auto budget = thinking->find("budget_tokens")) {
        chat.request.reasoning_budget = budget->integer(0, INT64_MAX);
    }
}

void read_output_config(Field &body, Chat &chat) {
    const auto read_format = [&](std::optional<Field> format) {
        if (format) {
            format->require("type").one_of({"json_schema"});
            set_grammar(chat.request, *format, read_schema(format->require("schema")));
        }
    };
    read_format(body.find("output_format"));
    if (auto config = body.find("output_config")) {
        read_format(config->find("format"));
        if (const auto effort = config->find("effort")) {
            chat.options.variables["reasoning_effort"] = effort->text();
        }
    }
}

Request read_anthropic_request(Field &body, const ServedModel &model, size_t context) {
    Chat chat(body, model);
    read_anthropic_tools(body, chat.options);
    read_thinking(body, chat);
    read_output_config(body, chat);
    if (const auto system = body.find("system")) {
        if (std::string text = read_text(*system); !text.empty()) {
            chat.messages.push_back({"system", std::move(text)});
        }
    }
    // `context_management` allows a server to forget old turns, which this one never does.
    body.ignore({"context_management", "diagnostics", "stream"});
    const Field messages = body.require("messages");
    body.refuse_other_members();

    for (Field &message : messages.elements(max_messages)) {
        read_anthropic_message(message, chat);
    }
    chat.make_prompt(messages, model, context);
    return std::move(chat.request);
}

// ---- Replies ----

class MessageWriter final : public BlockWriter {
public:
    MessageWriter(const ServedModel &model, bool streams, size_t prompt_tokens)
        : BlockWriter(streams, "toolu_"), model_(model), prompt_tokens_(prompt_tokens) {}

    void open(std::string &out) override {
        if (streams()) {
            write_event(out, "message_start", [&](JsonWriter &json) {
                write_head(json.object("message")).array("content").end();
                json.member("stop_reason", nullptr).member("stop_sequence", nullptr);
                write_usage(json, {.prompt_tokens = prompt_tokens_});
            });
        }
    }

    void close(std::string &out) override {
        if (streams()) {
            write_event(out, "message_delta", [&](JsonWriter &json) {
                write_usage(write_ending(json.object("delta")).end(), finished().usage);
            });
            write_event(out, "message_stop", [](JsonWriter &) {});
            return;
        }
        JsonWriter json(out);
        write_head(json.object()).array("content");
        for (const Block &block : blocks()) {
            write_block(json.object(), block, true).end();
        }
        write_usage(write_ending(json.end()), finished().usage);
        json.end();
    }

    void fail(const ApiError &error, std::string &out) override {
        out += fmt::format("event: error\ndata: {}\n\n", anthropic_error_body(error));
    }

private:
    // Clients drop thinking that has no signature. Nothing checks it when it comes back.
    static constexpr const char *signature = "backplane";

    void begin_block(std::string &out) override {
        write_block_event("content_block_start", out, [&](JsonWriter &json) {
            write_block(json.object("content_block"), blocks().back(), false);
        });
    }

    void extend_block(std::string_view piece, std::string &out) override {
        if (blocks().back().kind == Block::Kind::text) {
            write_delta("text_delta", "text", piece, out);
        } else if (blocks().back().kind == Block::Kind::reasoning) {
            write_delta("thinking_delta", "thinking", piece, out);
        } else {
            write_delta("input_json_delta", "partial_json", piece, out);
        }
    }

    void end_block(std::string &out) override {
        if (blocks().back().kind == Block::Kind::reasoning) {
            write_delta("signature_delta", "signature", signature, out);
        }
        write_block_event("content_block_stop", out, [](JsonWriter &) {});
    }

    void write_block_event(std::string_view name, std::string &out, const auto &fill) const {
        write_event(out, name,
                    [&](JsonWriter &json) { fill(json.member("index", blocks().size() - 1)); });
    }

    void write_delta(std::string_view type, std::string_view key, std::string_view text,
                     std::string &out) const {
        write_block_event("content_block_delta", out, [&](JsonWriter &json) {
            json.object("delta").member("type", type).member(key, text);
        });
    }

    static JsonWriter &write_block(JsonWriter &json, const Block &block, bool is_whole) {
        if (block.kind == Block::Kind::text) {
            return json.member("type", "text").member("text", block.text);
        }
        if (block.kind == Block::Kind::reasoning) {
            return json.member("type", "thinking")
                .member("thinking", block.text)
                .member("signature", is_whole ? signature : "");
        }
        return json.member("type", "tool_use")
            .member("id", block.call_id)
            .member("name", block.tool)
            .member("input", whole_arguments(block));
    }

    JsonWriter &write_head(JsonWriter &json) const {
        return json.member("id", id_)
            .member("type", "message")
            .member("role", "assistant")
            .member("model", model_.name);
    }

    JsonWriter &write_ending(JsonWriter &json) const {
        return json.member("stop_reason", stop_reason())
            .member_or_null("stop_sequence", finished().stop);
    }

    const char *stop_reason() const {
        switch (finished().reason) {
        case FinishReason::max_tokens:
            return "max_tokens";
        case FinishReason::context_full:
            return "model_context_window_exceeded";
        case FinishReason::stop_string:
            return "stop_sequence";
        default:
            return finished().ends_with_calls ? "tool_use" : "end_turn";
        }
    }

    // Here `input_tokens` leaves out those that came from the cache.
    static void write_usage(JsonWriter &json, const Usage &usage) {
        json.object("usage")
            .member("input_tokens", usage.prompt_tokens - usage.cached_tokens)
            .member("cache_read_input_tokens", usage.cached_tokens)
            .member("cache_creation_input_tokens", 0)
            .member("output_tokens", usage.generated_tokens)
            .end();
    }

    const ServedModel &model_;
    const size_t prompt_tokens_;
    const std::string id_ = new_id("msg_");
};

} // namespace

Reply create_message(const Call &call) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    const bool streams = body.flag("stream");
    Request request = read_anthropic_request(body, call.model, call.model.context());
    auto writer =
        std::make_unique<MessageWriter>(call.model, streams, request.prompt.tokens.size());
    return generate_one(std::move(request), streams, std::move(writer));
}

Reply count_message_tokens(const Call &call) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    const Request request =
        read_anthropic_request(body, call.model, max_counted_tokens(call.model));
    return HttpResponse{to_text({{"input_tokens", request.prompt.tokens.size()}})};
}

std::string anthropic_error_body(const ApiError &error) {
    static const std::map<int, const char *> types = {{401, "authentication_error"},
                                                      {403, "permission_error"},
                                                      {404, "not_found_error"},
                                                      {413, "request_too_large"},
                                                      {429, "rate_limit_error"}};
    const auto found = types.find(error.status());
    const char *other = error.status() >= 500 ? "api_error" : "invalid_request_error";

    // Claude Code shortens its conversation when it sees these words.
    const std::string opening =
        error.code() == "context_length_exceeded" ? "prompt is too long: " : "";
    return to_text({{"type", "error"},
                    {"error",
                     {{"type", found == types.end() ? other : found->second},
                      {"message", opening + error.what()}}}});
}

} // namespace backplane::server
