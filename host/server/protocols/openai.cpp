#include "openai.hpp"

#include <ctime>

namespace backplane::server {
namespace {

constexpr size_t max_choices = 128;

} // namespace

std::string error_body(const ApiError &error) {
    const char *type = error.status() == 429 ? "rate_limit_error" : "invalid_request_error";
    std::string body;
    JsonWriter(body)
        .object()
        .object("error")
        .member("message", error.what())
        .member("type", error.status() >= 500 ? "server_error" : type)
        .member_or_null("param", error.parameter())
        .member_or_null("code", error.code())
        .end_all();
    return body;
}

void write_error_event(const ApiError &error, std::string &out) {
    out += fmt::format("data: {}\n\n", error_body(error));
}

// ---- Tools and formats ----

Field details_of(Field &typed) {
    const auto details = typed.find(typed.require("type").text());
    return details ? *details : typed;
}

Tool read_openai_tool(Field &tool) {
    const bool is_custom = tool.require("type").one_of({"function", "custom"}) == 1;
    Field definition = details_of(tool);
    Tool read = read_function(definition, "parameters");
    read.is_custom = is_custom;
    if (auto format = definition.find("format");
        is_custom && format && format->require("type").one_of({"text", "grammar"}) == 1) {
        Field grammar = details_of(*format);
        const bool is_lark = grammar.require("syntax").one_of({"lark", "regex"}) == 0;
        read.grammar = {is_lark ? GrammarSource::Kind::lark : GrammarSource::Kind::regex,
                        grammar.require("definition").text()};
    }
    return read;
}

std::string qualified_name(std::string_view space, std::string_view name) {
    return fmt::format("{}{}{}", space, space.empty() || space.ends_with("__") ? "" : "__", name);
}

std::string read_tool_name(Field &reference) {
    return qualified_name(reference.text_or_empty("namespace"), reference.require("name").text());
}

void read_tool_choice(Field &body, ChatOptions &options) {
    const auto mode_of = [](const Field &field) {
        constexpr ToolChoice modes[] = {ToolChoice::automatic, ToolChoice::none,
                                        ToolChoice::required};
        return modes[field.one_of({"auto", "none", "required"})];
    };
    const auto name_of = [&](Field &reference) {
        Field details = details_of(reference);
        std::string name = read_tool_name(details);
        if (std::ranges::find(options.tools, name, &Tool::name) == options.tools.end()) {
            details.require("name").refuse("names none of the 'tools'", "invalid_value");
        }
        return name;
    };

    options.allows_parallel_calls = body.flag("parallel_tool_calls", true);
    auto choice = body.find("tool_choice");
    if (!choice) {
        return;
    }
    if (!choice->json().is_object()) {
        options.tool_choice = mode_of(*choice);
    } else if (choice->require("type").one_of({"allowed_tools", "function", "custom"}) > 0) {
        require_tool(options, name_of(*choice));
    } else {
        Field allowed = details_of(*choice);
        options.tool_choice = mode_of(allowed.require("mode"));
        for (Field &tool : allowed.require("tools").elements(max_tools)) {
            options.allowed_tools.push_back(name_of(tool));
        }
        if (options.allowed_tools.empty()) {
            options.tool_choice = ToolChoice::none;
        }
    }
    if (options.tool_choice == ToolChoice::required && options.tools.empty()) {
        choice->refuse("requires a call, but there are no 'tools' to call", "invalid_value");
    }
}

void read_response_format(Field format, Request &request) {
    const size_t type = format.require("type").one_of({"text", "json_object", "json_schema"});
    if (type == 0) {
        return;
    }
    // As in llama-server, "json_object" may have a schema too.
    Field details = details_of(format);
    const auto schema = type == 1 ? details.find("schema") : details.require("schema");
    set_grammar(request, format, schema ? read_schema(*schema) : GrammarSource::json_object());
}

// ---- Choices ----

ChoiceWriter::Options::Options(Field &body) : streams(body.flag("stream")) {
    if (const auto field = body.find("n")) {
        choices_per_prompt = field->integer(1, max_choices);
    }
    if (const auto field = body.find("best_of");
        field && field->json() != 1 && field->json() != choices_per_prompt) {
        field->refuse("is supported only if it is 1 or equals 'n'", "unsupported_parameter");
    }
    if (auto field = body.find("stream_options")) {
        streams_usage = field->flag("include_usage");
    }
}

ChoiceWriter::ChoiceWriter(const ServedModel &model, const Options &options, size_t prompts,
                           bool has_logprobs, std::string_view id_prefix, std::string_view object)
    : model_(model), options_(options), has_logprobs_(has_logprobs), id_(new_id(id_prefix)),
      object_(object), created_(std::time(nullptr)), deltas_(prompts * options.choices_per_prompt),
      unfinished_(deltas_.size()) {}

void ChoiceWriter::write(size_t answer, Event event, std::string &out) {
    std::visit([&](auto &held) { add(answer, std::move(held)); }, event);
    Delta &delta = deltas_[answer];
    if (!options_.streams ||
        (delta.text.is_empty() && delta.scored.empty() && !delta.finish_reason)) {
        return;
    }
    write_event(out, "", [&](JsonWriter &json) {
        write_choice(begin_choices(json), answer);
        json.end();
        if (options_.streams_usage) {
            json.member("usage", nullptr);
        } else if (unfinished_ == 0) {
            write_timings(json, usage_);
        }
    });
}

void ChoiceWriter::close(std::string &out) {
    if (!options_.streams) {
        JsonWriter json(out);
        begin_choices(json.object());
        for (size_t choice = 0; choice < deltas_.size(); ++choice) {
            write_choice(json, choice);
        }
        write_usage(json.end());
        json.end();
        return;
    }
    if (options_.streams_usage) {
        write_event(out, "", [&](JsonWriter &json) { write_usage(begin_choices(json).end()); });
    }
    out += "data: [DONE]\n\n";
}

void ChoiceWriter::fail(const ApiError &error, std::string &out) {
    write_error_event(error, out);
}

void ChoiceWriter::add(size_t choice, Token token) {
    deltas_[choice].text += token.text;
    if (has_logprobs_) {
        deltas_[choice].scored.push_back({token.sampled, std::move(token.top)});
    }
}

void ChoiceWriter::add(size_t choice, PromptScores scores) {
    deltas_[choice].scored = std::move(scores.tokens);
}

void ChoiceWriter::add(size_t choice, Finished finished) {
    Delta &delta = deltas_[choice];
    delta.text += finished.text;
    delta.end_token = std::move(finished.end_token);
    delta.finish_reason = is_cut_short(finished.reason) ? "length"
                          : finished.ends_with_calls    ? "tool_calls"
                                                        : "stop";
    --unfinished_;

    const Usage &usage = finished.usage;
    if (choice % options_.choices_per_prompt == 0) { // A prompt counts once.
        usage_.prompt_tokens += usage.prompt_tokens;
        usage_.cached_tokens += usage.cached_tokens;
    }
    usage_.generated_tokens += usage.generated_tokens;
    usage_.reasoning_tokens += usage.reasoning_tokens;
    usage_.drafted_tokens += usage.drafted_tokens;
    usage_.accepted_tokens += usage.accepted_tokens;
    usage_.prompt_seconds = std::max(usage_.prompt_seconds, usage.prompt_seconds);
    usage_.generation_seconds = std::max(usage_.generation_seconds, usage.generation_seconds);
}

JsonWriter &ChoiceWriter::begin_choices(JsonWriter &json) const {
    return json.member("id", id_)
        .member("object", object_)
        .member("created", created_)
        .member("model", model_.name)
        .array("choices");
}

void ChoiceWriter::write_choice(JsonWriter &json, size_t choice) {
    const Delta delta = std::exchange(deltas_[choice], {.is_first = false});
    write_text(json.object().member("index", choice), delta);
    if (has_logprobs_) {
        write_logprobs(json.object("logprobs"), choice, delta);
        json.end();
    } else {
        json.member("logprobs", nullptr);
    }
    json.member_or_null("finish_reason", delta.finish_reason ? delta.finish_reason : "").end();
}

void ChoiceWriter::write_usage(JsonWriter &json) const {
    json.object("usage")
        .member("prompt_tokens", usage_.prompt_tokens)
        .member("completion_tokens", usage_.generated_tokens)
        .member("total_tokens", usage_.prompt_tokens + usage_.generated_tokens);
    json.object("prompt_tokens_details").member("cached_tokens", usage_.cached_tokens).end();
    json.object("completion_tokens_details");
    json.member("reasoning_tokens", usage_.reasoning_tokens).end().end();
    write_timings(json, usage_);
}

} // namespace backplane::server
