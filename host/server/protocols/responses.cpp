// OpenAI's Responses.
#include <charconv>
#include <ctime>

#include "handlers.hpp"
#include "openai.hpp"

namespace backplane::server {
namespace {

constexpr std::string_view response_prefix = "resp_";

[[noreturn]] void refuse_unknown_response(std::string_view id, int status, std::string parameter,
                                          std::string code) {
    throw ApiError(status,
                   fmt::format("'{:.80}' is not stored; the server keeps the latest {} MiB of each "
                               "key's responses until it stops, so send the whole conversation",
                               id, ResponseStore::max_bytes >> 20),
                   std::move(parameter), std::move(code));
}

// ---- Requests ----

struct NamespacedTool {
    std::string space;
    std::string name;
};

// The conversation up to a response. A request that waits holds no copy of what is stored.
struct History {
    std::vector<StoredItem> items() const {
        std::vector<StoredItem> all;
        if (previous) {
            all = previous->input;
            all.insert(all.end(), previous->output.begin(), previous->output.end());
        }
        all.insert(all.end(), added.begin(), added.end());
        return all;
    }

    std::shared_ptr<const StoredResponse> previous;
    std::vector<StoredItem> added;
};

// What a request asks for, and what its response repeats of it.
class ResponseRequest {
public:
    ResponseRequest(Field &body, const Call &call, ResponseStore &store, size_t context)
        : chat(body, call.model), streams(body.flag("stream")), is_stored(body.flag("store", true)),
          call_(call), store_(store) {
        if (const auto list = body.find("tools")) {
            read_tools(*list);
        }
        read_options(body);
        const std::string instructions = body.text_or_empty("instructions");
        const auto previous = body.find("previous_response_id");
        const auto input = previous ? body.find("input") : body.require("input");
        body.refuse_other_members();
        note_echoes(body);

        if (previous) {
            read_previous(*previous);
        }
        if (input && input->json().is_array()) {
            for (Field &item : input->elements(max_messages)) {
                read_input_item(item);
            }
        } else if (input) {
            chat.messages.push_back({.role = "user", .content = input->text()});
            keep({{"role", "user"}, {"content", input->text()}});
        }
        if (!is_stored) {
            history = {};
        }
        if (!instructions.empty()) {
            chat.messages.insert(chat.messages.begin(), {"system", instructions});
        }
        chat.make_prompt(input ? *input : *previous, call.model, context);
        chat.messages.clear();
    }

    Chat chat;
    bool streams;
    bool is_stored;
    History history;                                        // if the response is stored
    std::map<std::string, NamespacedTool> namespaced_tools; // by the names that the model knows
    std::map<std::string, std::string> echoes;              // members of the response, as JSON

private:
    // Codex lists tools that only OpenAI's own service can run, such as web_search, and expects
    // other servers to pass over them. The response lists the tools that the model was offered.
    void read_tools(const Field &list) {
        JsonWriter offered(echoes["tools"]);
        offered.array();
        for (Field &tool : list.elements(max_tools)) {
            const std::string &type = tool.require("type").text();
            if (type == "namespace") {
                read_namespace(tool);
            } else if (type == "function" || type == "custom") {
                chat.options.tools.push_back(read_openai_tool(tool));
            } else {
                continue;
            }
            offered.value(RawJson{tool.object_text()});
        }
        offered.end();
    }

    // Templates know no namespaces, so the description of one goes before that of its first tool.
    void read_namespace(Field &field) {
        const std::string &space = field.require("name").text();
        std::string description = field.text_or_empty("description");
        if (space.size() > max_namespace_bytes) {
            field.require("name").refuse(
                fmt::format("is longer than the limit of {} bytes", max_namespace_bytes));
        }
        std::vector<Tool> &tools = chat.options.tools;
        for (Field &member : field.require("tools").elements(max_tools)) {
            Tool &tool = tools.emplace_back(read_openai_tool(member));
            append_part(description, tool.description);
            tool.description = std::exchange(description, {});
            std::string own_name = std::exchange(tool.name, qualified_name(space, tool.name));
            namespaced_tools[tool.name] = {space, std::move(own_name)};
        }
        if (tools.size() > max_tools) {
            field.refuse(fmt::format("brings the tools above the limit of {}", max_tools));
        }
    }

    void read_options(Field &body) {
        read_tool_choice(body, chat.options);
        if (auto text = body.find("text")) {
            if (const auto format = text->find("format")) {
                read_response_format(*format, chat.request);
            }
            text->ignore({"verbosity"});
            text->refuse_other_members();
        }
        // All else that can be included belongs to hosted tools, or is encrypted reasoning, in
        // place of which the reasoning comes as text.
        if (const auto include = body.find("include")) {
            for (const Field &name : include->elements(max_tools)) {
                if (name.text() == "message.output_text.logprobs") {
                    name.refuse_as_unsupported();
                }
            }
        }
        if (const auto field = body.find("top_logprobs"); field && field->json() != 0) {
            field->refuse_as_unsupported();
        }
        // The first limits hosted tools. The second matters only for a prompt that is refused.
        body.ignore({"max_tool_calls", "truncation"});
    }

    void note_echoes(Field &body) {
        static const Json defaults = Json::parse(R"({
            "instructions": null, "max_output_tokens": null, "metadata": {},
            "parallel_tool_calls": true, "previous_response_id": null, "reasoning": null,
            "store": true, "text": {"format": {"type": "text"}}, "tool_choice": "auto"})");
        for (const auto &[key, fallback] : defaults.get_ref<const Json::object_t &>()) {
            const auto given = body.find(key);
            echoes[key] = to_text(given ? given->json() : fallback);
        }
        if (echoes["metadata"].size() > max_metadata_bytes) {
            body.require("metadata")
                .refuse(fmt::format("is larger than the limit of {} KiB; shorten it",
                                    max_metadata_bytes >> 10));
        }
        echoes.emplace("tools", "[]");
        echoes["temperature"] = fmt::to_string(chat.request.sampling.temperature);
        echoes["top_p"] = fmt::to_string(chat.request.sampling.top_p);
    }

    void read_previous(const Field &id) {
        history.previous = store_.find(call_.scope, id.text());
        if (!history.previous) {
            refuse_unknown_response(id.text(), 400, id.path(), "previous_response_not_found");
        }
        for (const StoredItem &item : history.items()) {
            read_stored_item(*item);
        }
    }

    void keep(const Json &item) {
        if (is_stored) {
            history.added.push_back(std::make_shared<const std::string>(to_text(item)));
        }
    }

    void read_input_item(Field &item) {
        const auto type = item.find("type");
        if (type ? type->json() == "item_reference" : item.find("id") && !item.find("role")) {
            read_reference(item.require("id"));
        } else {
            read_item(item);
            keep(item.json());
        }
    }

    // The id of an item is "KIND_RESPONSE_INDEX".
    void read_reference(const Field &field) {
        const std::string &id = field.text();
        const size_t start = id.find('_') + 1;
        const size_t end = id.rfind('_');
        const auto stored =
            store_.find(call_.scope, std::string(response_prefix) + id.substr(start, end - start));
        size_t index = SIZE_MAX;
        std::from_chars(id.data() + (end + 1), id.data() + id.size(), index);
        if (!stored || index >= stored->output.size()) {
            refuse_unknown_response(id, 404, field.path(), "not_found");
        }
        referenced_bytes_ += stored->output[index]->size();
        if (referenced_bytes_ > max_body_bytes) {
            field.refuse(fmt::format("brings the items that are referred to above the limit of {} "
                                     "MiB; shorten the conversation",
                                     max_body_bytes >> 20));
        }
        read_stored_item(*stored->output[index]);
        history.added.push_back(stored->output[index]);
    }

    void read_stored_item(const std::string &text) {
        const Json document = Json::parse(text);
        Field item(document);
        read_item(item);
    }

    void read_item(Field &item) {
        const auto given = item.find("type");
        if (given) {
            given->one_of({"message", "reasoning", "function_call", "function_call_output",
                           "custom_tool_call", "custom_tool_call_output", "item_reference"});
        }
        const std::string type = given ? given->text() : "message";
        if (type == "message") {
            read_message_item(item);
        } else if (type == "reasoning") {
            read_reasoning_item(item);
        } else if (type.ends_with("_output")) {
            chat.messages.push_back(
                with_content({.role = "tool", .tool_call_id = item.require("call_id").text()},
                             item.require("output")));
        } else {
            const bool is_custom = type == "custom_tool_call";
            chat.assistant_turn().tool_calls.push_back(
                {item.require("call_id").text(), read_tool_name(item),
                 item.require(is_custom ? "input" : "arguments").text(), is_custom});
        }
    }

    void read_message_item(Field &item) {
        const Field role = item.require("role");
        const Field content = item.require("content");
        if (role.one_of({"assistant", "user", "system", "developer"}) == 0) {
            append_part(chat.assistant_turn().content, read_text(content));
        } else {
            chat.messages.push_back(with_content({role.text()}, content));
        }
    }

    void read_reasoning_item(Field &item) {
        for (const char *key : {"content", "summary"}) {
            if (const auto parts = item.find(key); parts && !parts->json().empty()) {
                return append_part(chat.assistant_turn().reasoning, read_text(*parts));
            }
        }
    }

    static constexpr size_t max_namespace_bytes = 256;
    static constexpr size_t max_metadata_bytes = 64 << 10;

    const Call &call_;
    ResponseStore &store_;
    size_t referenced_bytes_ = 0;
};

// ---- Replies ----

class ResponseWriter final : public BlockWriter {
public:
    ResponseWriter(ResponseRequest &asked, const Call &call, ResponseStore &store)
        : BlockWriter(asked.streams, "call_"), model_(call.model), scope_(call.scope),
          store_(asked.is_stored ? &store : nullptr), history_(std::move(asked.history)),
          namespaced_tools_(std::move(asked.namespaced_tools)), echoes_(std::move(asked.echoes)) {}

    void open(std::string &out) override {
        if (streams()) {
            const std::string response = describe("in_progress");
            write_response_event("response.created", response, out);
            write_response_event("response.in_progress", response, out);
        }
    }

    void close(std::string &out) override {
        const std::string status = is_cut_short(finished().reason) ? "incomplete" : "completed";
        std::string response = describe(status);
        if (streams()) {
            write_response_event("response." + status, response, out);
        } else {
            out += response;
        }
        if (store_) {
            StoredResponse stored{.input = history_.items(), .body = std::move(response)};
            for (size_t index = 0; index < blocks().size(); ++index) {
                std::string item;
                JsonWriter json(item);
                write_item(json.object(), index, true);
                json.end();
                stored.output.push_back(std::make_shared<const std::string>(std::move(item)));
            }
            store_->add(scope_, std::string(response_prefix) + key_, std::move(stored));
        }
    }

    void fail(const ApiError &error, std::string &out) override {
        write_response_event("response.failed", describe("failed", &error), out);
    }

private:
    // The names of what belongs to one kind of block.
    struct Names {
        const char *item_type;
        const char *id_prefix;
        const char *text_key;
        const char *delta_event;
        const char *done_event;
        const char *part_type = nullptr; // Calls have no parts.
    };

    static const Names &names_of(const Block &block) {
        static constexpr Names by_kind[] = {
            {"reasoning", "rs", "text", "response.reasoning_text.delta",
             "response.reasoning_text.done", "reasoning_text"},
            {"message", "msg", "text", "response.output_text.delta", "response.output_text.done",
             "output_text"},
            {"function_call", "fc", "arguments", "response.function_call_arguments.delta",
             "response.function_call_arguments.done"},
            {"custom_tool_call", "ctc", "input", "response.custom_tool_call_input.delta",
             "response.custom_tool_call_input.done"}};
        return by_kind[static_cast<size_t>(block.kind)];
    }

    void begin_block(std::string &out) override {
        last_item_id_ = item_id(blocks().size() - 1);
        write_item_event("response.output_item.added", false, out);
        write_part_event("response.content_part.added", out);
    }

    void extend_block(std::string_view piece, std::string &out) override {
        write_text_event(names_of(blocks().back()).delta_event, "delta", piece, out);
    }

    void end_block(std::string &out) override {
        const Names &names = names_of(blocks().back());
        write_text_event(names.done_event, names.text_key, blocks().back().text, out);
        write_part_event("response.content_part.done", out);
        write_item_event("response.output_item.done", true, out);
    }

    void write_numbered(std::string_view name, std::string &out, const auto &fill) {
        write_event(out, name,
                    [&](JsonWriter &json) { fill(json.member("sequence_number", events_++)); });
    }

    void write_response_event(std::string_view name, std::string_view response, std::string &out) {
        write_numbered(name, out,
                       [&](JsonWriter &json) { json.member("response", RawJson{response}); });
    }

    void write_item_event(std::string_view name, bool is_done, std::string &out) {
        write_numbered(name, out, [&](JsonWriter &json) {
            json.member("output_index", blocks().size() - 1);
            write_item(json.object("item"), blocks().size() - 1, is_done);
        });
    }

    void write_part_event(std::string_view name, std::string &out) {
        if (names_of(blocks().back()).part_type) {
            write_numbered(name, out, [&](JsonWriter &json) {
                write_part(write_place(json).object("part"), blocks().back());
            });
        }
    }

    void write_text_event(std::string_view name, std::string_view key, std::string_view text,
                          std::string &out) {
        write_numbered(name, out, [&](JsonWriter &json) {
            write_place(json).member(key, text);
            if (blocks().back().kind == Block::Kind::text) {
                json.array("logprobs");
            }
        });
    }

    JsonWriter &write_place(JsonWriter &json) const {
        json.member("item_id", last_item_id_).member("output_index", blocks().size() - 1);
        return names_of(blocks().back()).part_type ? json.member("content_index", 0) : json;
    }

    static void write_part(JsonWriter &json, const Block &block) {
        json.member("type", names_of(block).part_type).member("text", block.text);
        if (block.kind == Block::Kind::text) {
            json.array("annotations").end().array("logprobs").end();
        }
    }

    void write_item(JsonWriter &json, size_t index, bool is_done) const {
        const Block &block = blocks()[index];
        const Names &names = names_of(block);
        const char *end = block.is_cut_short ? "incomplete" : "completed";
        json.member("id", item_id(index))
            .member("type", names.item_type)
            .member("status", is_done ? end : "in_progress");
        if (!names.part_type) {
            const auto found = namespaced_tools_.find(block.tool);
            if (found == namespaced_tools_.end()) {
                json.member("name", block.tool);
            } else {
                json.member("namespace", found->second.space).member("name", found->second.name);
            }
            json.member("call_id", block.call_id).member(names.text_key, block.text);
            return;
        }
        if (block.kind == Block::Kind::text) {
            json.member("role", "assistant");
        } else {
            json.array("summary").end();
        }
        json.array("content");
        if (is_done) {
            write_part(json.object(), block);
            json.end();
        }
        json.end();
    }

    std::string item_id(size_t index) const {
        return fmt::format("{}_{}_{}", names_of(blocks()[index]).id_prefix, key_, index);
    }

    // Returns the response object.
    std::string describe(std::string_view status, const ApiError *error = nullptr) const {
        std::string text;
        JsonWriter json(text);
        json.object()
            .member("id", std::string(response_prefix) + key_)
            .member("object", "response")
            .member("created_at", created_)
            .member("model", model_.name)
            .member("status", status);
        for (const auto &[key, value] : echoes_) {
            json.member(key, RawJson{value});
        }
        if (error) {
            json.object("error").member("code", "server_error").member("message", error->what());
            json.end();
        } else {
            json.member("error", nullptr);
        }
        json.member("incomplete_details",
                    RawJson{status == "incomplete" ? R"({"reason":"max_output_tokens"})" : "null"});

        const bool has_output = status != "in_progress" && !error;
        json.array("output");
        for (size_t index = 0; has_output && index < blocks().size(); ++index) {
            write_item(json.object(), index, true);
            json.end();
        }
        json.end();
        if (has_output) {
            write_usage(json, finished().usage);
        }
        json.end();
        return text;
    }

    static void write_usage(JsonWriter &json, const Usage &usage) {
        json.object("usage")
            .member("input_tokens", usage.prompt_tokens)
            .member("output_tokens", usage.generated_tokens)
            .member("total_tokens", usage.prompt_tokens + usage.generated_tokens);
        json.object("input_tokens_details").member("cached_tokens", usage.cached_tokens);
        json.member("cache_write_tokens", 0).end();
        json.object("output_tokens_details").member("reasoning_tokens", usage.reasoning_tokens);
        write_timings(json.end().end(), usage);
    }

    const ServedModel &model_;
    const std::string scope_;
    ResponseStore *const store_; // is null if the response is not to be stored
    const History history_;
    const std::map<std::string, NamespacedTool> namespaced_tools_;
    const std::map<std::string, std::string> echoes_;
    const std::string key_ = new_id(""); // is part of the ids of the response and of its items
    const int64_t created_ = std::time(nullptr);
    std::string last_item_id_;
    size_t events_ = 0;
};

} // namespace

Reply create_response(const Call &call, ResponseStore &store) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    ResponseRequest asked(body, call, store, call.model.context());
    auto writer = std::make_unique<ResponseWriter>(asked, call, store);
    return generate_one(std::move(asked.chat.request), asked.streams, std::move(writer));
}

Reply count_input_tokens(const Call &call, ResponseStore &store) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    const ResponseRequest asked(body, call, store, max_counted_tokens(call.model));
    return HttpResponse{to_text({{"object", "response.input_tokens"},
                                 {"input_tokens", asked.chat.request.prompt.tokens.size()}})};
}

HttpResponse retrieve_response(const PlainCall &call, ResponseStore &store) {
    const auto stored = store.find(call.scope, std::string(call.rest));
    if (!stored) {
        refuse_unknown_response(call.rest, 404, "", "not_found");
    }
    return HttpResponse{stored->body};
}

HttpResponse delete_response(const PlainCall &call, ResponseStore &store) {
    if (!store.erase(call.scope, std::string(call.rest))) {
        refuse_unknown_response(call.rest, 404, "", "not_found");
    }
    return HttpResponse{to_text({{"id", call.rest}, {"object", "response"}, {"deleted", true}})};
}

} // namespace backplane::server
