// Ends a stream of text before the first of some strings.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace backplane::server {

class StopStrings {
public:
    // None may be empty.
    explicit StopStrings(std::vector<std::string> stops) : stops_(std::move(stops)) {}

    bool has_stopped() const { return has_stopped_; }

    // Returns the text that is now sure to come before any of the strings.
    std::string push(std::string_view text) {
        if (has_stopped_) {
            return {};
        }
        std::string pending = finish().append(text);
        size_t end = pending.size();
        for (const std::string &stop : stops_) {
            end = std::min(end, pending.find(stop));
        }
        has_stopped_ = end != pending.size();
        if (!has_stopped_) {
            end = start_of_unfinished_stop(pending);
            held_ = pending.substr(end);
        }
        pending.resize(end);
        return pending;
    }

    // Returns what was held back.
    std::string finish() { return std::exchange(held_, {}); }

private:
    size_t start_of_unfinished_stop(std::string_view text) const {
        size_t start = 0;
        const auto may_follow = [&](const std::string &stop) {
            return stop.starts_with(text.substr(start));
        };
        while (start < text.size() && std::ranges::none_of(stops_, may_follow)) {
            ++start;
        }
        return start;
    }

    std::vector<std::string> stops_;
    std::string held_;
    bool has_stopped_ = false;
};

} // namespace backplane::server
