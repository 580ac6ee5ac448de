// Draws a line on standard error that shows how far a long job is. Off a terminal it shows nothing.
#pragma once

#include <cstdint>
#include <string>

namespace backplane {

class ProgressBar {
public:
    explicit ProgressBar(std::string_view label);
    ~ProgressBar(); // erases the line
    ProgressBar(const ProgressBar &) = delete;
    ProgressBar &operator=(const ProgressBar &) = delete;

    void update(uint64_t done, uint64_t total);

private:
    std::string label_;
    bool is_visible_;
    int shown_percent_ = -1;
};

} // namespace backplane
