// The page that Prometheus reads.
#pragma once

#include <array>
#include <atomic>

#include "request_queue.hpp"

namespace backplane::server {

// Counts durations by the bucket that they fall in.
class Histogram {
public:
    void observe(double seconds);
    std::string text(std::string_view name, std::string_view help) const;

private:
    // These upper bounds reach from a GPU's step to a long prompt on a slow processor.
    static constexpr std::array bounds = {0.0005, 0.001, 0.0025, 0.005, 0.01,  0.025,
                                          0.05,   0.1,   0.25,   0.5,   1.0,   2.5,
                                          5.0,    10.0,  25.0,   60.0,  150.0, 600.0};

    std::array<std::atomic<uint64_t>, bounds.size() + 1> counts_{};
    std::atomic<double> sum_ = 0;
};

// Any thread may use it.
class Metrics {
public:
    Histogram first_token;
    Histogram between_tokens;

    void count_response(int status);
    std::string page(const RequestQueue::Status &status) const;

private:
    mutable std::mutex mutex_;
    std::map<int, uint64_t> responses_; // by status
};

} // namespace backplane::server
