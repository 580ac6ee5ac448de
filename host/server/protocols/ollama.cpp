// Ollama's API for generating text. model_lists.cpp has its lists of models.
#include <ctime>

#include "handlers.hpp"
#include "openai.hpp"

namespace backplane::server {
namespace {

// Clients compare this with the release of Ollama that brought a feature, so it names the release
// whose forms we follow.
constexpr const char *ollama_version = "0.12.0";

// Reads what /api/chat and /api/generate have in common.
Chat read_ollama_options(Field &body, const ServedModel &model) {
    Chat chat(body, model);
    if (auto options = body.find("options")) {
        // These say how to load a model, which the server's flags have decided.
        options->ignore({"f16_kv", "low_vram", "main_gpu", "num_batch", "num_ctx", "num_gpu",
                         "num_keep", "num_thread", "numa", "use_mlock", "use_mmap"});
        read_request(*options, model, chat.request);
        options->refuse_other_members();
    }
    if (const auto format = body.find("format"); format && format->json() != "") {
        if (format->json().is_string()) {
            format->one_of({"json"});
        }
        set_grammar(chat.request, *format,
                    format->json().is_string() ? GrammarSource::json_object()
                                               : read_schema(*format));
    }
    if (const auto think = body.find("think"); think && think->json().is_string()) {
        set_reasoning_effort(chat.options, *think);
    } else if (think) {
        chat.options.variables["enable_thinking"] = think->boolean();
    }
    if (body.flag("logprobs")) {
        body.require("logprobs").refuse_as_unsupported();
    }
    // The last two matter only for a prompt that is refused.
    body.ignore({"stream", "shift", "truncate"});
    return chat;
}

// Writes a line of JSON for each piece of a stream, or one for the whole answer.
class OllamaWriter final : public BlockWriter {
public:
    OllamaWriter(std::string model, bool is_chat, bool streams)
        : BlockWriter(streams, "call_"), model_(std::move(model)), is_chat_(is_chat) {}

    void close(std::string &out) override {
        const Usage &usage = finished().usage;
        const auto nanoseconds = [](double seconds) { return static_cast<int64_t>(seconds * 1e9); };
        JsonWriter json(out);
        begin_line(json, streams() ? std::span<const Block>() : blocks())
            .member("done", true)
            .member("done_reason", is_cut_short(finished().reason) ? "length" : "stop")
            .member("total_duration", nanoseconds(usage.prompt_seconds + usage.generation_seconds))
            .member("load_duration", 0)
            .member("prompt_eval_count", usage.prompt_tokens)
            .member("prompt_eval_duration", nanoseconds(usage.prompt_seconds))
            .member("eval_count", usage.generated_tokens)
            .member("eval_duration", nanoseconds(usage.generation_seconds))
            .end();
        out += '\n';
    }

    void fail(const ApiError &error, std::string &out) override {
        out += ollama_error_body(error) + '\n';
    }

    // A request without a prompt only asks for the model to be loaded or unloaded.
    HttpResponse without_text(const char *reason) const {
        HttpResponse response;
        JsonWriter json(response.body);
        begin_line(json, {}).member("done", true).member("done_reason", reason).end();
        return response;
    }

private:
    void begin_block(std::string & /*out*/) override {}

    void extend_block(std::string_view piece, std::string &out) override {
        if (blocks().back().tool.empty()) {
            write_line({blocks().back().kind, std::string(piece)}, out);
        }
    }

    // The arguments of a call are an object, so it goes out whole.
    void end_block(std::string &out) override {
        if (!blocks().back().tool.empty()) {
            write_line(blocks().back(), out);
        }
    }

    void write_line(const Block &block, std::string &out) const {
        JsonWriter json(out);
        begin_line(json, {&block, 1}).member("done", false).end();
        out += '\n';
    }

    JsonWriter &begin_line(JsonWriter &json, std::span<const Block> written) const {
        std::string thinking;
        std::string content;
        std::vector<const Block *> calls;
        for (const Block &block : written) {
            if (block.tool.empty()) {
                (block.kind == Block::Kind::text ? content : thinking) += block.text;
            } else if (!block.is_cut_short) {
                calls.push_back(&block);
            }
        }
        json.object().member("model", model_).member("created_at", created_);
        if (is_chat_) {
            json.object("message").member("role", "assistant");
        }
        json.member(is_chat_ ? "content" : "response", content);
        if (!thinking.empty()) {
            json.member("thinking", thinking);
        }
        if (!calls.empty()) {
            json.array("tool_calls");
            for (const Block *call : calls) {
                json.object().member("id", call->call_id).object("function");
                json.member("name", call->tool).member("arguments", whole_arguments(*call));
                json.end().end();
            }
            json.end();
        }
        return is_chat_ ? json.end() : json;
    }

    const std::string model_;
    const bool is_chat_;
    const std::string created_ = iso_time(std::time(nullptr));
};

Reply generate_lines(Request request, Field &body, const ServedModel &model, bool is_chat) {
    const bool streams = body.flag("stream", true);
    auto writer = std::make_unique<OllamaWriter>(model.name, is_chat, streams);
    if (request.prompt.tokens.empty()) {
        return writer->without_text("load");
    }
    Generation generation = generate_one(std::move(request), streams, std::move(writer));
    generation.content_type = "application/x-ndjson";
    return generation;
}

} // namespace

Reply ollama_chat(const Call &call) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    Chat chat = read_ollama_options(body, call.model);
    read_chat_tools(body, chat.options);
    const auto messages = body.find("messages");
    body.refuse_other_members();

    if (messages && messages->json() != Json::array()) {
        for (Field &field : messages->elements(max_messages)) {
            ChatMessage &message = chat.messages.emplace_back(read_chat_message(field));
            append_part(message.name, field.text_or_empty("tool_name"));
        }
        chat.make_prompt(*messages, call.model, call.model.context());
    }
    return generate_lines(std::move(chat.request), body, call.model, true);
}

Reply ollama_generate(const Call &call) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    Chat chat = read_ollama_options(body, call.model);
    const OpenedModel &opened = call.model.loaded.opened();
    const uint32_t context = call.model.context();
    const Infill text{.prefix = body.text_or_empty("prompt"),
                      .suffix = body.text_or_empty("suffix")};
    const std::string system = body.text_or_empty("system");
    const bool is_raw = body.flag("raw") || !why_no_chat(opened).empty();
    ChatMessage question{"user", text.prefix};
    read_ollama_images(body, question);
    if (!question.images.empty() && (is_raw || !text.suffix.empty())) {
        body.require("images").refuse("needs the model's chat template, so it goes with neither "
                                      "'raw' nor 'suffix'");
    }
    if (!body.text_or_empty("template").empty()) {
        body.require("template").refuse_as_unsupported();
    }
    body.refuse_other_members();

    if (!text.suffix.empty()) {
        chat.request.prompt = checked_prompt(body.require("suffix"),
                                             [&] { return opened.infill_prompt(text, context); });
    } else if (!text.prefix.empty() && is_raw) {
        chat.request.prompt = checked_prompt(
            body.require("prompt"), [&] { return opened.raw_prompt(text.prefix, context); });
    } else if (!text.prefix.empty() || !question.images.empty()) {
        if (!system.empty()) {
            chat.messages.push_back({"system", system});
        }
        chat.messages.push_back(std::move(question));
        chat.make_prompt(body.require(text.prefix.empty() ? "images" : "prompt"), call.model,
                         context);
    }
    return generate_lines(std::move(chat.request), body, call.model, false);
}

// A request without a prompt, whose `keep_alive` is 0, asks for the model to be unloaded.
std::optional<HttpResponse> ollama_unload(const PlainCall &call) {
    if (call.http.body.find("\"keep_alive\"") == std::string::npos) {
        return std::nullopt;
    }
    const auto [offer, keep_alive] = choose_model(call.http, call.models);
    if (keep_alive != ModelPool::Seconds(0)) {
        return std::nullopt;
    }
    const Json document = parse_body(call.http.body);
    Field body(document);
    for (const char *key : {"messages", "prompt", "suffix"}) {
        if (const auto field = body.find(key);
            field && field->json() != "" && field->json() != Json::array()) {
            return std::nullopt;
        }
    }
    call.models.expire(offer.name);
    return OllamaWriter(offer.name, call.http.path.ends_with("chat"), false).without_text("unload");
}

HttpResponse ollama_api_version(const PlainCall & /*call*/) {
    return {to_text({{"version", ollama_version}})};
}

std::string ollama_error_body(const ApiError &error) {
    return to_text({{"error", error.what()}});
}

} // namespace backplane::server
