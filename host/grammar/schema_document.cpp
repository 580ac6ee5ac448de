#include "schema_document.hpp"

#include <algorithm>
#include <charconv>

#include <fmt/core.h>

#include "file_error.hpp"

namespace backplane::grammar {
namespace {

constexpr size_t max_uri_bytes = 512; // A longer id is not indexed.

// Resolves a URI that has no fragment against a base, as RFC 3986 does.
std::string absolute_uri(std::string_view base, std::string_view uri) {
    if (uri.empty() || uri.find(':') < uri.find('/')) {
        return std::string(uri.empty() ? base : uri);
    }
    const size_t slashes = base.find("//");
    const size_t root =
        slashes == std::string::npos ? 0 : std::min(base.find('/', slashes + 2), base.size());
    std::string path(uri.starts_with('/') ? "" : base.substr(root));
    path.erase(std::min(path.rfind('/') + 1, path.size()));
    for (; uri.starts_with("./") || uri.starts_with("../"); uri.remove_prefix(uri.find('/') + 1)) {
        if (uri.starts_with("../") && path.size() > 1) {
            path.erase(path.rfind('/', path.size() - 2) + 1);
        }
    }
    const bool needs_slash = root > 0 && path.empty() && !uri.starts_with('/');
    return fmt::format("{}{}{}", base.substr(0, root), needs_slash ? "/" : path, uri);
}

// Undoes the escapes of a URI, and then those of a JSON pointer.
std::string unescaped_segment(std::string_view segment) {
    std::string decoded;
    for (size_t index = 0; index < segment.size(); ++index) {
        uint8_t byte = 0;
        const char *digits = segment.data() + index + 1;
        const bool is_escape = segment[index] == '%' && index + 2 < segment.size() &&
                               std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
        decoded += is_escape ? static_cast<char>(byte) : segment[index];
        index += is_escape ? 2 : 0;
    }
    std::string name;
    for (size_t index = 0; index < decoded.size(); ++index) {
        const bool is_escape =
            decoded[index] == '~' && (decoded[index + 1] == '0' || decoded[index + 1] == '1');
        name += !is_escape ? decoded[index] : decoded[++index] == '0' ? '~' : '/';
    }
    return name;
}

const JsonValue *follow_pointer(const JsonValue *value, std::string_view pointer) {
    while (value && !pointer.empty()) {
        const size_t end = std::min(pointer.find('/', 1), pointer.size());
        const std::string name = unescaped_segment(pointer.substr(1, end - 1));
        pointer.remove_prefix(end);
        size_t index = SIZE_MAX;
        std::from_chars(name.data(), name.data() + name.size(), index);
        const bool is_element = value->is(JsonValue::Kind::array) && index < value->items.size();
        value = is_element ? &value->items[index] : value->find(name);
    }
    return value;
}

bool find_place(const JsonValue &within, const JsonValue &wanted, std::string &place) {
    for (size_t index = 0; index < within.items.size(); ++index) {
        const JsonValue &item = within.items[index];
        if (&item == &wanted || find_place(item, wanted, place)) {
            place.insert(0, within.is(JsonValue::Kind::array) ? fmt::format("/{}", index)
                                                              : "/" + printable(item.key));
            return true;
        }
    }
    return false;
}

} // namespace

SchemaDocument::SchemaDocument(std::string_view text) : root_(JsonValue::parse(text)) {
    if (const JsonValue *dialect = root_.find("$schema")) {
        const auto has = [&](std::string_view part) {
            return dialect->text.find(part) != std::string::npos;
        };
        is_old_draft_ = has("draft-0");
        has_plain_ids_ = has("draft-03") || has("draft-04");
    }
    index(root_, &by_uri_.emplace("", &root_).first->first, true);
}

// Some objects are no schemas, but map names to schemas.
void SchemaDocument::index(const JsonValue &value, const std::string *base, bool is_schema) {
    const auto text_of = [&](std::string_view key) {
        const JsonValue *found = is_schema ? value.find(key) : nullptr;
        const bool is_uri = found && found->is(JsonValue::Kind::string) &&
                            found->text.size() + base->size() <= max_uri_bytes;
        return is_uri ? std::string_view(found->text) : std::string_view();
    };
    const bool has_own_id = &value == &root_ || !is_old_draft_ || !value.find("$ref");
    std::string_view id = text_of("$id");
    id = id.empty() && (has_plain_ids_ || &value == &root_) ? text_of("id") : id;
    if (const size_t hash = std::min(id.find('#'), id.size()); !id.empty() && has_own_id) {
        if (hash > 0) {
            base = &by_uri_.emplace(absolute_uri(*base, id.substr(0, hash)), &value).first->first;
        }
        if (hash + 1 < id.size()) {
            by_uri_.emplace(*base + std::string(id.substr(hash)), &value);
        }
    }
    if (const std::string_view anchor = text_of("$anchor"); !anchor.empty()) {
        by_uri_.emplace(fmt::format("{}#{}", *base, anchor), &value);
    }
    static constexpr std::string_view maps[] = {
        "$defs",     "definitions", "dependencies", "dependentSchemas", "patternProperties",
        "properties"};
    static constexpr std::string_view data[] = {"const", "default", "enum", "examples"};
    for (const JsonValue &item : value.items) {
        if (item.key == "$ref") {
            bases_[&item] = base;
        }
        if (!is_schema || std::ranges::count(data, item.key) == 0) {
            index(item, base, !is_schema || std::ranges::count(maps, item.key) == 0);
        }
    }
}

const JsonValue *SchemaDocument::resolve(const JsonValue &reference) const {
    const std::string_view text = reference.text;
    const size_t hash = std::min(text.find('#'), text.size());
    const std::string_view fragment = text.substr(std::min(hash + 1, text.size()));
    const auto base = bases_.find(&reference);
    const std::string uri =
        absolute_uri(base == bases_.end() ? "" : *base->second, text.substr(0, hash));
    const bool is_anchor = !fragment.empty() && !fragment.starts_with('/');
    const auto found = by_uri_.find(is_anchor ? fmt::format("{}#{}", uri, fragment) : uri);
    if (found == by_uri_.end() || is_anchor) {
        return found == by_uri_.end() ? nullptr : found->second;
    }
    // Generators give inner schemas an id, and still point from the root.
    const JsonValue *target = follow_pointer(found->second, fragment);
    return target || hash > 0 ? target : follow_pointer(&root_, fragment);
}

std::string SchemaDocument::place_of(const JsonValue &value) const {
    std::string place;
    find_place(root_, value, place);
    return "#" + place;
}

} // namespace backplane::grammar
