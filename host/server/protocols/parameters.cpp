#include "parameters.hpp"

#include <charconv>

#include <fmt/core.h>

#include "adapter.hpp"
#include "sampling_values.hpp"
#include "token_limit.hpp"

namespace backplane::server {
namespace {

constexpr size_t max_stops = 64;
constexpr size_t max_stop_bytes = 1024;

// ---- What is passed over ----

void ignore_bookkeeping(Field &body) {
    // These concern the caching, billing and logging of hosted services.
    body.ignore({"cache_control", "client_metadata", "inference_geo", "metadata", "prediction",
                 "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
                 "safety_identifier", "service_tier", "speed", "store", "stream_options", "user"});
    // These concern the slots, caches and reports of other local servers.
    body.ignore({"backend_sampling", "cache_prompt", "id_slot", "keep_alive", "n_cache_reuse",
                 "n_discard", "n_keep", "priority", "request_id", "return_progress",
                 "sse_ping_interval", "timings_per_token", "verbose"});
    // No chat template reads this hint.
    body.ignore({"verbosity"});
    // These only tune samplers that must be off.
    body.ignore({"adaptive_decay", "dry_allowed_length", "dry_base", "dry_penalty_last_n",
                 "dry_sequence_breakers", "dynatemp_exponent", "mirostat_eta", "mirostat_tau",
                 "smoothing_curve", "xtc_threshold"});
}

// We lack these abilities, so only the values that turn them off are let in.
void allow_neutral_values(Field &body) {
    static const Json neutral = Json::parse(R"({
        "background": [false], "dry_multiplier": [0], "dynatemp_range": [0],
        "function_call": ["none", "auto"], "grammar_lazy": [false],
        "include_stop_str_in_output": [false], "length_penalty": [1], "min_keep": [0, 1],
        "min_tokens": [0], "mirostat": [0], "modalities": [["text"]], "n_probs": [0],
        "post_sampling_probs": [false], "reasoning_format": ["auto", "deepseek"],
        "return_tokens": [false], "skip_special_tokens": [true], "smoothing_factor": [0],
        "tfs_z": [1], "top_a": [0], "typ_p": [1], "typical_p": [1], "use_beam_search": [false],
        "xtc_probability": [0]})");
    const auto refuse = [](const Field &field, const Json &off) {
        field.refuse(fmt::format("is not supported; leave it out, or set it to {}", to_text(off)),
                     "unsupported_parameter");
    };
    for (const auto &[key, values] : neutral.get_ref<const Json::object_t &>()) {
        const auto field = body.find(key);
        if (field && std::find(values.begin(), values.end(), field->json()) == values.end()) {
            refuse(*field, values.front());
        }
    }
    // Every value up to this one turns the sampler off.
    for (const auto &[key, off] : {std::pair("top_n_sigma", 0.0), {"adaptive_target", -1e-9}}) {
        if (const auto field = body.find(key); field && field->number(-FLT_MAX, FLT_MAX) > off) {
            refuse(*field, -1);
        }
    }
}

// ---- Sampling and stopping ----

std::map<int32_t, float> read_biases(const Field &field, uint32_t vocabulary_size) {
    std::map<int32_t, float> biases;
    if (field.json() == Json::array()) { // Clients of llama-server send this for none.
        return biases;
    }
    field.for_each_member([&](const std::string &key, const Field &bias) {
        uint32_t id = 0;
        const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
        if (error != std::errc() || end != key.data() + key.size() || id >= vocabulary_size) {
            bias.refuse(fmt::format("names no token; ids go from 0 to {}", vocabulary_size - 1));
        }
        biases[static_cast<int32_t>(id)] = bias.number(-100, 100);
    });
    return biases;
}

// This is llama-server's list of the samplers to run, by name or by letter.
void read_sampler_order(const Field &field, SamplingOptions &options) {
    std::vector<std::string> names;
    if (!field.json().is_string()) {
        std::ranges::transform(field.elements(max_stops), std::back_inserter(names), &Field::text);
    }
    try {
        keep_samplers(field.json().is_string() ? field.text() : sampler_letters(names), options);
    } catch (const std::invalid_argument &error) {
        field.refuse(error.what(), "unsupported_value");
    }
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
        const auto seed = static_cast<uint64_t>(field->integer(INT64_MIN, INT64_MAX));
        options.seed = static_cast<uint32_t>(seed ^ seed >> 32);
        request.draws_seed = false;
    }

    if (const auto field = body.find("logit_bias")) {
        options.biases = read_biases(*field, model.vocabulary_size());
    }
    if (const auto field = body.find("samplers")) {
        read_sampler_order(*field, options);
    }
    request.ignores_end_tokens = body.flag("ignore_eos", request.ignores_end_tokens);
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

// The value -1 stands for no limit.
size_t read_token_limit(const Field &field) {
    return static_cast<size_t>(field.integer(-1, INT64_MAX));
}

// ---- Conversations ----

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

void read_reasoning_budget(const Field &field, Request &request) {
    const size_t budget = read_token_limit(field);
    request.reasoning_budget = budget == SIZE_MAX ? std::nullopt : std::optional(budget);
}

// This object has OpenAI's members and OpenRouter's.
void read_reasoning(Field &reasoning, Chat &chat) {
    if (const auto budget = reasoning.find("max_tokens")) {
        read_reasoning_budget(*budget, chat.request);
        chat.options.variables["enable_thinking"] = chat.request.reasoning_budget != size_t{0};
    }
    if (const auto effort = reasoning.find("effort")) {
        set_reasoning_effort(chat.options, *effort);
    }
    if (const auto enabled = reasoning.find("enabled")) {
        chat.options.variables["enable_thinking"] = enabled->boolean();
    }
    if (reasoning.flag("exclude")) {
        reasoning.require("exclude").refuse_as_unsupported();
    }
    if (const auto mode = reasoning.find("mode")) {
        mode->one_of({"standard"});
    }
    // The reasoning comes whole, and the template decides how much of it later turns see.
    reasoning.ignore({"context", "generate_summary", "summary"});
    reasoning.refuse_other_members();
}

// Claude Code opens its system prompt with "x-anthropic-billing-header: NAME=VALUE; ...", which is
// not meant for the model. Its values change with every request, so it would defeat the cache.
void drop_billing_header(std::vector<ChatMessage> &messages) {
    constexpr std::string_view header = "x-anthropic-billing-header:";
    std::string &text = messages.front().content;
    if (messages.front().role != "system" || !text.starts_with(header)) {
        return;
    }
    size_t end = header.size();
    for (;;) {
        const size_t start = text.find_first_not_of(' ', end);
        const size_t stop = text.find_first_of("; \n", start);
        if (stop == std::string::npos || text[stop] != ';' || text.find('=', start) > stop) {
            break;
        }
        end = stop + 1;
    }
    text.erase(0, text.find_first_not_of(" \n", end));
    if (text.empty() && messages.size() > 1) {
        messages.erase(messages.begin());
    }
}

// The name of an adapter picks it alone, and the model's own name none. Any other name will do, and
// leaves the scales of the command line. llama-server's `lora` gives scales by number.
void read_adapters(Field &body, const ServedModel &model, Request &request) {
    const auto &adapters = model.loaded.opened().model().adapters;
    std::vector<float> scales(adapters.size());
    const std::string name = body.text_or_empty("model");
    if (const auto list = body.find("lora"); list && list->json() != Json::array()) {
        if (adapters.empty()) {
            list->refuse("names adapters, and the server has none; start it with --lora");
        }
        for (Field &entry : list->elements(max_messages)) {
            const auto scale = entry.find("scale");
            scales[entry.require("id").integer(0, std::ssize(adapters) - 1)] =
                scale ? scale->number(-1e4, 1e4) : 1;
        }
    } else if (const auto named = std::ranges::find(adapters, name, &Adapter::name);
               named != adapters.end()) {
        scales[named - adapters.begin()] = folded_scale((*named)->scale);
    } else if (name != model.name) {
        return;
    }
    request.adapter_scales = std::move(scales);
}

} // namespace

void read_request(Field &body, const ServedModel &model, Request &request) {
    ignore_bookkeeping(body);
    allow_neutral_values(body);
    read_adapters(body, model, request);

    read_sampling(body, model, request);
    for (const char *key :
         {"n_predict", "num_predict", "max_tokens", "max_completion_tokens", "max_output_tokens"}) {
        if (const auto field = body.find(key)) {
            request.max_tokens = read_token_limit(*field);
        }
    }
    request.max_tokens = std::min(request.max_tokens, model.defaults.max_tokens);
    for (const char *key : {"stop", "stop_sequences"}) {
        if (const auto field = body.find(key)) {
            request.reply.stops = read_stops(*field);
        }
    }
    if (const auto field = body.find("grammar"); field && !field->text().empty()) {
        set_grammar(request, *field, {GrammarSource::Kind::gbnf, field->text()});
    }
    if (const auto field = body.find("json_schema")) {
        set_grammar(request, *field, read_schema(*field));
    }
}

void set_grammar(Request &request, const Field &field, GrammarSource grammar) {
    if (request.grammar) {
        field.refuse("is a second format for the answer; give only one", "invalid_value");
    }
    request.grammar = std::move(grammar);
}

GrammarSource read_schema(const Field &field) {
    return {GrammarSource::Kind::json_schema, field.object_text()};
}

Tool read_function(Field &definition, std::string_view schema_key) {
    const auto schema = definition.find(schema_key);
    return {.name = definition.require("name").text(),
            .description = definition.text_or_empty("description"),
            .parameters = schema ? schema->object_text() : ""};
}

void require_tool(ChatOptions &options, const std::string &name) {
    options.tool_choice = ToolChoice::required;
    options.allowed_tools = {name};
    options.allows_parallel_calls = false;
}

void set_reasoning_effort(ChatOptions &options, const Field &effort) {
    options.variables["reasoning_effort"] = effort.text();
    options.variables["enable_thinking"] = effort.text() != "none";
}

std::string why_no_chat(const OpenedModel &opened) {
    try {
        opened.chat_template();
        return {};
    } catch (const std::runtime_error &error) {
        return error.what();
    }
}

Chat::Chat(Field &body, const ServedModel &model)
    : request(model.defaults), options(model.default_chat_options) {
    read_request(body, model, request);
    for (const char *key : {"reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens",
                            "thinking_token_budget"}) {
        if (const auto field = body.find(key)) {
            read_reasoning_budget(*field, request);
        }
    }
    if (auto reasoning = body.find("reasoning")) {
        read_reasoning(*reasoning, *this);
    }
    if (const auto effort = body.find("reasoning_effort")) {
        set_reasoning_effort(options, *effort);
    }
    if (const auto field = body.find("chat_template_kwargs")) {
        field->for_each_member([&](const std::string &name, const Field &value) {
            options.variables[name] = read_variable(value);
        });
    }
    options.add_generation_prompt = body.flag("add_generation_prompt", true);
    options.continues_last_message =
        body.flag("continue_final_message", options.add_generation_prompt);
}

ChatMessage &Chat::assistant_turn() {
    if (messages.empty() || messages.back().role != "assistant") {
        messages.push_back({.role = "assistant"});
    }
    return messages.back();
}

void Chat::make_prompt(const Field &source, const ServedModel &model, size_t context) {
    if (messages.empty()) {
        source.refuse("is empty");
    }
    const OpenedModel &opened = model.loaded.opened();
    if (const std::string cause = why_no_chat(opened); !cause.empty()) {
        throw ApiError(400, fmt::format("only /v1/completions is served: {}", cause));
    }
    drop_billing_header(messages);
    request.prompt = checked_prompt(source, [&] {
        request = opened.chat_request(std::move(request), messages, options, context);
        return std::move(request.prompt);
    });
}

TextPrompt checked_prompt(const Field &source, const std::function<TextPrompt()> &make) {
    try {
        TextPrompt prompt = make();
        if (prompt.tokens.empty()) {
            source.refuse("gives no tokens to begin with");
        }
        return prompt;
    } catch (const PromptTooLong &error) {
        // Agents shorten their conversation when they see OpenAI's code or its last words.
        source.refuse(
            fmt::format("is too long: it has {} tokens, and the maximum context length is "
                        "{} tokens; shorten it, or start the server with a larger -c",
                        error.tokens ? std::to_string(*error.tokens) : "far too many",
                        error.context),
            "context_length_exceeded");
    } catch (const ImageError &error) {
        throw ApiError(400, error.what(), error.name, "invalid_image");
    } catch (const ToolError &error) {
        throw ApiError(400, error.what(), "tools");
    } catch (const std::invalid_argument &error) {
        throw ApiError(400, error.what(), source.path());
    }
}

Generation generate_one(Request request, bool stream, std::unique_ptr<ReplyWriter> writer) {
    Generation generation{.stream = stream, .writer = std::move(writer)};
    generation.requests.push_back(std::move(request));
    return generation;
}

} // namespace backplane::server
