// A chat with a model whose reply the test writes.
#pragma once

#include <regex>
#include <set>

#include "byte_vocabulary.hpp"
#include "chat_template.hpp"
#include "markers.hpp"
#include "reply_constraint.hpp"
#include "testing.hpp"

namespace backplane::test {

// The name of each short template, and of its format.
inline const std::pair<const char *, const char *> short_formats[] = {
    {"qwen-json", "Qwen JSON"},
    {"qwen-xml", "Qwen XML"},
    {"llama-3", "Llama 3"},
    {"mistral-nemo", "Mistral Nemo"},
    {"mistral", "Mistral"},
    {"gemma-4", "Gemma 4"},
    {"gpt-oss", "gpt-oss"},
    {"phi-4", "Phi-4"},
    {"smollm3", "Qwen JSON"},
    {"granite-3", "Granite 3"},
    {"glm-4", "GLM-4"},
    {"glm-4.5", "GLM-4.5"},
    {"lfm2", "LFM2"},
    {"olmo-3", "OLMo 3"},
    {"nemotron-nano-2", "Nemotron Nano 2"},
    {"minimax-m2", "MiniMax M2"},
    {"deepseek-v3", "DeepSeek V3"},
    {"deepseek-v3.1", "DeepSeek V3.1"},
    {"kimi-k2", "Kimi K2"}};

// Returns one of the project's own short templates, of which there is one for each format.
inline std::string short_template(const std::string &name) {
    return read_file(Path(CHAT_TEMPLATES "/" + name + ".jinja"));
}

class ScriptedChat {
public:
    // The vocabulary has a token for each marker of the template and of `more`, but for `absent`.
    explicit ScriptedChat(const std::string &source, TokenType type = TokenType::control,
                          const std::string &more = "", const std::set<std::string> &absent = {})
        : tokenizer(vocabulary(markers_of(source + more, absent), type)),
          chat_template(source, tokenizer), ends_(end_tokens()),
          constraints_(tokenizer, ends_, tokenizer.size()) {}

    std::vector<int32_t> tokens_of(std::string_view text) const {
        return tokenizer.encode(text, {.add_bos = false, .parse_special = true});
    }

    TextPrompt prompt() const { return chat_template.apply(messages, options); }

    ReplyOptions reply_options() const {
        return {
            .splits_reasoning = true, .stops = stops, .tools = chat_template.tools_for(options)};
    }

    std::unique_ptr<Constraint> constraint() const {
        const std::string text = prompt().text;
        return constraints_.prepare(text, reply_options(), rules)(make_grammar_budget());
    }

    // Returns the tokens with which the template writes this answer, without the one that ends it.
    std::vector<int32_t> written(const ChatMessage &answer) const {
        std::vector<ChatMessage> all = messages;
        all.push_back(answer);
        ChatOptions closed = options;
        closed.add_generation_prompt = false;
        const std::vector<int32_t> tokens = chat_template.apply(all, closed).tokens;
        const auto start = std::ranges::mismatch(tokens, prompt().tokens).in1;
        return {start, std::find_first_of(start, tokens.end(), ends_.begin(), ends_.end())};
    }

    ReplyText read(const std::vector<int32_t> &reply) const {
        ReplyDecoder decoder(tokenizer, prompt().text, reply_options());
        ReplyText whole;
        for (const int32_t token : reply) {
            whole += decoder.push(token);
        }
        whole += decoder.finish();
        return whole;
    }

    // Gives "reasoning¦answer¦name arguments¦name arguments".
    std::string read(std::string_view reply) const {
        const ReplyText whole = read(tokens_of(reply));
        std::string text = whole.reasoning + "¦" + whole.answer;
        for (const ToolCallDelta &call : whole.calls) {
            text += "¦" + call.name + " " + call.arguments;
        }
        return text;
    }

    // Returns the reply, with its end token, from the first token that is not allowed.
    std::string refused_part(std::vector<int32_t> reply) const {
        reply.push_back(*tokenizer.eos());
        const std::unique_ptr<Constraint> follower = constraint();
        std::string rest;
        for (const int32_t token : reply) {
            if (!rest.empty() || !allows(follower->mask(), token)) {
                rest += tokenizer.spelling(token);
            } else if (!tokenizer.ends_generation(token)) {
                follower->accept(token);
            }
        }
        return rest;
    }

    std::string refused_part(std::string_view reply) const {
        return refused_part(tokens_of(reply));
    }

    static bool allows(std::span<const uint32_t> mask, int32_t token) {
        return mask.empty() || (mask[token / 32] >> token % 32 & 1) != 0;
    }

    const Tokenizer tokenizer;
    const ChatTemplate chat_template;
    std::vector<ChatMessage> messages = {{"user", "Go."}};
    ChatOptions options;
    ReplyRules rules;
    std::vector<std::string> stops;

private:
    static std::vector<std::string> markers_of(const std::string &source,
                                               const std::set<std::string> &absent) {
        static const std::regex tag(R"(<\|"\|>|<[|/]*[a-z_:]+\|?>|<｜[^>]+>|\[/?[A-Z_]+\])");
        std::set<std::string> tags;
        for (std::sregex_iterator match(source.begin(), source.end(), tag), end; match != end;
             ++match) {
            if (is_marker_name(match->str()) && match->str() != "</function>" &&
                !absent.contains(match->str())) {
                tags.insert(match->str());
            }
        }
        return {tags.begin(), tags.end()};
    }

    std::vector<int32_t> end_tokens() const {
        std::vector<int32_t> ids;
        for (int32_t id = 0; id < std::ssize(tokenizer); ++id) {
            if (tokenizer.ends_generation(id)) {
                ids.push_back(id);
            }
        }
        return ids;
    }

    const std::vector<int32_t> ends_;
    const ReplyConstraints constraints_;
};

} // namespace backplane::test
