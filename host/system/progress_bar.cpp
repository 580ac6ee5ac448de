#include "progress_bar.hpp"

#include <algorithm>
#include <cstdio>

#include <fmt/core.h>

#include "console.hpp"
#include "log.hpp"

namespace backplane {

ProgressBar::ProgressBar(std::string_view label)
    : label_(escape_controls(label)), is_visible_(!has_log_sink() && is_terminal(stderr)) {}

ProgressBar::~ProgressBar() {
    if (shown_percent_ >= 0) {
        std::fputs("\r\033[K", stderr);
    }
}

void ProgressBar::update(uint64_t done, uint64_t total) {
    if (!is_visible_ || total == 0) {
        return;
    }
    const auto percent = static_cast<int>(std::min(done, total) * 100 / total);
    if (percent != shown_percent_) {
        shown_percent_ = percent;
        // 80 columns at most, since a line that wraps cannot be drawn over.
        const std::string line =
            fmt::format("\r[{:<25}] {:3}% {:.46}", std::string(percent / 4, '#'), percent, label_);
        std::fputs(line.c_str(), stderr);
    }
}

} // namespace backplane
