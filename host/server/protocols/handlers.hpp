// The handlers of the protocols' routes. docs/api.md describes each.
#pragma once

#include <ctime>

#include "protocol.hpp"
#include "response_store.hpp"

namespace backplane::server {

// Returns the time as Ollama writes it.
std::string iso_time(std::time_t seconds);

// The lists of models.
HttpResponse list_models(const PlainCall &call);
HttpResponse list_adapters(const PlainCall &call);
HttpResponse retrieve_model(const PlainCall &call);
HttpResponse ollama_list(const PlainCall &call);
HttpResponse ollama_list_loaded(const PlainCall &call);
HttpResponse ollama_show(const PlainCall &call);

// OpenAI's completions.
Reply create_chat_completion(const Call &call);
Reply create_completion(const Call &call);

// OpenAI's Responses.
Reply create_response(const Call &call, ResponseStore &store);
Reply count_input_tokens(const Call &call, ResponseStore &store);
HttpResponse retrieve_response(const PlainCall &call, ResponseStore &store);
HttpResponse delete_response(const PlainCall &call, ResponseStore &store);

// Anthropic's Messages.
Reply create_message(const Call &call);
Reply count_message_tokens(const Call &call);
std::string anthropic_error_body(const ApiError &error);

// Ollama's API.
Reply ollama_chat(const Call &call);
Reply ollama_generate(const Call &call);
std::optional<HttpResponse> ollama_unload(const PlainCall &call);
HttpResponse ollama_api_version(const PlainCall &call);
std::string ollama_error_body(const ApiError &error);

// The routes that llama-server adds.
Reply apply_template(const Call &call);
Reply infill(const Call &call);
Reply tokenize(const Call &call);
Reply detokenize(const Call &call);
Reply tokenize_for_embedder(const EmbeddingCall &call);
Reply detokenize_for_embedder(const EmbeddingCall &call);

// The routes that embed and rank, which docs/embeddings.md describes.
Reply create_embeddings(const EmbeddingCall &call);
Reply create_plain_embeddings(const EmbeddingCall &call);
Reply rerank(const EmbeddingCall &call);
Reply ollama_embed(const EmbeddingCall &call);
Reply ollama_single_embedding(const EmbeddingCall &call);

} // namespace backplane::server
