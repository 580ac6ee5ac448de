// Ollama's API, for the one model that is served.
#include <ctime>

#include <fmt/chrono.h>

#include "handlers.hpp"
#include "openai.hpp"

namespace backplane::server {
namespace {

// Clients compare this with the release of Ollama that brought a feature, so it names the release
// whose forms we follow.
constexpr const char *ollama_version = "0.12.0";

std::string iso_time(std::time_t seconds) {
    return fmt::format("{:%FT%TZ}", fmt::gmtime(seconds));
}

// ---- Generation ----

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
    OllamaWriter(const ServedModel &model, bool is_chat, bool streams)
        : BlockWriter(streams, "call_"), model_(model), is_chat_(is_chat) {}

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

    // A request without a prompt only asks for the model to be loaded, as it is already.
    HttpResponse loaded() const {
        HttpResponse response;
        JsonWriter json(response.body);
        begin_line(json, {}).member("done", true).member("done_reason", "load").end();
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
        json.object().member("model", model_.name).member("created_at", created_);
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

    const ServedModel &model_;
    const bool is_chat_;
    const std::string created_ = iso_time(std::time(nullptr));
};

Reply generate_lines(Request request, Field &body, const ServedModel &model, bool is_chat) {
    const bool streams = body.flag("stream", true);
    auto writer = std::make_unique<OllamaWriter>(model, is_chat, streams);
    if (request.prompt.tokens.empty()) {
        return writer->loaded();
    }
    Generation generation = generate_one(std::move(request), streams, std::move(writer));
    generation.content_type = "application/x-ndjson";
    return generation;
}

// ---- The model's description ----

struct ModelFacts {
    explicit ModelFacts(const ServedModel &served) {
        const Model &model = served.loaded.opened().model();
        std::map<bp_type, uint64_t> parameters_by_type;
        for (const Tensor &tensor : model.tensors) {
            bytes += tensor.byte_count();
            parameters += tensor.element_count();
            parameters_by_type[tensor.type] += tensor.element_count();
        }
        const auto commonest = std::ranges::max_element(
            parameters_by_type, {}, [](const auto &entry) { return entry.second; });
        const auto millions = static_cast<double>(parameters) / 1e6;
        family = model.metadata.find<std::string>("general.architecture").value_or("");
        details = {{"parent_model", ""},
                   {"format", model.format},
                   {"family", family},
                   {"families", Json::array({family})},
                   {"parameter_size", millions < 1000 ? fmt::format("{:.2f}M", millions)
                                                      : fmt::format("{:.1f}B", millions / 1000)},
                   {"quantization_level", bp_traits(commonest->first).name}};
    }

    uint64_t bytes = 0;
    uint64_t parameters = 0;
    std::string family;
    Json details;
};

// Each capability is found by making a prompt that needs it.
Json find_capabilities(const OpenedModel &opened) {
    const auto prompt_or_nothing = [](const auto &make) {
        try {
            return make().text;
        } catch (const std::exception &) {
            return std::string();
        }
    };
    const auto chat_prompt = [&](const ChatOptions &options) {
        return prompt_or_nothing(
            [&] { return opened.chat_request({}, {{"user", "Hello"}}, options).prompt; });
    };
    const auto thinking_prompt = [&](bool thinks) {
        return chat_prompt({.variables = {{"enable_thinking", thinks},
                                          {"reasoning_effort", thinks ? "high" : "low"}}});
    };
    Json capabilities = Json::array({"completion"});
    if (!chat_prompt({.tools = {{.name = "test"}}}).empty()) {
        capabilities.push_back("tools");
    }
    if (thinking_prompt(true) != thinking_prompt(false)) {
        capabilities.push_back("thinking");
    }
    if (!prompt_or_nothing([&] { return opened.infill_prompt({.prefix = "a"}); }).empty()) {
        capabilities.push_back("insert");
    }
    return capabilities;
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
    } else if (!text.prefix.empty()) {
        if (!system.empty()) {
            chat.messages.push_back({"system", system});
        }
        chat.messages.push_back({"user", text.prefix});
        chat.make_prompt(body.require("prompt"), call.model, context);
    }
    return generate_lines(std::move(chat.request), body, call.model, false);
}

Reply ollama_list(const Call &call) {
    const ModelFacts facts(call.model);
    const Json model = {{"name", call.model.name},
                        {"model", call.model.name},
                        {"modified_at", iso_time(call.model.start_time)},
                        {"size", facts.bytes},
                        {"digest", ""},
                        {"details", facts.details},
                        {"context_length", call.model.context()}};
    return HttpResponse{to_text({{"models", Json::array({model})}})};
}

Reply ollama_show(const Call &call) {
    const ModelFacts facts(call.model);
    const OpenedModel &opened = call.model.loaded.opened();
    return HttpResponse{to_text({{"modified_at", iso_time(call.model.start_time)},
                                 {"details", facts.details},
                                 {"capabilities", find_capabilities(opened)},
                                 {"model_info",
                                  {{"general.architecture", facts.family},
                                   {"general.parameter_count", facts.parameters},
                                   {facts.family + ".context_length", call.model.context()}}}})};
}

Reply ollama_api_version(const Call & /*call*/) {
    return HttpResponse{to_text({{"version", ollama_version}})};
}

std::string ollama_error_body(const ApiError &error) {
    return to_text({{"error", error.what()}});
}

} // namespace backplane::server
