// What clients get, in OpenAI's forms.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "completion.hpp"

namespace backplane::server {

std::string error_body(const ApiError &error);

// Returns the error as a server-sent event.
std::string error_event(const ApiError &error);

// The answer to one completion request.
class Reply {
public:
    // Both must outlive it.
    Reply(const CompletionRequest &request, const ServedModel &model);

    // Returns the body for a request that does not stream.
    std::string whole(const Progress &progress) const;

    // Returns the server-sent events for this progress, which may be none.
    std::string events(const Progress &progress);

private:
    std::string document(nlohmann::json choices, const Usage *usage) const;

    const CompletionRequest &request_;
    const ServedModel &model_;
    std::string id_;
    int64_t created_;
    std::vector<bool> has_begun_; // by choice
};

} // namespace backplane::server
