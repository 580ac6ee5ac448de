#include "markers.hpp"

#include <algorithm>
#include <string>

namespace backplane {
namespace {

// clang-format off
// A chat model has an ending for a text, one for a turn and one for the call of a tool.
constexpr KnownToken token_table[] = {
    {"<|endoftext|>"}, {"<|im_end|>"}, {"<|end|>"},                                // GPT-2, ChatML, Phi
    {"<|end_of_text|>"}, {"<|eot_id|>"}, {"<|eom_id|>"}, {"<|eot|>"}, {"<|eom|>"}, // Llama 3 and 4
    {"<eos>"}, {"<end_of_turn>"}, {"<turn|>"}, {"<|tool_response>"},               // Gemma
    {"<|return|>"}, {"<|call|>"}, {"<|calls|>"}, {"<|flush|>"},                    // gpt-oss, Solar
    {"<｜end▁of▁sentence｜>"}, {"<|EOT|>"},                                        // DeepSeek
    {"<|END_OF_TURN_TOKEN|>"}, {"<end_of_utterance>"},                             // Command R, SmolVLM
    {"[EOT]"}, {"[EOS]"}, {"[e~["}, {"<EOT>"}, {"_<EOT>"},                         // Kimi, MiniMax
    {"<|observation|>"},                                                           // GLM

    // These keep their type. Qwen has the first as a plain word, and Code Llama's merges make the
    // second.
    {.text = "</s>", .is_control = false}, {.text = "▁<EOT>", .is_control = false},

    // A model that fills in the middle of a file goes on with padding, or with another file.
    {"<|fim_pad|>"}, {"<fim-pad>"}, {"<fim_pad>"}, {"<PAD>"}, {"[PAD]"},
    {"<|fim_repo|>"}, {"<|repo_name|>"}, {"<fim-repo>"}, {"<REPO>"}, {"<reponame>"},
    {"<|file_sep|>"},

    // The parts of such a prompt end nothing.
    {"<|fim_prefix|>", true, false}, {"<|fim_suffix|>", true, false}, {"<|fim_middle|>", true, false},
    {"<fim-prefix>", true, false}, {"<fim-suffix>", true, false}, {"<fim-middle>", true, false},
    {"<fim_prefix>", true, false}, {"<fim_suffix>", true, false}, {"<fim_middle>", true, false},
    {"<｜fim▁begin｜>", true, false}, {"<｜fim▁hole｜>", true, false}, {"<｜fim▁end｜>", true, false},
    {"<|code_prefix|>", true, false}, {"<|code_suffix|>", true, false}, {"<|code_middle|>", true, false},
    {"<|prefix|>", true, false}, {"<|suffix|>", true, false}, {"<|middle|>", true, false},
    {"<PRE>", true, false}, {"<SUF>", true, false}, {"<MID>", true, false},
};
// clang-format on

constexpr FalseEnding false_ending_table[] = {
    // In gpt-oss and Solar it closes a message, such as the reasoning, and the turn goes on.
    {"<|end|>", "<|return|>", FalseEnding::Kind::message_end},
    {"<|end|>", "<|flush|>", FalseEnding::Kind::message_end},
    // To Gemma it is the end of text that is struck through.
    {"</s>", "<|tool_response>", FalseEnding::Kind::html_tag},
    {"</s>", "<turn|>", FalseEnding::Kind::untyped_tag},
    {"</s>", "<end_of_turn>", FalseEnding::Kind::untyped_tag},
};

constexpr std::string_view html_names[] = {
    "a",  "b",     "blockquote", "body",  "br",   "caption", "code", "div", "em",    "footer",
    "h1", "h2",    "h3",         "h4",    "h5",   "h6",      "html", "i",   "img",   "iframe",
    "li", "ol",    "p",          "s",     "span", "strong",  "sub",  "sup", "table", "tbody",
    "td", "tfoot", "th",         "thead", "tr",   "u",       "ul"};

constexpr std::string_view marker_words[] = {
    "arg",       "args",     "assistant", "audio",    "bos",    "call",  "calls",
    "channel",   "eos",      "escape",    "function", "image",  "inst",  "message",
    "reasoning", "response", "role",      "sys",      "system", "think", "thinking",
    "thought",   "tool",     "tools",     "turn",     "user"};

bool is_capital(char letter) {
    return letter >= 'A' && letter <= 'Z';
}

bool is_small(char letter) {
    return letter >= 'a' && letter <= 'z';
}

// Without its brackets, and without the slash of a closing tag.
std::string_view name_of_tag(std::string_view tag) {
    const std::string_view name = tag.substr(1, tag.size() - 2);
    return name.substr(name.starts_with('/') ? 1 : 0);
}

} // namespace

std::span<const KnownToken> known_tokens() {
    return token_table;
}

std::span<const FalseEnding> false_endings() {
    return false_ending_table;
}

bool is_tag(std::string_view text) {
    if (text.size() < 3 || text.size() > max_tag_bytes) {
        return false;
    }
    if (text.front() == '[' && text.back() == ']') { // but not an index, such as [i] or [N]
        return std::ranges::count_if(text, is_capital) > 1 && std::ranges::none_of(text, is_small);
    }
    // Runs of punctuation, such as <=>, are operators. Gemma 4's <|"|> quotes a tool's arguments.
    return text.front() == '<' && text.back() == '>' &&
           (std::ranges::any_of(text, is_small) || std::ranges::any_of(text, is_capital) ||
            (text.size() > 4 && text.starts_with("<|") && text.ends_with("|>")));
}

bool is_html_tag(std::string_view text) {
    return is_tag(text) && std::ranges::count(html_names, name_of_tag(text)) != 0;
}

bool is_marker_name(std::string_view text) {
    if (!is_tag(text)) {
        return false;
    }
    const std::string_view name = name_of_tag(text);
    if (name.starts_with('|') || name.ends_with('|') || name.starts_with("｜")) {
        return true;
    }
    std::string word;
    for (const char letter : text) { // whose closing bracket ends the last word
        if (is_small(letter) || is_capital(letter)) {
            word += is_small(letter) ? letter : static_cast<char>(letter - 'A' + 'a');
        } else if (std::ranges::count(marker_words, word) != 0) {
            return true;
        } else {
            word.clear();
        }
    }
    return false;
}

} // namespace backplane
