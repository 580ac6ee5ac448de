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

std::string read_document(const std::filesystem::path &file) {
    const InputFile input(file);
    refuse_foreign_file(input);
    if (input.size() > max_json_bytes) {
        throw FileError(file, "JSON beyond the limit of {} MiB", max_json_bytes >> 20);
    }
    return input.read_text(0, input.size());
}

// JSON has no spelling for these numbers. Python writes the bare word, and transformers 5 writes
// {"__float__": "WORD"}.
constexpr std::string_view float_tag = "__float__";
constexpr std::pair<std::string_view, double> special_floats[] = {
    {"Infinity", std::numeric_limits<double>::infinity()},
    {"-Infinity", -std::numeric_limits<double>::infinity()},
    {"NaN", std::numeric_limits<double>::quiet_NaN()},
};

// Respells the bare words as transformers 5 does, which the parser accepts.
std::string with_tagged_floats(std::string_view text) {
    std::string result;
    for (bool is_in_string = false; !text.empty();) {
        const auto *special = std::ranges::find_if(special_floats, [&](const auto &known) {
            return !is_in_string && text.starts_with(known.first);
        });
        if (special != std::end(special_floats)) {
            result += fmt::format(R"({{"{}":"{}"}})", float_tag, special->first);
            text.remove_prefix(special->first.size());
            continue;
        }
        const std::string_view next = text.substr(0, text.front() == '\\' ? 2 : 1);
        is_in_string ^= next == "\"";
        result += next;
        text.remove_prefix(next.size());
    }
    return result;
}

Json without_float_tag(Json value) {
    if (value.size() == 1 && value.contains(float_tag)) {
        for (const auto &[word, number] : special_floats) {
            if (value.front() == word) {
                return number;
            }
        }
    }
    return value;
}

std::string spelling_of(const Json &value) {
    const bool is_special = value.is_number_float() && !std::isfinite(value.get<double>());
    return is_special ? fmt::format("{}", value.get<double>()) : value.dump();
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
        return add(without_float_tag(std::move(value)));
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
    return parse(file, read_document(file), streams);
}

JsonNode JsonNode::read(const std::filesystem::path &file) {
    return parse(file, with_tagged_floats(read_document(file)));
}

JsonNode JsonNode::read_if_present(const std::filesystem::path &file) {
    return std::filesystem::exists(file) ? read(file) : parse(file, "{}");
}

std::vector<JsonNode> JsonNode::read_list(const std::filesystem::path &file) {
    const std::string text = read_document(file);
    const std::vector<Stream> no_streams;
    Builder builder(file, text, no_streams);
    Json::sax_parse(text, &builder);
    if (!builder.root().is_array()) {
        throw builder.root().must_be("a list");
    }
    return builder.root().members();
}

JsonNode::operator bool() const {
    return value_ && !value_->is_null();
}

bool JsonNode::is_null() const {
    return value_ && value_->is_null();
}

bool JsonNode::is_object() const {
    return value_ && value_->is_object();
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
    if (std::isnan(number) || number <= 0 || number > std::numeric_limits<float>::max()) {
        throw must_be("a positive number");
    }
    return number;
}

double JsonNode::number(double lowest, double highest) const {
    const double given = value_ && value_->is_number() ? value_->get<double>() : std::nan("");
    if (std::isnan(given) || given < lowest || given > highest) {
        throw must_be(fmt::format("a number from {} to {}", lowest, highest));
    }
    return given;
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
        value_ ? quoted_excerpt(is_string() ? text() : spelling_of(*value_)) : "missing";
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
