// Finds what a JSON Schema's references point to, and says where a place in it is.
#pragma once

#include <map>
#include <unordered_map>

#include "json_document.hpp"

namespace backplane::grammar {

class SchemaDocument {
public:
    explicit SchemaDocument(std::string_view text);
    SchemaDocument(const SchemaDocument &) = delete;
    SchemaDocument &operator=(const SchemaDocument &) = delete;

    const JsonValue &root() const { return root_; }

    // Up to draft 7, the keywords beside a $ref have no meaning.
    bool ignores_siblings_of_references() const { return is_old_draft_; }

    // `reference` is the string of a $ref in this document. Returns null if it points elsewhere.
    const JsonValue *resolve(const JsonValue &reference) const;

    // Returns a JSON pointer, such as "#/properties/name".
    std::string place_of(const JsonValue &value) const;

private:
    void index(const JsonValue &value, const std::string *base, bool is_schema);

    JsonValue root_;
    bool is_old_draft_ = false;
    bool has_plain_ids_ = false; // Up to draft 4, $id is spelled id.
    std::map<std::string, const JsonValue *> by_uri_;
    std::unordered_map<const JsonValue *, const std::string *> bases_; // of each $ref
};

} // namespace backplane::grammar
