// A conversation and the tools that a model may call in it, in no template's or protocol's words.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "grammar.hpp"

namespace backplane {

struct ToolCall {
    std::string id; // any text; if it is empty, results answer the calls in their order
    std::string name;
    std::string arguments; // a JSON object, or the input of a custom tool
    bool is_custom = false;
};

struct ChatImage {
    size_t offset = 0;                       // in the message's content, where the image stands
    std::shared_ptr<const std::string> file; // its bytes, as PNG, JPEG or WebP
    std::string name;                        // for errors: a path, or its place in a request
};

struct ImageError : std::invalid_argument {
    ImageError(const ChatImage &image, const std::string &cause)
        : std::invalid_argument("cannot use the image " + image.name + ": " + cause),
          name(image.name) {}

    std::string name;
};

struct ChatMessage {
    std::string role; // system, developer, user, assistant, or tool for the result of a call
    std::string content;
    std::string reasoning; // what an assistant thought before it answered; may be empty
    std::string name;      // of the speaker; may be empty
    std::vector<ToolCall> tool_calls;
    std::string tool_call_id;      // of the call that a result answers
    std::vector<ChatImage> images; // in their order
};

struct Tool {
    std::string name;
    std::string description;

    // The JSON Schema of the arguments, whose properties the model writes in this order. If it is
    // empty, the tool takes none.
    std::string parameters;

    // A custom tool takes one text in place of arguments. A Lark grammar or a regular expression
    // may restrict that text.
    bool is_custom = false;
    std::optional<GrammarSource> grammar;
};

enum class ToolChoice { automatic, none, required };

struct ChatOptions {
    using Variable = std::variant<bool, int64_t, double, std::string>;

    bool add_generation_prompt = true;         // end with the opening of the assistant's turn
    std::map<std::string, Variable> variables; // such as enable_thinking and reasoning_effort

    // If the last message is the assistant's and has no calls, the prompt ends inside it.
    bool continues_last_message = false;

    // The prompt lists all of the tools whatever the choice, so a change of choice keeps the cache.
    std::vector<Tool> tools;
    ToolChoice tool_choice = ToolChoice::automatic;
    std::vector<std::string> allowed_tools; // if there are any, only these can be called
    bool allows_parallel_calls = true;

    std::string cache_scope; // an image that comes again is known only within one scope
};

// A piece of a call that the model is writing. Calls come one after another.
struct ToolCallDelta {
    size_t index = 0;      // counts the calls of one answer
    std::string name;      // is set in the first piece of a call, and only there
    std::string arguments; // the next bytes of the JSON object, or of a custom tool's plain input
    bool is_custom = false;
};

// What a model has written. Where several parts are set, they came in this order.
struct ReplyText {
    std::string reasoning;
    std::string answer;
    std::vector<ToolCallDelta> calls;

    bool is_empty() const { return reasoning.empty() && answer.empty() && calls.empty(); }

    // The pieces of one call are joined, so the sum of a whole reply has one for each call.
    void operator+=(const ReplyText &more) {
        reasoning += more.reasoning;
        answer += more.answer;
        for (const ToolCallDelta &delta : more.calls) {
            if (!calls.empty() && calls.back().index == delta.index) {
                calls.back().arguments += delta.arguments;
            } else {
                calls.push_back(delta);
            }
        }
    }
};

} // namespace backplane
