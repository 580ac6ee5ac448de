#include "handlers.hpp"

namespace backplane::server {
namespace {

Route plain_route(std::string_view method, std::string_view path, decltype(Route::answer) answer,
                  decltype(Route::write_error) write_error = error_body) {
    return {
        .method = method, .path = path, .write_error = write_error, .answer = std::move(answer)};
}

Route embedding_route(std::string_view path, decltype(Route::embed) embed,
                      decltype(Route::write_error) write_error = error_body) {
    return {.method = "POST", .path = path, .write_error = write_error, .embed = std::move(embed)};
}

} // namespace

std::vector<Route> protocol_routes() {
    const auto with_store = [store = std::make_shared<ResponseStore>()](auto handler) {
        return [store, handler](const auto &call) { return handler(call, *store); };
    };
    return {
        plain_route("GET", "/v1/models", list_models),
        plain_route("GET", "/models", list_models),
        plain_route("GET", "/v1/models/", retrieve_model),
        {"POST", "/v1/chat/completions", create_chat_completion},
        {"POST", "/v1/completions", create_completion},

        {"POST", "/v1/responses", with_store(create_response)},
        {"POST", "/v1/responses/input_tokens", with_store(count_input_tokens)},
        plain_route("GET", "/v1/responses/", with_store(retrieve_response)),
        plain_route("DELETE", "/v1/responses/", with_store(delete_response)),

        {"POST", "/v1/messages", create_message, anthropic_error_body},
        {"POST", "/v1/messages/count_tokens", count_message_tokens, anthropic_error_body},

        {"POST", "/api/chat", ollama_chat, ollama_error_body, {}, ollama_unload},
        {"POST", "/api/generate", ollama_generate, ollama_error_body, {}, ollama_unload},
        plain_route("GET", "/api/tags", ollama_list, ollama_error_body),
        plain_route("GET", "/api/ps", ollama_list_loaded, ollama_error_body),
        plain_route("POST", "/api/show", ollama_show, ollama_error_body),
        plain_route("GET", "/api/version", ollama_api_version, ollama_error_body),

        plain_route("GET", "/lora-adapters", list_adapters),
        {"POST", "/apply-template", apply_template},
        {"POST", "/infill", infill},
        {"POST", "/tokenize", tokenize, error_body, tokenize_for_embedder},
        {"POST", "/detokenize", detokenize, error_body, detokenize_for_embedder},

        embedding_route("/v1/embeddings", create_embeddings),
        embedding_route("/embeddings", create_plain_embeddings),
        embedding_route("/embedding", create_plain_embeddings),
        embedding_route("/api/embed", ollama_embed, ollama_error_body),
        embedding_route("/api/embeddings", ollama_single_embedding, ollama_error_body),
        embedding_route("/v1/rerank", rerank),
        embedding_route("/v2/rerank", rerank),
        embedding_route("/rerank", rerank),
        embedding_route("/v1/reranking", rerank),
        embedding_route("/reranking", rerank),
    };
}

} // namespace backplane::server
