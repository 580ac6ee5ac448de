// Reads the parameters that all protocols share, and makes prompts of them.
#pragma once

#include "content.hpp"
#include "json.hpp"
#include "protocol.hpp"
#include "tool_set.hpp"

namespace backplane::server {

// A client that only counts tokens may ask about more than fits, to learn how much it must drop.
inline size_t max_counted_tokens(const ServedModel &model) {
    return std::max<size_t>(model.context(), 1 << 20);
}

// Reads sampling options, stop strings, limits and a grammar over the defaults that `request` has.
// It also passes over the fields that cannot change an answer.
void read_request(Field &body, const ServedModel &model, Request &request);

// Refuses `field` if another field has set a grammar.
void set_grammar(Request &request, const Field &field, GrammarSource grammar);
GrammarSource read_schema(const Field &field);

// Reads a tool's name and description, and the schema under `schema_key`.
Tool read_function(Field &definition, std::string_view schema_key);

// Makes the model call this tool.
void require_tool(ChatOptions &options, const std::string &name);

// Turns a reasoning model's thinking on, or off for "none".
void set_reasoning_effort(ChatOptions &options, const Field &effort);

// Returns why the model has no chat template that can be used, or nothing if it has one.
std::string why_no_chat(const OpenedModel &opened);

// A conversation as a protocol has read it.
struct Chat {
    // Reads what read_request() does, and the options of the template.
    Chat(Field &body, const ServedModel &model);

    // Returns the last message if it is the assistant's, and otherwise begins one. Some protocols
    // send one turn in several parts.
    ChatMessage &assistant_turn();

    // Gives `request` the prompt of this conversation. Errors name `source`.
    void make_prompt(const Field &source, const ServedModel &model, size_t context);

    Request request;
    std::vector<ChatMessage> messages;
    ChatOptions options;
};

// Returns what `make` returns. If that fails, is empty or is too long, the error names `source`.
TextPrompt checked_prompt(const Field &source, const std::function<TextPrompt()> &make);

// Returns the generation of one answer.
Generation generate_one(Request request, bool stream, std::unique_ptr<ReplyWriter> writer);

} // namespace backplane::server
