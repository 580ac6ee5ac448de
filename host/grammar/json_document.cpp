#include "json_document.hpp"

#include <algorithm>
#include <numeric>

#include <nlohmann/json.hpp>

#include "file_error.hpp"
#include "limits.hpp"

namespace backplane::grammar {
namespace {

class DocumentBuilder : public nlohmann::json::json_sax_t {
public:
    JsonValue take() { return std::move(open_[0].items[0]); }

    bool null() override { return add(JsonValue::Kind::null, {}); }
    bool boolean(bool value) override {
        return add(JsonValue::Kind::boolean, value ? "true" : "false");
    }
    bool number_integer(int64_t value) override {
        return add(JsonValue::Kind::number, std::to_string(value));
    }
    bool number_unsigned(uint64_t value) override {
        return add(JsonValue::Kind::number, std::to_string(value));
    }
    bool number_float(double, const std::string &text) override {
        return add(JsonValue::Kind::number, text);
    }
    bool string(std::string &text) override { return add(JsonValue::Kind::string, text); }
    bool binary(binary_t &) override { return false; }
    bool key(std::string &text) override {
        key_ = text;
        return true;
    }
    bool start_object(size_t) override { return open(JsonValue::Kind::object); }
    bool start_array(size_t) override { return open(JsonValue::Kind::array); }
    bool end_array() override { return close(); }

    bool end_object() override {
        JsonValue &object = open_.back();
        sort_keys(object);
        std::vector<bool> is_replaced(object.items.size());
        for (size_t rank = 1; rank < object.by_key.size(); ++rank) {
            is_replaced[object.by_key[rank - 1]] =
                object.items[object.by_key[rank - 1]].key == object.items[object.by_key[rank]].key;
        }
        if (std::erase_if(object.items, [&](const JsonValue &member) {
                return bool{is_replaced[&member - object.items.data()]};
            }) > 0) {
            sort_keys(object);
        }
        return close();
    }

    bool parse_error(size_t, const std::string &, const nlohmann::json::exception &error) override {
        const std::string_view message = error.what();
        throw std::invalid_argument(fmt::format("the JSON Schema is not valid JSON: {}",
                                                printable(message.substr(message.find("] ") + 2))));
    }

private:
    static void sort_keys(JsonValue &object) {
        object.by_key.resize(object.items.size());
        std::iota(object.by_key.begin(), object.by_key.end(), 0);
        std::ranges::sort(object.by_key, [&](uint32_t a, uint32_t b) {
            return std::tie(object.items[a].key, a) < std::tie(object.items[b].key, b);
        });
    }

    bool add(JsonValue::Kind kind, std::string text) {
        open_.back().items.push_back({kind, std::exchange(key_, {}), std::move(text)});
        return true;
    }

    bool open(JsonValue::Kind kind) {
        if (open_.size() > max_nesting) {
            throw std::invalid_argument(fmt::format(
                "the JSON Schema is nested more than the limit of {} levels deep; use $ref",
                max_nesting));
        }
        open_.push_back({kind, std::exchange(key_, {})});
        return true;
    }

    bool close() {
        open_[open_.size() - 2].items.push_back(std::move(open_.back()));
        open_.pop_back();
        return true;
    }

    std::vector<JsonValue> open_ = std::vector<JsonValue>(1); // The first holds the document.
    std::string key_;
};

} // namespace

JsonValue JsonValue::parse(std::string_view text) {
    DocumentBuilder builder;
    nlohmann::json::sax_parse(text, &builder);
    return builder.take();
}

const JsonValue *JsonValue::find(std::string_view wanted) const {
    const auto key_of = [&](uint32_t index) { return std::string_view(items[index].key); };
    const auto found = std::ranges::lower_bound(by_key, wanted, {}, key_of);
    return found != by_key.end() && key_of(*found) == wanted ? &items[*found] : nullptr;
}

} // namespace backplane::grammar
