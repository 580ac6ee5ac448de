// The routes that embed and rank texts: OpenAI's, llama-server's, Ollama's, and those that Jina,
// Cohere and Text Embeddings Inference share.
#include <atomic>
#include <charconv>
#include <chrono>
#include <numeric>

#include "base64.hpp"
#include "embedding_model.hpp"
#include "handlers.hpp"
#include "json.hpp"
#include "json_writer.hpp"

namespace backplane::server {
namespace {

constexpr size_t max_texts = 65536;

using WriteEmbeddings = std::function<void(const Embeddings &result, JsonWriter &json)>;

// A request that has been read. Its texts lie in the document.
struct EmbeddingExchange {
    explicit EmbeddingExchange(const EmbeddingCall &call)
        : model(call.model.loaded), document(parse_body(call.http.body)), body(document) {
        body.ignore({"model", "keep_alive", "user"});
    }

    // Takes one text or a list of them, where a text is a string or a list of token ids.
    void read_texts(const Field &field) {
        const Json &given = field.json();
        const bool is_list = given.is_array() && (given.empty() || !given.front().is_number());
        for (const Field &text : is_list ? field.elements(max_texts) : std::vector{field}) {
            request.texts.push_back(text.json().is_array() ? EmbeddingText(read_ids(text))
                                                           : std::string_view(text.text()));
        }
        path = field.path();
        has_list = is_list;
    }

    // Clients have several names for the choice of a prompt, and for truncation.
    void read_options(bool truncates_by_default) {
        if (const auto name = body.find("prompt_name")) {
            request.prompt_name = name->text();
        }
        if (const auto type = body.find("input_type")) {
            const size_t index =
                type->one_of({"query", "search_query", "document", "search_document", "passage"});
            request.prompt_name = model.prompts().name_of_prompt(index < 2);
        }
        request.truncates = body.flag("truncate", truncates_by_default);
        if (const auto length = body.find("truncate_prompt_tokens")) {
            if (length->integer(-1, INT32_MAX) != -1 && length->json() != model.context()) {
                length->refuse(fmt::format("must be -1, or the context of {}", model.context()),
                               "unsupported_value");
            }
            request.truncates = true;
        }
    }

    void read_dimensions() {
        if (const auto count = body.find("dimensions")) {
            request.dimensions =
                static_cast<size_t>(count->integer(1, static_cast<int64_t>(model.dimensions())));
        }
    }

    EmbeddingModel &model;
    const Json document;
    Field body;
    EmbeddingRequest request;
    std::string path; // of the texts
    bool has_list = true;

private:
    // LangChain sends the ids of OpenAI's tokenizer unless it is told not to.
    std::vector<int32_t> read_ids(const Field &field) const {
        try {
            return field.tokens(model.tokenizer().size());
        } catch (const ApiError &error) {
            throw ApiError(400,
                           fmt::format("{}; send texts, or ids of the model's own tokenizer (in "
                                       "LangChain, set check_embedding_ctx_length=False)",
                                       error.what()),
                           error.parameter(), error.code());
        }
    }
};

// The texts are tokenized and the response is written on readers' threads, never between steps.
Reply answer_later(std::shared_ptr<EmbeddingExchange> exchange, WriteEmbeddings write) {
    exchange->body.refuse_other_members();
    return Deferred{
        [exchange = std::move(exchange), write = std::move(write)](Deferred::Done done) {
            const auto has_left = std::make_shared<std::atomic<bool>>(false);
            exchange->request.is_cancelled = [has_left] { return has_left->load(); };
            const auto on_result = [write, done = std::move(done)](Embeddings result) {
                done([write, result = std::move(result)] {
                    if (result.error) {
                        std::rethrow_exception(result.error);
                    }
                    HttpResponse response;
                    JsonWriter json(response.body);
                    write(result, json);
                    json.end_all();
                    return response;
                });
            };
            try {
                exchange->model.submit(exchange->request, on_result);
            } catch (const TextTooLong &error) {
                const std::string path =
                    exchange->path + (exchange->has_list ? fmt::format("[{}]", error.index) : "");
                throw ApiError(400,
                               fmt::format(R"('{}' {} with "truncate": true)", path, error.problem),
                               path, "context_length_exceeded");
            }
            return std::function<void()>([has_left] { *has_left = true; });
        }};
}

// Each number gets the fewest digits that read back as the same float.
std::string vector_as_json(std::span<const float> vector) {
    constexpr size_t max_number_bytes = 16; // with its comma
    std::string text(2 + vector.size() * max_number_bytes, '[');
    char *end = text.data() + 1;
    for (const float number : vector) {
        end = std::to_chars(end, end + max_number_bytes, number).ptr;
        *end++ = ',';
    }
    end[-1] = ']';
    text.resize(static_cast<size_t>(end - text.data()));
    return text;
}

std::string vector_as_base64(std::span<const float> vector) {
    std::string text = "\"";
    append_base64(std::as_bytes(vector), text);
    return text += '"';
}

void write_token_usage(const Embeddings &result, JsonWriter &json) {
    json.object("usage").member("prompt_tokens", result.tokens);
    json.member("total_tokens", result.tokens).end();
}

// Reads what OpenAI's route and llama-server's have in common.
std::shared_ptr<EmbeddingExchange> read_embedding_call(const EmbeddingCall &call) {
    auto exchange = std::make_shared<EmbeddingExchange>(call);
    Field &body = exchange->body;
    const Field input = body.require(body.find("content") ? "content" : "input");
    exchange->read_texts(input);
    if (exchange->request.texts.empty()) {
        input.refuse("is empty; give it at least one text", "invalid_value");
    }
    exchange->read_options(false);
    exchange->read_dimensions();
    if (const auto normalize = body.find("normalize")) {
        exchange->request.normalizes = normalize->boolean();
    }
    if (const auto norm = body.find("embd_normalize")) {
        if (norm->json() != 2 && norm->json() != -1) {
            norm->refuse("must be 2, for the Euclidean norm, or -1 for none", "unsupported_value");
        }
        exchange->request.normalizes = norm->json() == 2;
    }
    return exchange;
}

// Ollama's clients count on truncation, unless they turn it off.
std::shared_ptr<EmbeddingExchange> read_ollama_call(const EmbeddingCall &call, const char *key) {
    auto exchange = std::make_shared<EmbeddingExchange>(call);
    exchange->body.ignore({"options"}); // which say how to load a model, and how to sample
    if (const auto input = exchange->body.find(key); input && input->json() != "") {
        exchange->read_texts(*input);
    }
    exchange->read_options(true);
    exchange->read_dimensions();
    return exchange;
}

// A document is a string, or an object with its `text`.
void read_documents(const Field &list, EmbeddingExchange &exchange) {
    for (Field document : list.elements(max_texts)) {
        const Field text = document.json().is_object() ? document.require("text") : document;
        exchange.request.texts.emplace_back(std::string_view(text.text()));
    }
    exchange.path = list.path();
}

// Says how to write the scores of a reranker.
struct RankingForm {
    std::string model;
    bool is_bare_list; // as in Text Embeddings Inference
    bool gives_logits;
    size_t top_n;
    std::vector<std::string> documents; // if they are to be returned

    void operator()(const Embeddings &result, JsonWriter &json) const {
        const std::vector<float> &logits = result.numbers;
        std::vector<size_t> order(logits.size());
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, std::greater<>(),
                                 [&](size_t index) { return logits[index]; });
        order.resize(std::min(order.size(), top_n));

        if (is_bare_list) {
            json.array();
        } else {
            json.object().member("object", "list").member("model", model);
            write_token_usage(result, json);
            json.array("results");
        }
        for (const size_t index : order) {
            json.object().member("index", index);
            json.member(is_bare_list ? "score" : "relevance_score",
                        gives_logits ? logits[index] : relevance_of(logits[index]));
            if (!documents.empty() && is_bare_list) {
                json.member("text", documents[index]);
            } else if (!documents.empty()) {
                json.object("document").member("text", documents[index]).end();
            }
            json.end();
        }
    }
};

} // namespace

Reply create_embeddings(const EmbeddingCall &call) {
    const auto exchange = read_embedding_call(call);
    const auto format = exchange->body.find("encoding_format");
    const bool is_base64 = format && format->one_of({"float", "base64"}) == 1;
    return answer_later(
        exchange, [is_base64, name = call.model.name](const Embeddings &result, JsonWriter &json) {
            json.object().member("object", "list").member("model", name);
            write_token_usage(result, json);
            json.array("data");
            for (size_t index = 0; index < result.count(); ++index) {
                const auto write = is_base64 ? vector_as_base64 : vector_as_json;
                json.object().member("object", "embedding").member("index", index);
                json.member("embedding", RawJson{write(result.row(index))}).end();
            }
        });
}

// In llama-server's form each text has a list of vectors, which pooling makes one.
Reply create_plain_embeddings(const EmbeddingCall &call) {
    const auto exchange = read_embedding_call(call);
    exchange->body.ignore({"encoding_format"});
    return answer_later(exchange, [](const Embeddings &result, JsonWriter &json) {
        json.array();
        for (size_t index = 0; index < result.count(); ++index) {
            json.object().member("index", index).array("embedding");
            json.value(RawJson{vector_as_json(result.row(index))}).end().end();
        }
    });
}

Reply rerank(const EmbeddingCall &call) {
    const auto exchange = std::make_shared<EmbeddingExchange>(call);
    Field &body = exchange->body;
    RankingForm form{.model = call.model.name,
                     .is_bare_list = body.find("texts").has_value(),
                     .gives_logits = body.flag("raw_scores"),
                     .top_n = SIZE_MAX};
    exchange->request.query = body.require("query").text();
    read_documents(body.require(form.is_bare_list ? "texts" : "documents"), *exchange);
    exchange->read_options(false);
    if (const auto instruction = body.find("instruction")) {
        exchange->request.prompt = instruction->text();
    }
    if (const auto count = body.find("top_n"); count && count->integer(0, INT32_MAX) != 0) {
        form.top_n = static_cast<size_t>(count->integer(1, INT32_MAX));
    }
    if (body.flag(form.is_bare_list ? "return_text" : "return_documents")) {
        for (const EmbeddingText &text : exchange->request.texts) {
            form.documents.emplace_back(std::get<std::string_view>(text));
        }
    }
    return answer_later(exchange, std::move(form));
}

Reply ollama_embed(const EmbeddingCall &call) {
    const auto start = std::chrono::steady_clock::now();
    const auto exchange = read_ollama_call(call, "input");
    exchange->request.normalizes = true;
    return answer_later(
        exchange, [start, name = call.model.name](const Embeddings &result, JsonWriter &json) {
            const std::chrono::nanoseconds duration = std::chrono::steady_clock::now() - start;
            json.object().member("model", name).member("total_duration", duration.count());
            json.member("load_duration", 0).member("prompt_eval_count", result.tokens);
            json.array("embeddings");
            for (size_t index = 0; index < result.count(); ++index) {
                json.value(RawJson{vector_as_json(result.row(index))});
            }
        });
}

Reply ollama_single_embedding(const EmbeddingCall &call) {
    const auto exchange = read_ollama_call(call, "prompt");
    if (const auto prompt = exchange->body.find("prompt")) {
        prompt->text(); // This route takes no list.
    }
    return answer_later(exchange, [](const Embeddings &result, JsonWriter &json) {
        json.object().member("embedding",
                             RawJson{result.count() != 0 ? vector_as_json(result.row(0)) : "[]"});
    });
}

} // namespace backplane::server
