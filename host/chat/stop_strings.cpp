#include "stop_strings.hpp"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace backplane {

StopStrings::StopStrings(const std::vector<std::string> &stops) {
    for (const std::string &stop : stops) {
        if (!stop.empty()) {
            searches_.push_back({stop});
        }
    }
}

std::string StopStrings::finish() {
    for (Search &search : searches_) {
        search.matched.clear();
        search.offsets.clear();
    }
    return std::exchange(held_, {});
}

std::string StopStrings::advance(std::string_view bytes, bool is_control_token) {
    if (has_stopped()) {
        return {};
    }
    const size_t start = released_ + held_.size();
    held_ += is_control_token ? "" : bytes;

    size_t first_whole = SIZE_MAX;
    size_t first_partial = released_ + held_.size();
    for (auto &[stop, matched, offsets] : searches_) {
        if (!is_control_token || stop.find(bytes) != std::string::npos) {
            matched += bytes;
            for (size_t i = 0; i < bytes.size(); ++i) {
                offsets.push_back(is_control_token ? start : start + i);
            }
        }
        if (const size_t found = matched.find(stop);
            found != std::string::npos && offsets[found] < first_whole) {
            first_whole = offsets[found];
            met_ = stop;
        }
        size_t unmatched = 0;
        while (!stop.starts_with(std::string_view(matched).substr(unmatched))) {
            ++unmatched;
        }
        matched.erase(0, unmatched);
        offsets.erase(offsets.begin(), offsets.begin() + static_cast<ptrdiff_t>(unmatched));
        if (!offsets.empty()) {
            first_partial = std::min(first_partial, offsets.front());
        }
    }

    std::string text = held_.substr(0, (has_stopped() ? first_whole : first_partial) - released_);
    held_.erase(0, has_stopped() ? held_.size() : text.size());
    released_ += text.size();
    return text;
}

} // namespace backplane
