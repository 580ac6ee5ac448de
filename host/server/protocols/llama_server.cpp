// The routes that llama-server has beside OpenAI's.
#include "embedding_model.hpp"
#include "handlers.hpp"
#include "openai.hpp"

namespace backplane::server {
namespace {

// Cuts the text where a line after the first is indented by less than `indent`.
void cut_at_dedent(std::string &text, size_t indent) {
    for (size_t end = text.find('\n'); end != std::string::npos; end = text.find('\n', end + 1)) {
        const size_t word = text.find_first_not_of(" \t", end + 1);
        if (word != std::string::npos && word - (end + 1) < indent) {
            text.resize(word);
        }
    }
}

class InfillWriter final : public ReplyWriter {
public:
    InfillWriter(Field &body, const ServedModel &model)
        : model_(model), streams_(body.flag("stream")) {
        if (const auto field = body.find("n_indent")) {
            indent_ = field->integer(0, INT32_MAX);
            if (streams_ && indent_ > 0) {
                field->refuse("is not supported together with 'stream'", "unsupported_parameter");
            }
        }
        if (const auto fields = body.find("response_fields")) {
            for (const Field &path : fields->elements(max_response_fields)) {
                paths_.push_back(path.text());
            }
        }
    }

    void write(size_t /*answer*/, Event event, std::string &out) override {
        if (const Token *token = std::get_if<Token>(&event)) {
            content_ += token->text.answer;
        } else if (Finished *finished = std::get_if<Finished>(&event)) {
            finished_ = std::move(*finished);
            content_ += finished_.text.answer;
        }
        if (streams_ && !content_.empty()) {
            write_event(out, "", [&](JsonWriter &json) {
                json.member("content", std::exchange(content_, {})).member("stop", false);
            });
        }
    }

    void close(std::string &out) override {
        cut_at_dedent(content_, indent_);
        if (streams_) {
            write_event(out, "", [&](JsonWriter &json) { write_result(json); });
            return;
        }
        std::string result;
        JsonWriter json(result);
        write_result(json.object());
        json.end();
        out += paths_.empty() ? result : select_paths(Json::parse(result));
    }

    void fail(const ApiError &error, std::string &out) override { write_error_event(error, out); }

private:
    static constexpr size_t max_response_fields = 64;

    void write_result(JsonWriter &json) const {
        const Usage &usage = finished_.usage;
        const char *ending = finished_.reason == FinishReason::stop_string ? "word" : "eos";
        json.member("content", content_)
            .member("stop", true)
            .member("stop_type", is_cut_short(finished_.reason) ? "limit" : ending)
            .member("stopping_word", finished_.stop)
            .member("truncated", finished_.reason == FinishReason::context_full)
            .member("model", model_.name)
            .member("tokens_evaluated", usage.prompt_tokens)
            .member("tokens_cached", usage.cached_tokens)
            .member("tokens_predicted", usage.generated_tokens);
        write_timings(json, usage);
    }

    // A path such as "timings/prompt_n" becomes one key.
    std::string select_paths(const Json &result) const {
        const Json leaves = result.flatten();
        Json selected = Json::object();
        for (const std::string &path : paths_) {
            if (result.contains(path)) {
                selected.emplace(path, result.at(path));
            } else if (leaves.contains("/" + path)) {
                selected.emplace(path, leaves.at("/" + path));
            }
        }
        return to_text(selected);
    }

    const ServedModel &model_;
    const bool streams_;
    size_t indent_ = 0;
    std::vector<std::string> paths_; // if there are any, a whole reply has only these
    std::string content_;            // that has not been sent
    Finished finished_;
};

} // namespace

Reply apply_template(const Call &call) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    body.ignore({"n", "stream"});
    const Request request = read_chat_request(body, call.model, max_counted_tokens(call.model));
    return HttpResponse{to_text({{"prompt", request.prompt.text}})};
}

Reply infill(const Call &call) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    Request request = call.model.defaults;
    read_request(body, call.model, request);
    auto writer = std::make_unique<InfillWriter>(body, call.model);
    const Field prefix = body.require("input_prefix");
    Infill texts{.prefix = prefix.text(),
                 .suffix = body.require("input_suffix").text(),
                 .middle = body.text_or_empty("prompt")};
    if (const auto files = body.find("input_extra")) {
        for (Field &file : files->elements(max_messages)) {
            texts.other_files.push_back(
                {file.text_or_empty("filename"), file.require("text").text()});
        }
    }
    body.ignore({"t_max_predict_ms", "t_max_prompt_ms"});
    body.refuse_other_members();

    request.prompt = checked_prompt(prefix, [&] {
        return call.model.loaded.opened().infill_prompt(texts, call.model.context());
    });
    return generate_one(std::move(request), body.flag("stream"), std::move(writer));
}

namespace {

Reply tokenize_with(const Tokenizer &tokenizer, const PlainCall &call) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    body.ignore({"model"});
    const Field content = body.require("content");
    const bool adds_special = body.flag("add_special");
    const Tokenizer::EncodeOptions options{.add_bos = adds_special,
                                           .parse_special = body.flag("parse_special", true),
                                           .add_eos = adds_special};
    const bool with_pieces = body.flag("with_pieces");
    body.refuse_other_members();

    const std::vector<int32_t> ids = tokenizer.encode(content.text(), options);
    if (ids.size() > max_values) {
        content.refuse(fmt::format("has more than {} tokens; give it in parts", max_values));
    }
    HttpResponse response;
    JsonWriter json(response.body);
    json.object().array("tokens");
    for (const int32_t id : ids) {
        if (with_pieces) {
            json.object().member("id", id).member("piece", tokenizer.spelling(id)).end();
        } else {
            json.value(id);
        }
    }
    json.end_all();
    return response;
}

Reply detokenize_with(const Tokenizer &tokenizer, size_t vocabulary_size, const PlainCall &call) {
    const Json document = parse_body(call.http.body);
    Field body(document);
    body.ignore({"model"});
    const Field tokens = body.require("tokens");
    body.refuse_other_members();

    std::string content;
    for (const int32_t id : tokens.tokens(vocabulary_size)) {
        content += tokenizer.spelling(id);
    }
    return HttpResponse{to_text({{"content", content}})};
}

} // namespace

Reply tokenize(const Call &call) {
    return tokenize_with(call.model.tokenizer(), call);
}

Reply detokenize(const Call &call) {
    return detokenize_with(call.model.tokenizer(), call.model.vocabulary_size(), call);
}

Reply tokenize_for_embedder(const EmbeddingCall &call) {
    return tokenize_with(call.model.loaded.tokenizer(), call);
}

Reply detokenize_for_embedder(const EmbeddingCall &call) {
    const Tokenizer &tokenizer = call.model.loaded.tokenizer();
    return detokenize_with(tokenizer, tokenizer.size(), call);
}

} // namespace backplane::server
