// OpenAI's Completions, which continue raw text.
#include "handlers.hpp"
#include "openai.hpp"
#include "token_limit.hpp"
#include "utf8.hpp"

namespace backplane::server {
namespace {

constexpr size_t max_prompts = 2048;
constexpr size_t default_text_tokens = 16; // OpenAI's

size_t character_count(std::string_view text) {
    return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xc0) != 0x80; });
}

// Returns where each token begins in the prompt's text, in characters. The tokenizer may have added
// a token or a leading space, and those take no room.
std::vector<size_t> token_offsets(const TextPrompt &prompt, const Tokenizer &tokenizer) {
    std::vector<size_t> offsets;
    std::string_view rest = prompt.text;
    size_t offset = 0;
    for (const int32_t token : prompt.tokens) {
        offsets.push_back(offset);
        std::string spelling = tokenizer.spelling(token);
        if (!rest.starts_with(spelling) && spelling.starts_with(' ')) {
            spelling.erase(0, 1);
        }
        if (rest.starts_with(spelling)) {
            rest.remove_prefix(spelling.size());
            offset += character_count(spelling);
        }
    }
    return offsets;
}

class CompletionWriter final : public ChoiceWriter {
public:
    CompletionWriter(const ServedModel &model, const Options &options,
                     std::span<const Request> requests)
        : ChoiceWriter(model, options, requests.size(), requests.front().logprobs.has_value(),
                       "cmpl-", "text_completion"),
          echoes_(requests.front().scores_prompt) {
        for (const Request &request : requests) {
            positions_.insert(positions_.end(), options.choices_per_prompt,
                              {.offset = character_count(request.prompt.text)});
            if (echoes_) {
                echoed_.push_back({request.prompt.tokens.front(),
                                   token_offsets(request.prompt, model.tokenizer())});
            }
        }
    }

private:
    struct EchoedPrompt {
        int32_t first_token = 0;
        std::vector<size_t> offsets;
    };

    // Says how far the log-probabilities of a choice have been written.
    struct Position {
        size_t echoed_tokens = 0;
        size_t offset = 0; // of the next generated token
    };

    void write_text(JsonWriter &json, const Delta &delta) override {
        json.member("text", delta.text.answer);
    }

    void write_logprobs(JsonWriter &json, size_t choice, const Delta &delta) override {
        // Nothing predicts the first token of a prompt, so it has no scores. Programs that score an
        // echo cut the generated token off its end, so that is listed even if it ends the text.
        Token first;
        std::vector<const Token *> tokens;
        if (echoes_ && delta.is_first) {
            first.sampled.id = echoed_[choice / options_.choices_per_prompt].first_token;
            tokens.push_back(&first);
        }
        for (const Token &token : delta.scored) {
            tokens.push_back(&token);
        }
        if (echoes_ && delta.end_token) {
            tokens.push_back(&*delta.end_token);
        }

        const auto write_list = [&](std::string_view key, bool has_scores, const auto &write) {
            json.array(key);
            for (const Token *token : tokens) {
                if (has_scores && token == &first) {
                    json.value(nullptr);
                } else {
                    write(*token);
                }
            }
            json.end();
        };
        write_list("tokens", false, [&](const Token &token) { json.value(name(token.sampled)); });
        write_list("token_logprobs", true,
                   [&](const Token &token) { json.value(logprob_of(token.sampled)); });
        write_list("top_logprobs", true, [&](const Token &token) { write_top(json, token); });
        write_list("text_offset", false,
                   [&](const Token &token) { json.value(next_offset(choice, token)); });
    }

    void write_top(JsonWriter &json, const Token &token) const {
        std::vector<std::string> names;
        const auto write_once = [&](const ScoredToken &scored) {
            if (std::string key = name(scored); std::ranges::count(names, key) == 0) {
                json.any_key(names.emplace_back(std::move(key))).value(logprob_of(scored));
            }
        };
        json.object();
        write_once(token.sampled);
        std::ranges::for_each(token.top, write_once);
        json.end();
    }

    size_t next_offset(size_t choice, const Token &token) {
        Position &position = positions_[choice];
        if (echoes_) {
            const auto &offsets = echoed_[choice / options_.choices_per_prompt].offsets;
            if (position.echoed_tokens < offsets.size()) {
                return offsets[position.echoed_tokens++];
            }
        }
        const size_t length = character_count(model_.tokenizer().piece(token.sampled.id));
        return std::exchange(position.offset, position.offset + length);
    }

    // A token is the key of an object here, so parts of characters must not all become U+FFFD.
    std::string name(const ScoredToken &token) const {
        std::string bytes = model_.tokenizer().spelling(token.id);
        bool is_text = true;
        for_each_run(bytes, [](std::string_view) {}, [&](std::string_view) { is_text = false; });
        if (is_text) {
            return bytes;
        }
        std::string escaped = "bytes:";
        for (const unsigned char byte : bytes) {
            escaped += fmt::format("\\x{:02x}", byte);
        }
        return escaped;
    }

    const bool echoes_;
    std::vector<EchoedPrompt> echoed_; // by prompt
    std::vector<Position> positions_;  // by choice
};

TextPrompt read_prompt(const Field &field, const std::string &suffix, const ServedModel &model) {
    const OpenedModel &opened = model.loaded.opened();
    if (!suffix.empty()) {
        return opened.infill_prompt({.prefix = field.text(), .suffix = suffix}, model.context());
    }
    if (!field.json().is_array()) {
        return opened.raw_prompt(field.text(), model.context());
    }
    TextPrompt prompt{.tokens = field.tokens(model.vocabulary_size())};
    check_fits(prompt.tokens.size(), model.context());
    for (const int32_t token : prompt.tokens) {
        prompt.text += model.tokenizer().piece(token);
    }
    return prompt;
}

// Each prompt gets its own copy of these texts, and together they may take no more than a body.
void check_copies(const Field &prompts, size_t count, const Request &request, size_t suffix_bytes) {
    size_t bytes = suffix_bytes + (request.grammar ? request.grammar->text.size() : 0);
    for (const std::string &stop : request.reply.stops) {
        bytes += stop.size();
    }
    if (count > 1 && bytes * count > max_body_bytes) {
        prompts.refuse(fmt::format("has {} prompts, each with {} bytes of stop strings, suffix and "
                                   "grammar, which is more than {} MiB; send fewer at once",
                                   count, bytes, max_body_bytes >> 20));
    }
}

} // namespace

Reply create_completion(const Call &call) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    const ChoiceWriter::Options options(body);
    Request common = call.model.defaults;
    common.max_tokens = default_text_tokens;
    read_request(body, call.model, common);
    if (const auto field = body.find("logprobs")) {
        common.logprobs = field->integer(0, max_logprobs);
    }
    if (const auto format = body.find("response_format")) {
        read_response_format(*format, common);
    }
    common.reply.echoes_prompt = body.flag("echo");
    common.scores_prompt = common.reply.echoes_prompt && common.logprobs;
    const std::string suffix = body.text_or_empty("suffix");
    if (!suffix.empty() && common.reply.echoes_prompt) {
        body.require("echo").refuse("is not supported together with 'suffix'",
                                    "unsupported_parameter");
    }
    body.ignore({"parallel_tool_calls"});
    if (const auto choice = body.find("tool_choice")) {
        choice->one_of({"none", "auto"});
    }
    const Field given = body.require("prompt");
    body.refuse_other_members();

    const Json &json = given.json();
    const bool is_list = json.is_array() && !json.empty() && !json.front().is_number();
    const std::vector<Field> prompts = is_list ? given.elements(max_prompts) : std::vector{given};
    check_copies(given, prompts.size(), common, suffix.size());

    Generation generation{.answers_each = options.choices_per_prompt, .stream = options.streams};
    for (const Field &prompt : prompts) {
        generation.requests.emplace_back(common).prompt =
            checked_prompt(prompt, [&] { return read_prompt(prompt, suffix, call.model); });
    }
    generation.writer =
        std::make_unique<CompletionWriter>(call.model, options, generation.requests);
    return generation;
}

} // namespace backplane::server
