// Hands a conversation to a chat template in the shape that this template can take.
#pragma once

#include <functional>

#include "jinja/value.hpp"
#include "messages.hpp"
#include "tool_format.hpp"

namespace backplane {

// What a template can do. With the defaults, a conversation goes to it unchanged.
struct TemplateTraits {
    enum class ToolList {
        variable,       // it lists `tools`
        xml_variable,   // it lists `xml_tools`
        system_member,  // it prints the member `tools` of the system's message
        system_content, // it has no list, and the format's joins the system's message
    };

    bool needs_parts = false; // it takes content only as a list, even where that is all text
    bool has_system = true;
    bool has_later_system = true;     // it leaves a second system message in its place
    bool allows_repeated_role = true; // such as two of the user's messages in a row
    bool allows_user_after_result = true;

    const ToolFormat *format = nullptr; // is null if it lists no tools, or calls in an unknown way
    ToolList tool_list = ToolList::variable;
    bool needs_descriptions = false;
    bool needs_short_ids = false;
    bool needs_text_arguments = false; // it joins a call's arguments to a string, as JSON
    bool writes_calls = true;
    bool writes_parallel_calls = true;
    bool writes_text_and_reasoning = true; // in one message with a call
    bool writes_results = true;
    bool uses_metadata =
        false; // a call is a message with the tool's name as `metadata`, as in GLM-4
};

// Returns the variables `messages` and `tools`, in which all that the caller wrote is quoted.
// Throws std::invalid_argument for what cannot be shown to the model. An image becomes `image_text`
// or, if that is empty, a part of its message's content.
jinja::Variables conversation_variables(std::span<const ChatMessage> messages,
                                        std::span<const Tool> tools, const TemplateTraits &traits,
                                        std::string_view image_text = {});

// Cuts the text at each `separator` that is not quoted from a message.
std::vector<jinja::Text> split_at_own(const jinja::Text &text, std::string_view separator);

// Finds the traits of a template by trying short conversations on it. `render` returns an empty
// text for one that the template refuses.
TemplateTraits probe_template(std::string_view source,
                              const std::function<std::string(jinja::Variables)> &render);

// Returns the text of a pattern. The functions give what stands for each of its placeholders.
jinja::Text fill_pattern(std::string_view pattern,
                         const std::function<jinja::Text(Step::Kind)> &placeholder);

} // namespace backplane
