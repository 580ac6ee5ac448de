// What clients get, in OpenAI's forms.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "completion.hpp"

namespace backplane::server {

std::string error_body(const ApiError &error);

// As a server-sent event.
std::string error_event(const ApiError &error);

// The answer to one completion request.
class Reply {
public:
    // The request must outlive it.
    Reply(const CompletionRequest &request, std::string model_name);

    // Of a request that does not stream.
    std::string whole(const Progress &progress) const;

    // Server-sent events, which may be none.
    std::string events(const Progress &progress);

private:
    std::string document(nlohmann::json choices, const Usage *usage) const;

    const CompletionRequest &request_;
    std::string model_name_;
    std::string id_;
    int64_t created_;
    std::vector<bool> has_begun_; // by choice
};

} // namespace backplane::server
