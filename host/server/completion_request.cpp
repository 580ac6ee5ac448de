#include "completion_request.hpp"

#include <charconv>

#include <fmt/core.h>

#include "api_error.hpp"
#include "json.hpp"
#include "sampling_values.hpp"

namespace backplane::server {
namespace {

constexpr size_t max_choices = 128;
constexpr size_t max_prompts = 2048;
constexpr size_t max_messages = 1 << 14;
constexpr size_t max_logprobs = 20;
constexpr size_t max_stops = 64;
constexpr size_t max_stop_bytes = 1024;
constexpr size_t default_text_tokens = 16; // OpenAI's

// These cannot change an answer.
constexpr const char *ignored_parameters[] = {
    "cache_prompt",
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "store",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
};

// Some parameters are not supported, but have values that ask for nothing. Those values are let in.
void allow_neutral_values(Field &body) {
    static const Json neutral = Json::parse(R"({
        "best_of": [1], "function_call": ["none", "auto"], "modalities": [["text"]],
        "response_format": [{"type": "text"}], "suffix": [""], "tool_choice": ["none", "auto"],
        "verbosity": ["medium"]})");
    for (const auto &[key, values] : neutral.get_ref<const Json::object_t &>()) {
        const auto field = body.find(key);
        if (field && std::find(values.begin(), values.end(), field->json()) == values.end()) {
            field->refuse_as_unsupported();
        }
    }
}

// ---- Sampling and stopping ----

std::map<int32_t, float> read_biases(const Field &field, uint32_t vocabulary_size) {
    std::map<int32_t, float> biases;
    for (const auto &[key, bias] : field.members()) {
        uint32_t id = 0;
        const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
        if (error != std::errc() || end != key.data() + key.size() || id >= vocabulary_size) {
            bias.refuse(fmt::format("names no token; ids go from 0 to {}", vocabulary_size - 1));
        }
        biases[static_cast<int32_t>(id)] = bias.number(-100, 100);
    }
    return biases;
}

void read_sampling(Field &body, const ServedModel &model, Request &request) {
    SamplingOptions &options = request.sampling;
    for (const SamplingNumber &number : sampling_numbers) {
        const auto synonym = number.member == &SamplingOptions::repeat_penalty
                                 ? body.find("repetition_penalty")
                                 : std::nullopt;
        for (const std::optional<Field> &given : {synonym, body.find(number.name)}) {
            if (given) {
                options.*number.member = given->number(number.useful_min, number.useful_max);
            }
        }
    }

    // For all three, -1 is how clients of other servers say "no limit" or "any".
    if (const auto field = body.find("top_k")) {
        options.top_k = static_cast<uint32_t>(std::max<int64_t>(field->integer(-1, INT32_MAX), 0));
    }
    if (const auto field = body.find("repeat_last_n")) {
        options.repeat_window = static_cast<uint32_t>(field->integer(-1, INT32_MAX));
    }
    if (const auto field = body.find("seed"); field && field->integer(INT64_MIN, INT64_MAX) != -1) {
        const auto seed = field->json().get<uint64_t>();
        options.seed = static_cast<uint32_t>(seed ^ seed >> 32);
        request.draws_seed = false;
    }

    if (const auto field = body.find("logit_bias")) {
        options.biases = read_biases(*field, model.vocabulary_size());
    }
    if (const auto field = body.find("ignore_eos")) {
        request.ignores_end_tokens = field->boolean();
    }
}

std::vector<std::string> read_stops(const Field &field) {
    std::vector<std::string> stops;
    for (const Field &stop :
         field.json().is_array() ? field.elements(max_stops) : std::vector{field}) {
        if (stop.text().size() > max_stop_bytes) {
            stop.refuse(fmt::format("is longer than the limit of {} bytes", max_stop_bytes));
        }
        stops.push_back(stop.text());
    }
    return stops;
}

size_t read_max_tokens(Field &body, Dialect dialect) {
    size_t count = dialect == Dialect::text ? default_text_tokens : SIZE_MAX;
    for (const char *key : {"max_tokens", "max_completion_tokens"}) {
        if (const auto field = body.find(key)) {
            count = static_cast<size_t>(field->integer(-1, INT64_MAX));
        }
    }
    return count;
}

// ---- Prompts ----

[[noreturn]] void refuse_length(const Field &field, const std::string &size, uint32_t context) {
    field.refuse(fmt::format("is too long: it has {}, and the maximum context length is {} tokens",
                             size, context),
                 "context_length_exceeded");
}

// Refuses a text that cannot fit, before any time goes into tokenizing it.
void check_bytes(const Field &field, size_t bytes, const ServedModel &model) {
    if (bytes > model.context() * model.max_token_bytes) {
        refuse_length(field, fmt::format("{} bytes", bytes), model.context());
    }
}

void check_tokens(const Field &field, const TextPrompt &prompt, const ServedModel &model) {
    if (prompt.tokens.empty()) {
        field.refuse("gives no tokens to begin with");
    }
    if (prompt.tokens.size() > model.context()) {
        refuse_length(field, fmt::format("{} tokens", prompt.tokens.size()), model.context());
    }
}

TextPrompt read_prompt(const Field &field, const ServedModel &model) {
    if (field.json().is_array()) {
        TextPrompt prompt{.tokens = field.tokens(model.vocabulary_size())};
        check_tokens(field, prompt, model);
        for (const int32_t token : prompt.tokens) {
            prompt.text += model.tokenizer().piece(token);
        }
        return prompt;
    }
    check_bytes(field, field.text().size(), model);
    TextPrompt prompt = model.loaded.opened().raw_prompt(field.text());
    check_tokens(field, prompt, model);
    return prompt;
}

void read_text_parameters(Field &body, const ServedModel &model, CompletionRequest &request) {
    if (const auto field = body.find("logprobs")) {
        request.common.logprobs = field->integer(0, max_logprobs);
    }
    if (const auto field = body.find("echo")) {
        request.common.reply.echoes_prompt = field->boolean();
        if (field->boolean() && request.common.logprobs) {
            field->refuse("is not supported together with 'logprobs'", "unsupported_parameter");
        }
    }
    const Field prompts = body.require("prompt");
    body.refuse_other_members();

    const Json &json = prompts.json();
    const bool is_list = json.is_array() && !json.empty() && !json.front().is_number();
    for (const Field &prompt : is_list ? prompts.elements(max_prompts) : std::vector{prompts}) {
        request.prompts.push_back(read_prompt(prompt, model));
    }
}

// ---- Conversations ----

std::string read_content(const Field &field) {
    if (!field.json().is_array()) {
        return field.text();
    }
    std::string text;
    const char *separator = "";
    for (Field &part : field.elements(max_messages)) {
        if (const Field type = part.require("type"); type.text() != "text") {
            type.refuse(fmt::format("is '{:.40}', and only 'text' is supported", type.text()),
                        "unsupported_value");
        }
        text.append(std::exchange(separator, "\n")).append(part.require("text").text());
    }
    return text;
}

ChatMessage read_message(Field &field) {
    const Field role = field.require("role");
    ChatMessage message{.role = role.text() == "developer" ? "system" : role.text()};
    if (message.role != "system" && message.role != "user" && message.role != "assistant") {
        role.refuse(fmt::format("is '{:.40}', and only system, developer, user and assistant are "
                                "supported",
                                message.role),
                    "unsupported_value");
    }
    if (const auto content =
            message.role == "assistant" ? field.find("content") : field.require("content")) {
        message.content = read_content(*content);
    }
    if (const auto reasoning = field.find("reasoning_content")) {
        message.reasoning = reasoning->text();
    }
    if (const auto name = field.find("name")) {
        message.name = name->text();
    }
    field.refuse_other_members();
    return message;
}

ChatOptions::Variable read_variable(const Field &field) {
    const Json &json = field.json();
    if (json.is_boolean()) {
        return field.boolean();
    }
    if (json.is_number_integer()) {
        return field.integer(INT64_MIN, INT64_MAX);
    }
    if (json.is_number()) {
        return json.get<double>();
    }
    return field.text();
}

ChatOptions read_chat_options(Field &body, ChatOptions options) {
    if (const auto field = body.find("reasoning_effort")) {
        options.variables["reasoning_effort"] = field->text();
        options.variables["enable_thinking"] = field->text() != "none";
    }
    if (const auto field = body.find("chat_template_kwargs")) {
        for (const auto &[name, value] : field->members()) {
            options.variables[name] = read_variable(value);
        }
    }
    return options;
}

const ChatTemplate &template_of(const ServedModel &model) {
    try {
        return model.loaded.opened().chat_template();
    } catch (const std::runtime_error &error) {
        throw ApiError(400, fmt::format("only /v1/completions is served: {}", error.what()));
    }
}

void read_chat_parameters(Field &body, const ServedModel &model, CompletionRequest &request) {
    request.common.reply.splits_reasoning = true;
    if (const auto field = body.find("logprobs"); field && field->boolean()) {
        request.common.logprobs = 0;
    }
    if (const auto field = body.find("top_logprobs"); field && field->integer(0, max_logprobs)) {
        if (!request.common.logprobs) {
            field->refuse("needs 'logprobs' to be true");
        }
        request.common.logprobs = field->json().get<size_t>();
    }
    const ChatOptions options = read_chat_options(body, model.default_chat_options);
    const Field list = body.require("messages");
    body.refuse_other_members();

    std::vector<ChatMessage> messages;
    size_t bytes = 0;
    for (Field &message : list.elements(max_messages)) {
        bytes += messages.emplace_back(read_message(message)).content.size();
    }
    if (messages.empty()) {
        list.refuse("is empty");
    }
    check_bytes(list, bytes, model);
    try {
        request.prompts.push_back(template_of(model).apply(messages, options));
    } catch (const std::invalid_argument &error) {
        throw ApiError(400, error.what(), "messages");
    }
    check_tokens(list, request.prompts.front(), model);
}

} // namespace

CompletionRequest read_completion_request(Dialect dialect, const std::string &body,
                                          const ServedModel &model) {
    const Json document = parse_body(body);
    Field fields(document);
    for (const char *key : ignored_parameters) {
        fields.find(key);
    }
    allow_neutral_values(fields);
    if (const auto field = fields.find("model")) {
        field->text(); // any name will do
    }

    CompletionRequest request{.dialect = dialect, .common = model.defaults};
    request.common.max_tokens =
        std::min(read_max_tokens(fields, dialect), model.defaults.max_tokens);
    read_sampling(fields, model, request.common);
    if (const auto field = fields.find("n")) {
        request.choices_per_prompt = field->integer(1, max_choices);
    }
    if (const auto field = fields.find("stop")) {
        request.common.reply.stops = read_stops(*field);
    }
    if (const auto field = fields.find("stream")) {
        request.stream = field->boolean();
    }
    if (auto options = fields.find("stream_options")) {
        const auto usage = options->find("include_usage");
        request.streams_usage = usage && usage->boolean();
    }

    if (dialect == Dialect::chat) {
        read_chat_parameters(fields, model, request);
    } else {
        read_text_parameters(fields, model, request);
    }
    return request;
}

} // namespace backplane::server
