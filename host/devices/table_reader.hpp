// Declares what the readers of ELF and PE files share.
#pragma once

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <vector>

#include <fmt/core.h>

#include "verdict.hpp"

namespace backplane {

inline constexpr const char *if_no_plugin = "install the plugin again, or remove it";

// Reads tables, and throws a Verdict for one that the file does not hold.
class TableReader {
public:
    explicit TableReader(const std::filesystem::path &path)
        : stream_(path, std::ios::binary | std::ios::ate) {
        if (!stream_) {
            throw Verdict{PluginStatus::invalid,
                          "it cannot be read: " + std::generic_category().message(errno),
                          "give this user the right to read it, or remove it"};
        }
        size_ = stream_.tellg();
        if (size_ == 0) {
            throw Verdict{PluginStatus::invalid, "the file is empty", if_no_plugin};
        }
    }

    uint64_t size() const { return size_; }

    void require(uint64_t offset, uint64_t bytes) const {
        if (offset > size_ || bytes > size_ - offset) {
            throw Verdict{PluginStatus::invalid,
                          fmt::format("it is cut off: it has {} bytes, and its headers call for {}",
                                      size_, std::max({offset + bytes, offset, bytes})),
                          "a copy or download stopped early; install the plugin again"};
        }
    }

    template <typename Element>
    std::vector<Element> table(uint64_t offset, uint64_t count) {
        require(offset, count * sizeof(Element));
        if (count * sizeof(Element) > largest_table) {
            throw Verdict{PluginStatus::invalid, "one of its tables is larger than 256 MiB",
                          if_no_plugin};
        }
        std::vector<Element> elements(count);
        stream_.seekg(static_cast<std::streamoff>(offset));
        stream_.read(reinterpret_cast<char *>(elements.data()),
                     static_cast<std::streamsize>(count * sizeof(Element)));
        return elements;
    }

private:
    static constexpr uint64_t largest_table = 256 << 20;

    std::ifstream stream_;
    uint64_t size_ = 0;
};

} // namespace backplane
