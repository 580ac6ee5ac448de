// The handlers of the protocols' routes. docs/api.md describes each.
#pragma once

#include "protocol.hpp"
#include "response_store.hpp"

namespace backplane::server {

// OpenAI's completions.
Reply create_chat_completion(const Call &call);
Reply create_completion(const Call &call);

// OpenAI's Responses.
Reply create_response(const Call &call, ResponseStore &store);
Reply count_input_tokens(const Call &call, ResponseStore &store);
Reply retrieve_response(const Call &call, ResponseStore &store);
Reply delete_response(const Call &call, ResponseStore &store);

// Anthropic's Messages.
Reply create_message(const Call &call);
Reply count_message_tokens(const Call &call);
std::string anthropic_error_body(const ApiError &error);

// Ollama's API.
Reply ollama_chat(const Call &call);
Reply ollama_generate(const Call &call);
Reply ollama_list(const Call &call);
Reply ollama_show(const Call &call);
Reply ollama_api_version(const Call &call);
std::string ollama_error_body(const ApiError &error);

// The routes that llama-server adds.
Reply apply_template(const Call &call);
Reply infill(const Call &call);
Reply tokenize(const Call &call);
Reply detokenize(const Call &call);

} // namespace backplane::server
