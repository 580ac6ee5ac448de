// Reads a model's JSON files so that every complaint names the file and the field.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "file_error.hpp"

namespace backplane {

constexpr uint64_t max_json_bytes = uint64_t{128} << 20;

// Stands for a place in a document. What is missing or null is absent, and so is all below it.
class JsonNode {
public:
    // Hands over the members of one large container as they are parsed, and keeps them out of the
    // tree, where a vocabulary would take several times its size.
    struct Stream {
        std::vector<std::string_view> path;
        std::function<void(const JsonNode &member)> take;
    };

    static JsonNode parse(const std::filesystem::path &file, std::string_view text,
                          const std::vector<Stream> &streams = {});
    static JsonNode read(const std::filesystem::path &file, const std::vector<Stream> &streams);

    // These are for the files that Python writes, where a number may be Infinity, -Infinity or NaN.
    static JsonNode read(const std::filesystem::path &file);
    static JsonNode read_if_present(const std::filesystem::path &file);

    // Those documents are objects. This returns the members of one that is an array.
    static std::vector<JsonNode> read_list(const std::filesystem::path &file);

    explicit operator bool() const;
    bool is_null() const; // The file says null, which to Python differs from saying nothing.
    bool is_string() const;
    bool is_object() const;
    bool is_array() const;
    bool is_index_below(uint64_t count) const;

    JsonNode operator[](std::string_view key) const;
    std::vector<JsonNode> members() const; // of an array, or of an object by key; none if absent
    const std::string &key() const { return key_; }

    // These throw for an absent value or one of another kind.
    const std::string &text() const;
    bool flag() const;
    double positive_number() const;
    double number(double lowest, double highest) const;
    uint64_t integer(uint64_t lowest, uint64_t highest) const;
    uint32_t size() const { return static_cast<uint32_t>(integer(1, max_size)); }
    uint32_t token_id() const { return static_cast<uint32_t>(integer(0, max_size)); }

    std::string text_or(std::string_view fallback) const {
        return *this ? text() : std::string(fallback);
    }
    bool flag_or(bool fallback) const { return *this ? flag() : fallback; }
    double positive_number_or(double fallback) const {
        return *this ? positive_number() : fallback;
    }
    uint32_t size_or(uint32_t fallback) const { return *this ? size() : fallback; }

    // Refuses a switch that is set to anything but its default.
    void require_default(bool usual) const {
        if (flag_or(usual) != usual) {
            throw unsupported();
        }
    }

    FileError must_be(std::string_view wanted) const;
    FileError unsupported(std::string_view advice = {}) const;

private:
    class Builder;

    // This lies above any width, count of layers, context length or vocabulary.
    static constexpr uint64_t max_size = 1 << 24;

    JsonNode child(const nlohmann::json *value, std::string key) const;
    std::string describe() const;

    std::shared_ptr<const std::filesystem::path> file_;
    std::shared_ptr<const nlohmann::json> value_; // shares in the whole tree; may be null
    std::string parent_;                          // "model.vocab"
    std::string key_;
};

} // namespace backplane
