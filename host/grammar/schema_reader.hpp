// Gives each keyword of JSON Schema its meaning, as a set of values.
#pragma once

#include "schema_document.hpp"
#include "value_sets.hpp"

namespace backplane::grammar {

// The sets that it makes refer to it, so it must last while they are in use.
class SchemaReader {
public:
    SchemaReader(std::string_view text, ValueSets &sets) : document_(text), sets_(sets) {}

    ValueSet root() { return set_of(document_.root()); }

    // Throws std::invalid_argument, which says where the keyword is.
    [[noreturn]] void refuse(const JsonValue &keyword, std::string_view problem) const;

private:
    template <class Work>
    auto within(const JsonValue &keyword, Work work);
    const JsonValue *find(const JsonValue &schema, std::string_view name,
                          JsonValue::Kind kind) const;
    uint32_t count(const JsonValue &schema, std::string_view name, uint32_t fallback) const;

    const JsonValue &target_of(const JsonValue &reference) const;
    ValueSet set_of(const JsonValue &schema);
    const Values &values_of(const JsonValue &schema) { return sets_.values(set_of(schema)); }
    Values read(const JsonValue &schema);
    Values read_types(const JsonValue &schema);
    Regex read_numbers(const JsonValue &schema, Regex numbers);
    Regex read_strings(const JsonValue &schema);
    Regex read_pattern(const JsonValue &place, const std::string &pattern);
    ArrayForm read_array(const JsonValue &schema);
    ObjectForm read_object(const JsonValue &schema);
    const JsonValue *for_the_rest(const JsonValue &schema, std::string_view name,
                                  std::string_view unevaluated) const;
    void require(ObjectForm &form, const JsonValue &names);
    Values constant(const JsonValue &value);
    Values constants(const JsonValue &list);
    Values apply(const JsonValue &schema, const JsonValue &keyword, Values own, bool goes_first);
    Values one_of(const JsonValue &list, const std::function<Values(const Values &)> &narrow);
    Values apply_dependency(const JsonValue &dependency, Values own);

    SchemaDocument document_;
    ValueSets &sets_;
    std::unordered_map<const JsonValue *, ValueSet> known_;
    std::map<std::string_view, Regex> patterns_;
    std::map<std::string_view, std::optional<Regex>> formats_;
};

} // namespace backplane::grammar
