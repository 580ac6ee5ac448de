#include "reply.hpp"

#include <ctime>
#include <random>

#include <fmt/core.h>

#include "json.hpp"

namespace backplane::server {
namespace {

// JSON has no infinity, and this is what OpenAI gives for a token that is next to impossible.
constexpr float min_logprob = -9999;

std::string event(const std::string &data) {
    return fmt::format("data: {}\n\n", data);
}

Json text_or_null(const std::string &text) {
    return text.empty() ? Json() : Json(text);
}

float logprob_of(const ScoredToken &token) {
    return std::clamp(token.logprob, min_logprob, 0.0f);
}

Json chat_token(const ScoredToken &token, const Tokenizer &tokenizer) {
    const std::string bytes = tokenizer.spelling(token.id);
    return {{"token", bytes},
            {"logprob", logprob_of(token)},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

Json chat_logprobs(const std::vector<TokenLogprobs> &entries, const Tokenizer &tokenizer) {
    Json content = Json::array();
    for (const TokenLogprobs &entry : entries) {
        Json &top = content.emplace_back(chat_token(entry.sampled, tokenizer))["top_logprobs"];
        top = Json::array();
        for (const ScoredToken &token : entry.top) {
            top.push_back(chat_token(token, tokenizer));
        }
    }
    return {{"content", std::move(content)}, {"refusal", nullptr}};
}

// In this format a token is the key of an object, so parts of characters must not all become
// U+FFFD.
std::string text_token(const ScoredToken &token, const Tokenizer &tokenizer) {
    std::string bytes = tokenizer.spelling(token.id);
    if (Json::parse(to_text(bytes)) == bytes) {
        return bytes;
    }
    std::string name = "bytes:";
    for (const unsigned char byte : bytes) {
        name += fmt::format("\\x{:02x}", byte);
    }
    return name;
}

Json text_logprobs(const std::vector<TokenLogprobs> &entries, const Tokenizer &tokenizer) {
    Json lists;
    for (const char *key : {"tokens", "token_logprobs", "top_logprobs", "text_offset"}) {
        lists[key] = Json::array();
    }
    for (const TokenLogprobs &entry : entries) {
        lists["tokens"].push_back(text_token(entry.sampled, tokenizer));
        lists["token_logprobs"].push_back(logprob_of(entry.sampled));
        lists["text_offset"].push_back(entry.offset);
        Json &best = lists["top_logprobs"].emplace_back(Json::object());
        best.emplace(text_token(entry.sampled, tokenizer), logprob_of(entry.sampled));
        for (const ScoredToken &token : entry.top) {
            best.emplace(text_token(token, tokenizer), logprob_of(token));
        }
    }
    return lists;
}

Json chat_message(const ReplyText &text, bool is_start) {
    Json message = Json::object();
    if (is_start) {
        message["role"] = "assistant";
    }
    if (is_start || !text.answer.empty()) {
        message["content"] = text.answer;
    }
    if (!text.reasoning.empty()) {
        message["reasoning_content"] = text.reasoning;
    }
    return message;
}

Json finish_reason_json(std::optional<FinishReason> reason) {
    if (!reason) {
        return nullptr;
    }
    return reason == FinishReason::max_tokens || reason == FinishReason::context_full ? "length"
                                                                                      : "stop";
}

Json choice_json(const CompletionRequest &request, const Tokenizer &tokenizer, size_t index,
                 const Delta &delta, bool is_start) {
    const bool is_chat = request.dialect == Dialect::chat;
    Json choice = {{"index", index},
                   {"logprobs", nullptr},
                   {"finish_reason", finish_reason_json(delta.finish_reason)}};
    if (is_chat) {
        choice[request.stream ? "delta" : "message"] = chat_message(delta.text, is_start);
    } else {
        choice["text"] = delta.text.answer;
    }
    if (request.common.logprobs) {
        choice["logprobs"] = (is_chat ? chat_logprobs : text_logprobs)(delta.logprobs, tokenizer);
    }
    return choice;
}

Json usage_json(const Usage &usage) {
    return {{"prompt_tokens", usage.prompt_tokens},
            {"completion_tokens", usage.generated_tokens},
            {"total_tokens", usage.prompt_tokens + usage.generated_tokens},
            {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}}};
}

std::string new_id(Dialect dialect) {
    std::random_device random;
    return fmt::format("{}-{:08x}{:08x}{:08x}", dialect == Dialect::chat ? "chatcmpl" : "cmpl",
                       random(), random(), random());
}

} // namespace

std::string error_body(const ApiError &error) {
    const char *type = error.status() == 429 ? "rate_limit_error" : "invalid_request_error";
    return to_text({{"error",
                     {{"message", error.what()},
                      {"type", error.status() >= 500 ? "server_error" : type},
                      {"param", text_or_null(error.parameter())},
                      {"code", text_or_null(error.code())}}}});
}

std::string error_event(const ApiError &error) {
    return event(error_body(error));
}

OpenAiReply::OpenAiReply(const CompletionRequest &request, const ServedModel &model)
    : request_(request), model_(model), id_(new_id(request.dialect)), created_(std::time(nullptr)),
      has_begun_(request.choice_count()) {}

std::string OpenAiReply::whole(const Progress &progress) const {
    Json choices = Json::array();
    for (const Delta &delta : progress.deltas) {
        choices.push_back(choice_json(request_, model_.tokenizer(), choices.size(), delta, true));
    }
    return document(std::move(choices), &progress.usage);
}

std::string OpenAiReply::events(const Progress &progress) {
    std::string text;
    for (size_t index = 0; index < progress.deltas.size(); ++index) {
        if (const Delta &delta = progress.deltas[index]; !delta.is_empty()) {
            const Json choice =
                choice_json(request_, model_.tokenizer(), index, delta, !has_begun_[index]);
            text += event(document(Json::array({choice}), nullptr));
            has_begun_[index] = true;
        }
    }
    if (progress.is_done && request_.streams_usage) {
        text += event(document(Json::array(), &progress.usage));
    }
    return progress.is_done ? text + event("[DONE]") : text;
}

std::string OpenAiReply::document(Json choices, const Usage *usage) const {
    const char *chat_object = request_.stream ? "chat.completion.chunk" : "chat.completion";
    Json json = {{"id", id_},
                 {"object", request_.dialect == Dialect::chat ? chat_object : "text_completion"},
                 {"created", created_},
                 {"model", model_.name},
                 {"choices", std::move(choices)}};
    if (usage || request_.streams_usage) {
        json["usage"] = usage ? usage_json(*usage) : Json();
    }
    return to_text(json);
}

} // namespace backplane::server
