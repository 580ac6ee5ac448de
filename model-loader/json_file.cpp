#include "json_file.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include <nlohmann/json.hpp>

#include "file.hpp"
#include "foreign_file.hpp"

namespace backplane {

using Json = nlohmann::json;

namespace {

constexpr size_t max_depth = 64;
constexpr size_t max_kept_values = size_t{1} << 22;

std::string joined(const std::string &parent, const std::string &key) {
    return parent.empty() || key.empty() ? parent + key : parent + '.' + key;
}

} // namespace

// Builds the tree from the parser's events, within the limits and less the streams.
class JsonNode::Builder final : public nlohmann::json_sax<Json> {
public:
    Builder(const std::filesystem::path &file, std::string_view text,
            const std::vector<Stream> &streams)
        : text_(text), streams_(streams) {
        root_.file_ = std::make_shared<const std::filesystem::path>(file);
    }

    const JsonNode &root() const { return root_; }

    bool null() override { return add(nullptr); }
    bool boolean(bool value) override { return add(value); }
    bool number_integer(int64_t value) override { return add(value); }
    bool number_unsigned(uint64_t value) override { return add(value); }
    bool number_float(double value, const std::string &) override { return add(value); }
    bool string(std::string &value) override { return add(value); }
    bool binary(Json::binary_t &value) override { return add(value); }
    bool start_object(size_t) override { return open(Json::object()); }
    bool start_array(size_t) override { return open(Json::array()); }
    bool end_object() override { return close(); }
    bool end_array() override { return close(); }

    bool key(std::string &name) override {
        open_.back().key = name;
        return true;
    }

    bool parse_error(size_t position, const std::string &, const Json::exception &) override {
        throw FileError(*root_.file_,
                        "not valid JSON in UTF-8, from line {} on; correct it or download it again",
                        1 + std::ranges::count(text_.substr(0, position - 1), '\n'));
    }

private:
    struct Container {
        Json value;
        std::string key; // of the member that is being parsed
        const Stream *stream = nullptr;
        JsonNode member;        // reused for each that the stream takes
        size_t kept_before = 0; // the count to go back to once a member has been taken
    };

    bool open(Json empty) {
        if (open_.size() == max_depth) {
            throw FileError(*root_.file_, "JSON nested beyond the limit of {} levels", max_depth);
        }
        Container container{.value = std::move(empty), .kept_before = kept_};
        for (const Stream &stream : streams_) {
            if (std::ranges::equal(open_, stream.path, {}, &Container::key)) {
                container.stream = &stream;
                container.member.file_ = root_.file_;
                for (const Container &outer : open_) {
                    container.member.parent_ = joined(container.member.parent_, outer.key);
                }
            }
        }
        open_.push_back(std::move(container));
        return true;
    }

    bool close() {
        Json value = std::move(open_.back().value);
        open_.pop_back();
        return add(std::move(value));
    }

    bool add(Json value) {
        if (++kept_ > max_kept_values) {
            throw FileError(*root_.file_, "JSON beyond the limit of {} values", max_kept_values);
        }
        if (open_.empty()) {
            root_.value_ = std::make_shared<const Json>(std::move(value));
        } else if (Container &parent = open_.back(); parent.stream) {
            parent.member.value_ = std::make_shared<const Json>(std::move(value));
            parent.member.key_ = parent.key;
            parent.stream->take(parent.member);
            kept_ = parent.kept_before;
        } else if (parent.value.is_object()) {
            parent.value[parent.key] = std::move(value);
        } else {
            parent.value.push_back(std::move(value));
        }
        return true;
    }

    std::string_view text_;
    const std::vector<Stream> &streams_;
    std::vector<Container> open_;
    size_t kept_ = 0;
    JsonNode root_;
};

JsonNode JsonNode::parse(const std::filesystem::path &file, std::string_view text,
                         const std::vector<Stream> &streams) {
    Builder builder(file, text, streams);
    Json::sax_parse(text, &builder);
    if (!builder.root().value_->is_object()) {
        throw builder.root().must_be("an object");
    }
    return builder.root();
}

JsonNode JsonNode::read(const std::filesystem::path &file, const std::vector<Stream> &streams) {
    const InputFile input(file);
    refuse_foreign_file(input);
    if (input.size() > max_json_bytes) {
        throw FileError(file, "JSON beyond the limit of {} MiB", max_json_bytes >> 20);
    }
    return parse(file, input.read_text(0, input.size()), streams);
}

JsonNode JsonNode::read_if_present(const std::filesystem::path &file) {
    return std::filesystem::exists(file) ? read(file) : parse(file, "{}");
}

JsonNode::operator bool() const {
    return value_ && !value_->is_null();
}

bool JsonNode::is_string() const {
    return value_ && value_->is_string();
}

bool JsonNode::is_array() const {
    return value_ && value_->is_array();
}

// JSON has one kind of number, so 768.0 counts. Every bound in use is exact as a double.
bool JsonNode::is_index_below(uint64_t count) const {
    const double number = value_ && value_->is_number() ? value_->get<double>() : -1;
    return number >= 0 && number < static_cast<double>(count) && number == std::floor(number);
}

JsonNode JsonNode::child(const Json *value, std::string key) const {
    JsonNode node;
    node.file_ = file_;
    node.value_ = {value_, value};
    node.parent_ = joined(parent_, key_);
    node.key_ = std::move(key);
    return node;
}

JsonNode JsonNode::operator[](std::string_view key) const {
    if (!*this) {
        return child(nullptr, std::string(key));
    }
    if (!value_->is_object()) {
        throw must_be("an object");
    }
    const auto found = value_->find(key);
    return child(found == value_->end() ? nullptr : &*found, std::string(key));
}

std::vector<JsonNode> JsonNode::members() const {
    std::vector<JsonNode> nodes;
    if (!*this) {
        return nodes;
    }
    if (!value_->is_structured()) {
        throw must_be("an array or an object");
    }
    nodes.reserve(value_->size());
    for (const auto &member : value_->items()) {
        nodes.push_back(child(&member.value(), member.key()));
    }
    return nodes;
}

const std::string &JsonNode::text() const {
    if (!is_string()) {
        throw must_be("a string");
    }
    return value_->get_ref<const std::string &>();
}

bool JsonNode::flag() const {
    if (!value_ || !value_->is_boolean()) {
        throw must_be("true or false");
    }
    return value_->get<bool>();
}

double JsonNode::positive_number() const {
    const double number = value_ && value_->is_number() ? value_->get<double>() : 0;
    if (number <= 0 || number > std::numeric_limits<float>::max()) {
        throw must_be("a positive number");
    }
    return number;
}

uint64_t JsonNode::integer(uint64_t lowest, uint64_t highest) const {
    if (!is_index_below(highest + 1) || is_index_below(lowest)) {
        throw must_be(fmt::format("an integer from {} to {}", lowest, highest));
    }
    return value_->get<uint64_t>();
}

std::string JsonNode::describe() const {
    const std::string name = joined(parent_, key_);
    const std::string value =
        value_ ? quoted_excerpt(is_string() ? text() : value_->dump()) : "missing";
    return fmt::format("{} is {}", name.empty() ? "the document" : quoted_excerpt(name), value);
}

FileError JsonNode::must_be(std::string_view wanted) const {
    return {*file_, "{}{}, but must be {}", describe(), is_string() ? " (a string)" : "", wanted};
}

FileError JsonNode::unsupported(std::string_view advice) const {
    return {*file_, "{}, which is not supported{}{}", describe(), advice.empty() ? "" : "; ",
            advice};
}

} // namespace backplane
