// The only file that includes toml++, which is slow to compile.
//
// toml++ drops comments, so a change is made to the text, at the places that the parser reports. It
// counts only if the new text, parsed again, differs from the old in that one setting.
#include "settings_file.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <map>
#include <memory>
#include <sstream>
#include <system_error>

#include <fmt/format.h>
#include <toml++/toml.h>

#include "setting_places.hpp"
#include "setting_table.hpp"
#include "words.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

constexpr size_t npos = std::string::npos;
constexpr size_t max_bytes = size_t{1} << 20;
constexpr std::string_view utf8_mark = "\xEF\xBB\xBF";

// toml++ limits the nesting of values, but not of keys, and frees its tables by recursion.
constexpr ptrdiff_t max_dots_in_a_line = 1000;

// What PowerShell writes, and Notepad calls Unicode.
std::string from_utf16(std::string_view bytes, const fs::path &path) {
    const size_t high = bytes[0] == '\xFF' ? 1 : 0;
    std::u16string units;
    for (size_t i = 2; i + 1 < bytes.size(); i += 2) {
        units += static_cast<char16_t>(static_cast<uint8_t>(bytes[i + high]) << 8 |
                                       static_cast<uint8_t>(bytes[i + 1 - high]));
    }
    try {
        const std::u8string text = fs::path(units).u8string();
        return {text.begin(), text.end()};
    } catch (const fs::filesystem_error &) {
        throw std::runtime_error(path.string() + " is not valid UTF-16; save it as UTF-8");
    }
}

toml::table parse(std::string_view text, const fs::path &path) {
    for (const std::string &line : split_list(text, '\n')) {
        if (std::ranges::count(line, '.') > max_dots_in_a_line) {
            throw std::runtime_error(
                fmt::format("{} has a line with more than the limit of {} dots", path.string(),
                            max_dots_in_a_line));
        }
    }
    try {
        return toml::parse(text);
    } catch (const toml::parse_error &error) {
        const std::string_view cause = error.description();
        const char *fix = cause.find("utf-8") != npos ? "; save the file as UTF-8"
                          : cause.find("while parsing value") != npos
                              ? "; text needs quotes around it"
                              : "";
        throw std::runtime_error(
            fmt::format("{}:{}: {}{}", path.string(), error.source().begin.line, cause, fix));
    }
}

std::string text_of(const toml::node &node) {
    if (const auto *text = node.as_string()) {
        return text->get();
    }
    if (const auto *integer = node.as_integer()) {
        return std::to_string(integer->get());
    }
    if (const auto *number = node.as_floating_point()) {
        return fmt::to_string(number->get());
    }
    std::ostringstream text;
    text << toml::toml_formatter(node);
    return text.str();
}

// Every value and every table, by its whole key.
using Nodes = std::map<std::string, const toml::node *>;

Nodes nodes_of(const toml::table &table, const std::string &prefix = "") {
    Nodes nodes;
    for (const auto &[name, node] : table) {
        const std::string key = prefix + std::string(name.str());
        nodes[key] = &node;
        if (node.is_table()) {
            nodes.merge(nodes_of(*node.as_table(), key + "."));
        }
    }
    return nodes;
}

using Values = std::map<std::string, std::string>;

Values values_of(const toml::table &table) {
    Values values;
    for (const auto &[key, node] : nodes_of(table)) {
        if (!node->is_table()) {
            values[key] = text_of(*node);
        }
    }
    return values;
}

// The text of a file, with what the parser made of it.
class Document {
public:
    Document(std::string text, fs::path path)
        : text_(std::move(text)), path_(std::move(path)), table_(parse(text_, path_)),
          nodes_(nodes_of(table_)), start_(text_.starts_with(utf8_mark) ? utf8_mark.size() : 0),
          newline_(text_.find("\r\n") == npos ? "\n" : "\r\n") {}

    std::string with(const std::string &key, const std::string &value) const {
        Values wanted = values_of(table_);
        wanted[key] = text_of(*parse("value = " + value, key).get("value"));
        const toml::node *node = find_value(key);
        return choose(node ? std::vector{spliced(begin_of(*node), end_of(*node), value)}
                           : additions(key, value),
                      wanted, key);
    }

    std::string without(const std::string &key) const {
        const toml::node *node = find_value(key);
        if (!node) {
            return text_;
        }
        Values wanted = values_of(table_);
        wanted.erase(key);
        return choose(removals(*node), wanted, key);
    }

private:
    const toml::node *find_value(const std::string &key) const {
        const auto found = nodes_.find(key);
        return found == nodes_.end() || found->second->is_table() ? nullptr : found->second;
    }

    // The parser counts characters, not bytes.
    size_t offset_of(toml::source_position position) const {
        size_t offset = start_;
        for (uint32_t line = 1; line < position.line; ++line) {
            offset = next_line(offset);
        }
        for (uint32_t column = 1; column < position.column && offset < text_.size(); ++column) {
            do {
                ++offset;
            } while ((text_[offset] & 0xC0) == 0x80);
        }
        return offset;
    }

    size_t begin_of(const toml::node &node) const { return offset_of(node.source().begin); }
    size_t end_of(const toml::node &node) const { return offset_of(node.source().end); }

    size_t next_line(size_t offset) const {
        return std::min(text_.find('\n', offset), text_.size() - 1) + 1;
    }

    size_t line_of(size_t offset) const {
        return offset == 0 ? start_ : std::max(text_.rfind('\n', offset - 1) + 1, start_);
    }

    // Past the end, that is a NUL.
    size_t after_blanks(size_t offset) const {
        return std::min(text_.find_first_not_of(" \t", offset), text_.size());
    }

    std::string spliced(size_t begin, size_t end, const std::string &part) const {
        return text_.substr(0, begin) + part + text_.substr(end);
    }

    std::string with_line(size_t offset, const std::string &line) const {
        const bool lacks_newline = offset > start_ && text_[offset - 1] != '\n';
        return spliced(offset, offset, (lacks_newline ? newline_ : "") + line + newline_);
    }

    // Where keys of no table end: at the first heading, less the comment that leads up to it.
    size_t end_of_root() const {
        size_t end = start_;
        for (size_t line = start_; line < text_.size(); line = next_line(line)) {
            const char first = text_[after_blanks(line)];
            if (first == '[') {
                return end;
            }
            end = first == '#' ? end : next_line(line);
        }
        return text_.size();
    }

    // The texts that may add the key, the most natural first.
    std::vector<std::string> additions(const std::string &key, const std::string &value) const {
        std::vector<std::string> texts;
        for (size_t dot = key.rfind('.'); dot != npos; dot = key.substr(0, dot).rfind('.')) {
            const auto table = nodes_.find(key.substr(0, dot));
            if (table != nodes_.end() && table->second->is_table()) {
                const std::string pair = key.substr(dot + 1) + " = " + value;
                const size_t begin = begin_of(*table->second);
                if (text_[begin] == '{') {
                    const char *comma = table->second->as_table()->empty() ? "" : ",";
                    texts.push_back(spliced(begin + 1, begin + 1, " " + pair + comma));
                } else {
                    texts.push_back(with_line(next_line(begin), pair));
                }
            }
        }
        if (const size_t dot = key.rfind('.'); dot != npos) {
            texts.push_back(
                with_line(text_.size(),
                          fmt::format("{}[{}]{}{} = {}", text_.size() > start_ ? newline_ : "",
                                      key.substr(0, dot), newline_, key.substr(dot + 1), value)));
        }
        texts.push_back(with_line(end_of_root(), key + " = " + value));
        texts.push_back(with_line(start_, key + " = " + value));
        return texts;
    }

    std::vector<std::string> removals(const toml::node &node) const {
        const size_t begin = begin_of(node);
        const size_t line = line_of(begin);
        const size_t rest = after_blanks(end_of(node));
        if (text_[rest] == '#') {
            return {spliced(after_blanks(line), rest, "")};
        }
        if (text_[rest] != ',' && text_[rest] != '}') {
            return {spliced(line, next_line(rest), "")};
        }
        // In an inline table, one of the commas around the pair goes with it.
        const size_t before = text_.find_last_of("{,", begin);
        return {text_[rest] == ',' ? spliced(before + 1, rest + 1, "")
                                   : spliced(before + (text_[before] == '{' ? 1 : 0), rest, " ")};
    }

    std::string choose(const std::vector<std::string> &texts, const Values &wanted,
                       const std::string &key) const {
        for (const std::string &text : texts) {
            try {
                if (values_of(toml::parse(text)) == wanted) {
                    return text;
                }
            } catch (const toml::parse_error &) {
                continue; // TOML lets a table be opened only once
            }
        }
        throw std::runtime_error(
            fmt::format("cannot change {} in {} without changing another setting; edit the file",
                        key, path_.string()));
    }

    std::string text_;
    fs::path path_;
    toml::table table_;
    Nodes nodes_;
    size_t start_;
    std::string newline_;
};

std::string quoted(const std::string &text) {
    std::ostringstream stream;
    stream << toml::toml_formatter(toml::value(text), toml::format_flags::allow_unicode_strings);
    return stream.str();
}

} // namespace

std::string read_settings_text(const fs::path &path) {
    const auto close = [](FILE *file) { std::fclose(file); };
    const std::unique_ptr<FILE, decltype(close)> file(open_settings_file(path));
    std::string bytes;
    for (int byte = 0;
         file && bytes.size() <= max_bytes && (byte = std::getc(file.get())) != EOF;) {
        bytes += static_cast<char>(byte);
    }
    if (!file || std::ferror(file.get())) {
        throw std::system_error(errno == ENOTDIR ? ENOENT : errno, std::generic_category(),
                                "cannot read " + path.string());
    }
    if (bytes.size() > max_bytes) {
        throw std::runtime_error(fmt::format("{} exceeds the limit of {} MiB for settings",
                                             path.string(), max_bytes >> 20));
    }
    const bool is_utf16 = bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF");
    return is_utf16 ? from_utf16(bytes, path) : bytes;
}

std::vector<FileSetting> parse_settings(std::string_view text, const fs::path &path) {
    const toml::table table = parse(text, path);
    std::vector<FileSetting> settings;
    for (const auto &[key, node] : nodes_of(table)) {
        if (node->is_table()) {
            continue;
        }
        settings.push_back({key, text_of(*node), std::nullopt, node->source().begin.line});
        if (const toml::array *array = node->as_array()) {
            std::transform(array->begin(), array->end(),
                           std::back_inserter(settings.back().entries.emplace()), text_of);
        }
    }
    return settings;
}

std::string with_setting(std::string text, const fs::path &path, const std::string &key,
                         const std::string &value) {
    return Document(std::move(text), path).with(key, value);
}

std::string without_setting(std::string text, const fs::path &path, const std::string &key) {
    return Document(std::move(text), path).without(key);
}

std::string toml_value(const SettingDefinition *definition, const std::string &text) {
    const SettingType type = definition ? definition->type : SettingType::text;
    if (const char separator = list_separator(type)) {
        std::vector<std::string> entries = split_list(text, separator);
        std::ranges::transform(entries, entries.begin(), quoted);
        return fmt::format("[{}]", fmt::join(entries, ", "));
    }
    if (type == SettingType::seconds) {
        return fmt::to_string(parse_seconds(text).value());
    }
    const auto count = parse_count(text);
    if (type == SettingType::count) {
        return std::to_string(count.value());
    }
    const bool is_bare =
        text == "true" || text == "false" || (count && std::to_string(*count) == text);
    return type == SettingType::boolean || (!definition && is_bare) ? text : quoted(text);
}

} // namespace backplane
