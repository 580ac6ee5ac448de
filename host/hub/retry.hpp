// When a request that failed is sent again. The numbers are huggingface_hub's.
#pragma once

#include <string>

#include "http.hpp"

namespace backplane::hub {

// Returns whether the same request may succeed later.
bool is_transient(const Response &response);

// Counts the tries of one request.
class Backoff {
public:
    // Waits for the next try and returns true. Returns false at once if the failure is final, the
    // tries are used up, or the server wants too long a wait, which is then added to the failure.
    bool wait(Response &response, const std::string &thing);

private:
    int retries_ = 0;
};

} // namespace backplane::hub
