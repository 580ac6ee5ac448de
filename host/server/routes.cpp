#include <fmt/core.h>

#include "json.hpp"
#include "reply.hpp"

namespace backplane::server {
namespace {

size_t character_count(std::string_view text) {
    return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xc0) != 0x80; });
}

class CompletionWriter : public ReplyWriter {
public:
    CompletionWriter(CompletionRequest request, const ServedModel &model)
        : request_(std::move(request)), model_(model), reply_(request_, model),
          progress_{.deltas = std::vector<Delta>(request_.choice_count())} {
        for (const TextPrompt &prompt : request_.prompts) {
            offsets_.insert(offsets_.end(), request_.choices_per_prompt,
                            character_count(prompt.text));
        }
    }

    void write(size_t choice, Event event, std::string &out) override {
        Delta &delta = progress_.deltas[choice];
        if (Token *token = std::get_if<Token>(&event)) {
            delta.text += token->text;
            if (request_.common.logprobs) {
                delta.logprobs.push_back({token->sampled, std::move(token->top), offsets_[choice]});
                offsets_[choice] += character_count(model_.tokenizer().piece(token->sampled.id));
            }
        } else if (const Finished *finished = std::get_if<Finished>(&event)) {
            delta.text += finished->text;
            delta.finish_reason = finished->reason;
            progress_.usage.generated_tokens += finished->usage.generated_tokens;
            if (choice % request_.choices_per_prompt == 0) { // A prompt counts once.
                progress_.usage.prompt_tokens += finished->usage.prompt_tokens;
                progress_.usage.cached_tokens += finished->usage.cached_tokens;
            }
        }
        if (request_.stream) {
            out += reply_.events(progress_);
            delta = {};
        }
    }

    void close(std::string &out) override {
        progress_.is_done = true;
        out += request_.stream ? reply_.events(progress_) : reply_.whole(progress_);
    }

    void fail(const ApiError &error, std::string &out) override { out += error_event(error); }

private:
    const CompletionRequest request_;
    const ServedModel &model_;
    OpenAiReply reply_;
    Progress progress_;
    std::vector<size_t> offsets_; // of each choice's next token
};

Reply complete(Dialect dialect, const Call &call) {
    CompletionRequest asked = read_completion_request(dialect, call.http.body, call.model);
    Generation generation{.answers_each = asked.choices_per_prompt, .stream = asked.stream};
    for (const TextPrompt &prompt : asked.prompts) {
        generation.requests.emplace_back(asked.common).prompt = prompt;
    }
    generation.writer = std::make_unique<CompletionWriter>(std::move(asked), call.model);
    return generation;
}

bool read_flag(Field &body, const char *key, bool fallback) {
    const auto field = body.find(key);
    return field ? field->boolean() : fallback;
}

HttpResponse models(const Call &call) {
    const Json model = {{"id", call.model.name},
                        {"object", "model"},
                        {"created", call.model.start_time},
                        {"owned_by", "backplane"},
                        {"max_model_len", call.model.context()}};
    if (!call.rest.empty()) {
        return {to_text(model)};
    }
    return {to_text({{"object", "list"}, {"data", Json::array({model})}})};
}

HttpResponse tokenize(const Call &call) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    body.find("model");
    const Field content = body.require("content");
    const bool adds_special = read_flag(body, "add_special", false);
    const Tokenizer::EncodeOptions options{.add_bos = adds_special,
                                           .parse_special = read_flag(body, "parse_special", true),
                                           .add_eos = adds_special};
    const bool with_pieces = read_flag(body, "with_pieces", false);
    body.refuse_other_members();

    const std::vector<int32_t> ids = call.model.tokenizer().encode(content.text(), options);
    if (ids.size() > max_values) {
        content.refuse(fmt::format("has more than {} tokens; give it in parts", max_values));
    }
    std::string list;
    for (const int32_t id : ids) {
        list += list.empty() ? "" : ",";
        list += with_pieces ? to_text({{"id", id}, {"piece", call.model.tokenizer().spelling(id)}})
                            : std::to_string(id);
    }
    return {fmt::format(R"({{"tokens":[{}]}})", list)};
}

HttpResponse detokenize(const Call &call) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    body.find("model");
    const Field tokens = body.require("tokens");
    body.refuse_other_members();

    std::string content;
    for (const int32_t id : tokens.tokens(call.model.vocabulary_size())) {
        content += call.model.tokenizer().spelling(id);
    }
    return {to_text({{"content", content}})};
}

} // namespace

std::vector<Route> protocol_routes() {
    return {{"POST", "/v1/chat/completions", std::bind_front(complete, Dialect::chat)},
            {"POST", "/v1/completions", std::bind_front(complete, Dialect::text)},
            {"GET", "/v1/models", models},
            {"GET", "/v1/models/", models},
            {"POST", "/tokenize", tokenize},
            {"POST", "/detokenize", detokenize}};
}

} // namespace backplane::server
