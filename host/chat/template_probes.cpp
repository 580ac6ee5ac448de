// Templates do not declare what they support. Some refuse a system message or a second call, and
// others drop it without a word, so each is tried on short conversations.
#include <algorithm>

#include <fmt/core.h>

#include "template_input.hpp"

namespace backplane {
namespace {

bool contains_in_order(std::string_view text, std::initializer_list<std::string_view> parts) {
    size_t at = 0;
    return std::ranges::all_of(parts, [&](std::string_view part) {
        return (at = text.find(part, at)) != std::string_view::npos;
    });
}

// Templates of one format differ in their white space and their quotes.
std::string skeleton_of(std::string text) {
    std::erase_if(text, [](char byte) {
        return std::string_view(" \t\r\n'\"").find(byte) != std::string_view::npos;
    });
    return text;
}

class Prober {
public:
    Prober(std::string_view source, const std::function<std::string(jinja::Variables)> &render)
        : source_(source), render_(render) {}

    TemplateTraits run() {
        bool works_alone = shows({question_}, {"probe-question"}); // Some must have tools.
        if (!works_alone) {
            traits_.needs_parts = true;
            // One that takes a list for text writes it as Python would, and needs no parts.
            works_alone = traits_.needs_parts = shows({question_}, {"probe-question"}) &&
                                                !shows({question_}, {"'probe-question'}"});
        }
        if (works_alone) {
            probe_roles();
        }
        const bool lists_tools = probe_tool_list();
        if (!works_alone && !lists_tools) { // Nothing can be learned from this one.
            return traits_;
        }
        probe_calls();
        traits_.format = find_format(lists_tools);
        if (traits_.format && !lists_tools) {
            traits_.tool_list = TemplateTraits::ToolList::system_content;
        }
        return traits_;
    }

private:
    std::string text_of(const std::vector<ChatMessage> &messages) const {
        return render_(conversation_variables(messages, tools_, traits_));
    }

    bool shows(const std::vector<ChatMessage> &messages,
               std::initializer_list<std::string_view> parts) const {
        return contains_in_order(text_of(messages), parts);
    }

    void probe_roles() {
        const ChatMessage rule{"system", "probe-rule"};
        const ChatMessage answer{"assistant", "probe-answer"};
        traits_.allows_repeated_role = !text_of({question_, question_}).empty();
        traits_.has_system = shows({rule, question_}, {"probe-rule"});
        traits_.has_later_system =
            shows({rule, question_, answer, {"system", "probe-reminder"}, {"user", "probe-more"}},
                  {"probe-rule", "probe-answer", "probe-reminder", "probe-more"});
    }

    bool probe_tool_list() {
        using enum TemplateTraits::ToolList;
        for (const char *name : {"probe_listed", "probe_called"}) {
            tools_.push_back({name, "Probes.",
                              R"({"type": "object", "required": ["key"], "properties":
                                  {"key": {"type": "string", "description": "A key."}}})"});
        }
        for (const auto list : {variable, xml_variable, system_member}) {
            traits_.tool_list = list;
            if (shows({question_}, {"probe_listed"})) {
                tools_.front().description.clear();
                traits_.needs_descriptions = !shows({question_}, {"probe_listed"});
                return true;
            }
        }
        traits_.tool_list = variable;
        tools_.clear();
        return false;
    }

    void probe_calls() {
        ChatMessage call{
            .role = "assistant",
            .tool_calls = {{"probe-long-id", "probe_called", R"({"key": "probe-first"})"}}};
        ChatMessage result{"tool", "probe-result"};
        if (text_of({question_, call, result}).empty()) {
            traits_.needs_text_arguments = true;
            traits_.needs_text_arguments = !text_of({question_, call, result}).empty();
        }
        traits_.needs_short_ids = text_of({question_, call, result}).empty();
        call.tool_calls.front().id = "probe0001";
        traits_.uses_metadata = true;
        traits_.uses_metadata =
            shows({question_, call, result}, {"probe-question", "probe_called", "probe-result"}) &&
            contains_in_order(source_, {"metadata"});
        traits_.writes_results = shows({question_, call, result}, {"probe-result"});
        exchange_ = skeleton_of(text_of({question_, call, result}));
        traits_.allows_user_after_result = !text_of({question_, call, result, question_}).empty();
        traits_.writes_calls = contains_in_order(exchange_, {"probe-first"});
        if (!traits_.writes_calls) {
            return;
        }
        ChatMessage talking = call;
        talking.content = talking.reasoning = "probe-text";
        traits_.writes_text_and_reasoning = !text_of({question_, talking, result}).empty();
        call.tool_calls.push_back({"probe0002", "probe_called", R"({"key": "probe-second"})"});
        traits_.writes_parallel_calls =
            shows({question_, call, result, result}, {"probe-first", "probe-second"});
    }

    // Returns the call of probe_calls() as a format would have it.
    static jinja::Text fill(const ToolFormat &format, Step::Kind kind) {
        switch (kind) {
        case Step::Kind::name:
            return jinja::Text("probe_called");
        case Step::Kind::id:
            return jinja::Text("probe0001");
        case Step::Kind::key:
            return jinja::Text("key");
        case Step::Kind::value:
            return jinja::Text("probe-first");
        default:
            if (format.notation == ToolFormat::Notation::members) {
                return fill_pattern(format.member, std::bind_front(fill, format));
            }
            return jinja::Text(format.notation == ToolFormat::Notation::keywords
                                   ? "(key=probe-first)"
                                   : fmt::format("{{key:{0}probe-first{0}}}", format.quote));
        }
    }

    bool has_format(const ToolFormat &format) const {
        if (!traits_.writes_calls || format.numbers_calls) {
            return !format.signs.empty() &&
                   std::ranges::all_of(format.signs, [&](std::string_view sign) {
                       return contains_in_order(source_, {sign});
                   });
        }
        // Llama's call has no opening of its own, so it must follow the header of the turn.
        const std::string_view opening =
            format.opening.empty() ? "<|end_header_id|>" : format.opening;
        return std::ranges::any_of(format.calls, [&](std::string_view call) {
            const jinja::Text text =
                fill_pattern(fmt::format("{}{}{}", opening, call, format.closing),
                             std::bind_front(fill, format));
            return contains_in_order(exchange_, {skeleton_of(std::string(text.bytes()))});
        });
    }

    // Where one format is the start of another, the later in the list is the longer.
    const ToolFormat *find_format(bool lists_tools) const {
        const ToolFormat *found = nullptr;
        for (const ToolFormat &format : tool_formats()) {
            if ((lists_tools || !format.listing.empty()) && has_format(format)) {
                found = &format;
            }
        }
        return found;
    }

    std::string_view source_;
    const std::function<std::string(jinja::Variables)> &render_;
    const ChatMessage question_{"user", "probe-question"};
    TemplateTraits traits_; // as far as they are known; each probe is adapted to them
    std::vector<Tool> tools_;
    std::string exchange_; // the skeleton of a call and its result
};

} // namespace

TemplateTraits probe_template(std::string_view source,
                              const std::function<std::string(jinja::Variables)> &render) {
    return Prober(source, render).run();
}

} // namespace backplane
