// The page that Prometheus reads.
#pragma once

#include "request_queue.hpp"

namespace backplane::server {

class Metrics {
public:
    // Any thread may call either.
    void count_response(int status);
    std::string page(const RequestQueue::Status &status) const;

private:
    mutable std::mutex mutex_;
    std::map<int, uint64_t> responses_; // by status
};

} // namespace backplane::server
