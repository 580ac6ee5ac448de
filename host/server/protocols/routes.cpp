#include "handlers.hpp"
#include "json.hpp"

namespace backplane::server {
namespace {

Json describe_model(const ServedModel &model) {
    return {{"id", model.name},
            {"object", "model"},
            {"created", model.start_time},
            {"owned_by", "backplane"},
            {"max_model_len", model.context()}};
}

Reply list_models(const Call &call) {
    return HttpResponse{
        to_text({{"object", "list"}, {"data", Json::array({describe_model(call.model)})}})};
}

Reply retrieve_model(const Call &call) {
    return HttpResponse{to_text(describe_model(call.model))};
}

} // namespace

std::vector<Route> protocol_routes() {
    const auto with_store = [store = std::make_shared<ResponseStore>()](auto handler) {
        return [store, handler](const Call &call) { return handler(call, *store); };
    };
    return {
        {"GET", "/v1/models", list_models},
        {"GET", "/v1/models/", retrieve_model},
        {"POST", "/v1/chat/completions", create_chat_completion},
        {"POST", "/v1/completions", create_completion},

        {"POST", "/v1/responses", with_store(create_response)},
        {"POST", "/v1/responses/input_tokens", with_store(count_input_tokens)},
        {"GET", "/v1/responses/", with_store(retrieve_response)},
        {"DELETE", "/v1/responses/", with_store(delete_response)},

        {"POST", "/v1/messages", create_message, anthropic_error_body},
        {"POST", "/v1/messages/count_tokens", count_message_tokens, anthropic_error_body},

        {"POST", "/api/chat", ollama_chat, ollama_error_body},
        {"POST", "/api/generate", ollama_generate, ollama_error_body},
        {"GET", "/api/tags", ollama_list, ollama_error_body},
        {"GET", "/api/ps", ollama_list, ollama_error_body},
        {"POST", "/api/show", ollama_show, ollama_error_body},
        {"GET", "/api/version", ollama_api_version, ollama_error_body},

        {"POST", "/apply-template", apply_template},
        {"POST", "/infill", infill},
        {"POST", "/tokenize", tokenize},
        {"POST", "/detokenize", detokenize},
    };
}

} // namespace backplane::server
