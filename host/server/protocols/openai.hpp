// What OpenAI's Completions, Chat Completions and Responses have in common.
#pragma once

#include "parameters.hpp"
#include "replies.hpp"

namespace backplane::server {

constexpr size_t max_logprobs = 20;

void write_error_event(const ApiError &error, std::string &out);

// Chat Completions puts the details of {"type": "x"} in a member "x", and Responses puts them
// beside the type. Returns the object that has them.
Field details_of(Field &typed);

// Reads a tool of the type "function" or "custom".
Tool read_openai_tool(Field &tool);

// Returns the name under which the model knows the tool that `reference` names, with its namespace.
std::string read_tool_name(Field &reference);
std::string qualified_name(std::string_view space, std::string_view name);

// Reads `tool_choice` and `parallel_tool_calls`.
void read_tool_choice(Field &body, ChatOptions &options);

// Reads a format of the type "text", "json_object" or "json_schema".
void read_response_format(Field format, Request &request);

// These read a message, the tools and a whole request of Chat Completions, whose forms the routes
// of llama-server and Ollama share.
ChatMessage read_chat_message(Field &field);
void read_chat_tools(Field &body, ChatOptions &options);
Request read_chat_request(Field &body, const ServedModel &model, size_t context);

// JSON has no infinity, so this gives OpenAI's number for a token that is next to impossible.
inline float logprob_of(const ScoredToken &token) {
    return token.logprob > -9999 ? std::min(token.logprob, 0.0f) : -9999;
}

// Writes the choices of a completion, as chunks or as one document.
class ChoiceWriter : public ReplyWriter {
public:
    // What the body asks of the reply.
    struct Options {
        explicit Options(Field &body);

        size_t choices_per_prompt = 1;
        bool streams = false;
        bool streams_usage = false;
    };

    void write(size_t answer, Event event, std::string &out) final;
    void close(std::string &out) final;
    void fail(const ApiError &error, std::string &out) final;

protected:
    // What a choice has gained since the client last heard of it.
    struct Delta {
        ReplyText text;
        std::vector<Token> scored;      // if log-probabilities were asked for
        std::optional<Token> end_token; // likewise
        const char *finish_reason = nullptr;
        bool is_first = true;
    };

    ChoiceWriter(const ServedModel &model, const Options &options, size_t prompts,
                 bool has_logprobs, std::string_view id_prefix, std::string_view object);

    // These write the members that differ between the routes.
    virtual void write_text(JsonWriter &json, const Delta &delta) = 0;
    virtual void write_logprobs(JsonWriter &json, size_t choice, const Delta &delta) = 0;

    const ServedModel &model_;
    const Options options_;

private:
    void add(size_t choice, Token token);
    void add(size_t choice, PromptScores scores);
    void add(size_t choice, Finished finished);
    JsonWriter &begin_choices(JsonWriter &json) const;
    void write_choice(JsonWriter &json, size_t choice);
    void write_usage(JsonWriter &json) const;

    const bool has_logprobs_;
    const std::string id_;
    const std::string_view object_;
    const int64_t created_;
    std::vector<Delta> deltas_; // by choice
    size_t unfinished_;
    Usage usage_; // of the choices that have finished
};

} // namespace backplane::server
