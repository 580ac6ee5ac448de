// Holds many short strings in two allocations. A vocabulary and its merges hold up to half a
// million.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace backplane {

class StringList {
public:
    size_t size() const { return ends_.size(); }
    bool empty() const { return ends_.empty(); }

    std::string_view operator[](size_t index) const {
        const uint32_t begin = index == 0 ? 0 : ends_[index - 1];
        return {bytes_.data() + begin, ends_[index] - begin};
    }

    void push_back(std::string_view text) {
        if (text.size() > std::numeric_limits<uint32_t>::max() - bytes_.size()) {
            throw std::runtime_error("a list of strings exceeds the limit of 4 GiB");
        }
        bytes_ += text;
        ends_.push_back(static_cast<uint32_t>(bytes_.size()));
    }

    bool operator==(const StringList &) const = default;

private:
    std::string bytes_;
    std::vector<uint32_t> ends_;
};

} // namespace backplane
