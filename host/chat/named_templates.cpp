#include "named_templates.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace backplane {
namespace {

// A turn is written with "@" for its text.
struct NamedFormat {
    std::string_view name;
    std::string_view system;
    std::string_view user;
    std::string_view assistant;
    std::string_view opening; // of the answer that is asked for
    bool trims = false;
    bool has_system_turn = true; // without one, `system` is put before the user's first text
    std::string_view start{};
};

constexpr NamedFormat named_formats[] = {
    {"chatglm4", "<|system|>\n@", "<|user|>\n@", "<|assistant|>\n@", "<|assistant|>\n", false, true,
     "[gMASK]<sop>"},
    {"chatml", "<|im_start|>system\n@<|im_end|>\n", "<|im_start|>user\n@<|im_end|>\n",
     "<|im_start|>assistant\n@<|im_end|>\n", "<|im_start|>assistant\n"},
    {"command-r", "<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>@<|END_OF_TURN_TOKEN|>",
     "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>@<|END_OF_TURN_TOKEN|>",
     "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>@<|END_OF_TURN_TOKEN|>",
     "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>", true},
    {"deepseek", "@", "### Instruction:\n@\n", "### Response:\n@\n<|EOT|>\n", "### Response:\n"},
    {"deepseek2", "@\n\n", "User: @\n\n", "Assistant: @<｜end▁of▁sentence｜>", "Assistant:"},
    {"deepseek3", "@\n\n", "<｜User｜>@", "<｜Assistant｜>@<｜end▁of▁sentence｜>",
     "<｜Assistant｜>"},
    {"falcon3", "<|system|>\n@\n", "<|user|>\n@\n", "<|assistant|>\n@\n", "<|assistant|>\n"},
    {"gemma", "@\n\n", "<start_of_turn>user\n@<end_of_turn>\n",
     "<start_of_turn>model\n@<end_of_turn>\n", "<start_of_turn>model\n", true, false},
    {"granite", "<|start_of_role|>system<|end_of_role|>@<|end_of_text|>\n",
     "<|start_of_role|>user<|end_of_role|>@<|end_of_text|>\n",
     "<|start_of_role|>assistant<|end_of_role|>@<|end_of_text|>\n",
     "<|start_of_role|>assistant<|end_of_role|>"},
    {"llama2", "@\n", "[INST] @ [/INST]", "@</s>", "", false, false},
    {"llama2-sys", "<<SYS>>\n@\n<</SYS>>\n\n", "[INST] @ [/INST]", "@</s>", "", false, false},
    {"llama3", "<|start_header_id|>system<|end_header_id|>\n\n@<|eot_id|>",
     "<|start_header_id|>user<|end_header_id|>\n\n@<|eot_id|>",
     "<|start_header_id|>assistant<|end_header_id|>\n\n@<|eot_id|>",
     "<|start_header_id|>assistant<|end_header_id|>\n\n", true},
    {"mistral-v1", "@\n\n", " [INST] @ [/INST]", " @</s>", "", false, false},
    {"mistral-v3", "@\n\n", "[INST] @[/INST]", " @</s>", "", true, false},
    {"mistral-v3-tekken", "@\n\n", "[INST]@[/INST]", "@</s>", "", false, false},
    {"mistral-v7", "[SYSTEM_PROMPT] @[/SYSTEM_PROMPT]", "[INST] @[/INST]", " @</s>", ""},
    {"mistral-v7-tekken", "[SYSTEM_PROMPT]@[/SYSTEM_PROMPT]", "[INST]@[/INST]", "@</s>", ""},
    {"openchat", "@<|end_of_turn|>", "GPT4 Correct User: @<|end_of_turn|>",
     "GPT4 Correct Assistant: @<|end_of_turn|>", "GPT4 Correct Assistant:"},
    {"phi3", "<|system|>\n@<|end|>\n", "<|user|>\n@<|end|>\n", "<|assistant|>\n@<|end|>\n",
     "<|assistant|>\n"},
    {"phi4", "<|im_start|>system<|im_sep|>@<|im_end|>", "<|im_start|>user<|im_sep|>@<|im_end|>",
     "<|im_start|>assistant<|im_sep|>@<|im_end|>", "<|im_start|>assistant<|im_sep|>"},
    {"vicuna", "@\n\n", "USER: @\n", "ASSISTANT: @</s>\n", "ASSISTANT:"},
    {"vicuna-orca", "SYSTEM: @\n", "USER: @\n", "ASSISTANT: @</s>\n", "ASSISTANT:"},
    {"zephyr", "<|system|>\n@<|endoftext|>\n", "<|user|>\n@<|endoftext|>\n",
     "<|assistant|>\n@<|endoftext|>\n", "<|assistant|>\n"},
};

// Returns a Jinja expression for the turn, around the expression `text`.
std::string turn_expression(std::string_view turn, std::string_view text) {
    const size_t mark = turn.find('@');
    return fmt::format("'{}' + {} + '{}'", turn.substr(0, mark), text, turn.substr(mark + 1));
}

} // namespace

std::optional<std::string> named_template(std::string_view name) {
    const auto *format = std::ranges::find(named_formats, name, &NamedFormat::name);
    if (format == std::end(named_formats)) {
        return std::nullopt;
    }
    const std::string text = format->trims ? "(message.content | trim)" : "message.content";
    const std::string system = turn_expression(format->system, text);
    return "{% set held = namespace(text='') %}{{ '" + std::string(format->start) +
           "' }}{% for message in messages %}{% if message.role == 'system' %}" +
           (format->has_system_turn ? "{{ " + system + " }}"
                                    : "{% set held.text = held.text + " + system + " %}") +
           "{% elif message.role == 'assistant' %}{{ " + turn_expression(format->assistant, text) +
           " }}{% else %}{{ " + turn_expression(format->user, "held.text + " + text) +
           " }}{% set held.text = '' %}{% endif %}{% endfor %}{% if add_generation_prompt %}{{ '" +
           std::string(format->opening) + "' }}{% endif %}";
}

std::vector<std::string_view> template_names() {
    std::vector<std::string_view> names;
    std::ranges::transform(named_formats, std::back_inserter(names), &NamedFormat::name);
    return names;
}

} // namespace backplane
