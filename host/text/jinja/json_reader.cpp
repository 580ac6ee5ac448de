#include "json_reader.hpp"

#include <nlohmann/json.hpp>

#include "budget.hpp"

namespace backplane::jinja {
namespace {

class ValueBuilder final : public nlohmann::json::json_sax_t {
public:
    Value result() const { return open_.front().front(); }

    bool null() override { return add(nullptr); }
    bool boolean(bool value) override { return add(value); }
    bool number_integer(int64_t value) override { return add(value); }
    bool number_unsigned(uint64_t value) override {
        return value > INT64_MAX ? add(static_cast<double>(value)) : add(value);
    }
    bool number_float(double value, const std::string &) override { return add(value); }
    bool string(std::string &value) override { return add(Text(value, true)); }
    bool key(std::string &value) override { return string(value); }
    bool binary(binary_t &) override { return false; }
    bool parse_error(size_t, const std::string &, const nlohmann::json::exception &) override {
        return false;
    }

    bool start_object(size_t size) override { return start_array(size); }
    bool start_array(size_t) override {
        check_nesting(static_cast<uint32_t>(open_.size()));
        open_.emplace_back();
        return true;
    }

    bool end_array() override { return add(close()); }
    bool end_object() override {
        Values items = close();
        Entries entries;
        for (size_t index = 0; index < items.size(); index += 2) {
            entries.emplace_back(std::move(items[index]), std::move(items[index + 1]));
        }
        return add(std::move(entries));
    }

private:
    bool add(Value value) {
        spend();
        open_.back().push_back(std::move(value));
        return true;
    }

    Values close() {
        Values items = std::move(open_.back());
        open_.pop_back();
        return items;
    }

    std::vector<Values> open_{1}; // the items so far of each open list, or the keys and values
};

} // namespace

std::optional<Value> from_json(std::string_view text) {
    ValueBuilder builder;
    return nlohmann::json::sax_parse(text, &builder) ? std::optional(builder.result())
                                                     : std::nullopt;
}

} // namespace backplane::jinja
