#include "schema_reader.hpp"

#include <charconv>
#include <cmath>
#include <utility>

#include "file_error.hpp"
#include "json_formats.hpp"
#include "regex_parser.hpp"

namespace backplane::grammar {
namespace {

using JsonKind = JsonValue::Kind;

// These combine other schemas with the one in which they stand.
constexpr std::string_view applicators[] = {
    "$ref", "allOf", "anyOf", "dependencies", "dependentRequired", "dependentSchemas",
    "if",   "not",   "oneOf"};

constexpr std::string_view unsupported_keywords[] = {"$dynamicRef", "$recursiveRef", "disallow",
                                                     "divisibleBy", "extends"};

// A schema that has nothing but these and a $ref is the schema that it points to.
constexpr std::string_view annotations[] = {"$comment", "default", "description", "examples",
                                            "title"};

bool is_among(std::string_view name, std::span<const std::string_view> names) {
    return std::ranges::count(names, name) > 0;
}

// Its message already says where in the schema the problem is.
struct PlacedError : std::invalid_argument {
    using std::invalid_argument::invalid_argument;
};

} // namespace

void SchemaReader::refuse(const JsonValue &keyword, std::string_view problem) const {
    throw PlacedError(
        fmt::format("the JSON Schema, at {}: {}", document_.place_of(keyword), problem));
}

template <class Work>
auto SchemaReader::within(const JsonValue &keyword, Work work) {
    try {
        return work();
    } catch (const PlacedError &) {
        throw;
    } catch (const std::invalid_argument &error) {
        refuse(keyword, error.what());
    }
}

// A keyword that is null counts as absent.
const JsonValue *SchemaReader::find(const JsonValue &schema, std::string_view name,
                                    JsonKind kind) const {
    static constexpr std::string_view kinds[] = {"null",     "true or false", "a number",
                                                 "a string", "an array",      "an object"};
    const JsonValue *keyword = schema.find(name);
    if (!keyword || keyword->is(JsonKind::null)) {
        return nullptr;
    }
    if (!keyword->is(kind)) {
        refuse(*keyword, fmt::format("it must be {}", kinds[static_cast<size_t>(kind)]));
    }
    return keyword;
}

uint32_t SchemaReader::count(const JsonValue &schema, std::string_view name,
                             uint32_t fallback) const {
    const JsonValue *keyword = find(schema, name, JsonKind::number);
    if (!keyword) {
        return fallback;
    }
    double value = 0;
    std::from_chars(keyword->text.data(), keyword->text.data() + keyword->text.size(), value);
    if (value < 0 || value != std::floor(value)) {
        refuse(*keyword, "it must be a whole number that is not negative");
    }
    return static_cast<uint32_t>(std::min<double>(value, INT32_MAX)); // No answer is that long.
}

const JsonValue &SchemaReader::target_of(const JsonValue &reference) const {
    const JsonValue *target = document_.resolve(reference);
    if (!target) {
        refuse(reference, fmt::format("{} is not in this schema, and nothing is fetched; copy it "
                                      "into $defs",
                                      quoted_excerpt(reference.text)));
    }
    return *target;
}

ValueSet SchemaReader::set_of(const JsonValue &schema) {
    const auto is_significant = [](const JsonValue &keyword) {
        return !is_among(keyword.key, annotations);
    };
    const JsonValue *target = &schema;
    for (size_t hops = 0; const JsonValue *reference = find(*target, "$ref", JsonKind::string);) {
        sets_.spelling().budget().spend(8 + target->items.size() + reference->text.size() / 8);
        if (!document_.ignores_siblings_of_references() &&
            std::ranges::count_if(target->items, is_significant) > 1) {
            break;
        }
        if (++hops > max_nesting) {
            refuse(*reference, "it leads only to further references; point it at a schema");
        }
        target = &target_of(*reference);
    }
    if (target->is(JsonKind::boolean)) {
        return target->is_true() ? any_value : no_value;
    }
    if (!target->is(JsonKind::object)) {
        refuse(*target, "a schema must be an object, true or false");
    }
    if (std::ranges::none_of(target->items, is_significant)) {
        return any_value;
    }
    const auto [known, is_new] = known_.try_emplace(target);
    if (is_new) {
        known->second = sets_.deferred(
            [this, target] { return within(*target, [&] { return read(*target); }); });
    }
    return known->second;
}

Values SchemaReader::read(const JsonValue &schema) {
    sets_.spelling().budget().spend(32 + schema.items.size());
    Values values = read_types(schema);
    if (values.numbers != nothing) {
        values.numbers = read_numbers(schema, values.numbers);
    }
    if (values.strings != nothing) {
        values.strings = read_strings(schema);
    }
    if (!values.arrays.empty()) {
        values.arrays = {read_array(schema)};
    }
    if (!values.objects.empty()) {
        values.objects = {read_object(schema)};
    }
    if (const JsonValue *list = find(schema, "enum", JsonKind::array)) {
        values = sets_.intersect(constants(*list), values);
    }
    if (const JsonValue *value = schema.find("const")) {
        values = sets_.intersect(constant(*value), values);
    }

    // Properties come in the order in which the schema has them, also through its applicators.
    const JsonValue *properties = schema.find("properties");
    const size_t earlier = properties ? properties - schema.items.data() : 0;
    for (size_t turn = 0; turn < schema.items.size(); ++turn) {
        const JsonValue &keyword = schema.items[turn < earlier ? earlier - 1 - turn : turn];
        if (is_among(keyword.key, unsupported_keywords)) {
            refuse(keyword, "this keyword cannot be enforced; remove it");
        }
        if (is_among(keyword.key, applicators) && !keyword.is(JsonKind::null)) {
            values = within(
                keyword, [&] { return apply(schema, keyword, std::move(values), turn < earlier); });
        }
    }
    return values;
}

Values SchemaReader::read_types(const JsonValue &schema) {
    const JsonValue *keyword = schema.find("type");
    if (!keyword || keyword->is(JsonKind::null)) {
        return sets_.values(any_value);
    }
    Values values;
    for (const JsonValue &type :
         keyword->is(JsonKind::array) ? std::span(keyword->items) : std::span(keyword, 1)) {
        if (type.text == "null") {
            values.literals |= Values::null;
        } else if (type.text == "boolean") {
            values.literals |= Values::false_value | Values::true_value;
        } else if (type.text == "number") {
            values.numbers = sets_.numbers().all();
        } else if (type.text == "integer") {
            values.numbers =
                values.numbers == nothing ? sets_.numbers().integers() : values.numbers;
        } else if (type.text == "string") {
            values.strings = sets_.spelling().any_text();
        } else if (type.text == "array") {
            values.arrays.resize(1);
        } else if (type.text == "object") {
            values.objects.resize(1);
        } else {
            refuse(type,
                   fmt::format("{} is no type; those known are null, boolean, integer, number, "
                               "string, array and object",
                               quoted_excerpt(type.text)));
        }
    }
    return values;
}

Regex SchemaReader::read_numbers(const JsonValue &schema, Regex numbers) {
    JsonNumbers &sets = sets_.numbers();
    const auto bound = [&](std::string_view name, std::string_view exclusive_name, auto beyond) {
        // In draft 4 the exclusive keyword is a switch for the other.
        const JsonValue *exclusive = schema.find(exclusive_name);
        const bool is_switch = exclusive && exclusive->is(JsonKind::boolean);
        if (const JsonValue *limit = find(schema, name, JsonKind::number)) {
            numbers = sets.intersect(
                numbers, (sets.*beyond)(limit->text, is_switch && exclusive->is_true()));
        }
        if (!is_switch && find(schema, exclusive_name, JsonKind::number)) {
            numbers = sets.intersect(numbers, (sets.*beyond)(exclusive->text, true));
        }
    };
    bound("minimum", "exclusiveMinimum", &JsonNumbers::at_least);
    bound("maximum", "exclusiveMaximum", &JsonNumbers::at_most);
    if (const JsonValue *step = find(schema, "multipleOf", JsonKind::number)) {
        const auto multiples = sets.multiples_of(step->text);
        if (!multiples) {
            refuse(*step, "it must be positive, and have no more than 9 digits");
        }
        numbers = within(*step, [&] { return sets.intersect(numbers, *multiples); });
    }
    return numbers;
}

Regex SchemaReader::read_pattern(const JsonValue &place, const std::string &pattern) {
    const auto [known, is_new] = patterns_.try_emplace(pattern);
    if (is_new) {
        known->second = within(place, [&] {
            return parse_regex(pattern, sets_.spelling(), {.is_schema_pattern = true});
        });
    }
    return known->second;
}

Regex SchemaReader::read_strings(const JsonValue &schema) {
    Spelling &spelling = sets_.spelling();
    Regex strings = spelling.any_text();
    if (const JsonValue *pattern = find(schema, "pattern", JsonKind::string)) {
        strings = read_pattern(*pattern, pattern->text);
    }
    if (const JsonValue *format = find(schema, "format", JsonKind::string)) {
        const auto [known, is_new] = formats_.try_emplace(format->text);
        if (is_new) {
            known->second = strings_of_format(format->text, spelling);
        }
        strings = sets_.intersect_strings(strings, known->second.value_or(spelling.any_text()));
    }
    return spelling.pool().with_length(strings, spelling.any_character(),
                                       count(schema, "minLength", 0),
                                       count(schema, "maxLength", unbounded));
}

// Returns the schema for the elements or members that no other keyword of this schema covers.
const JsonValue *SchemaReader::for_the_rest(const JsonValue &schema, std::string_view name,
                                            std::string_view unevaluated) const {
    if (const JsonValue *keyword = schema.find(name); keyword && !keyword->is(JsonKind::null)) {
        return keyword;
    }
    const JsonValue *keyword = schema.find(unevaluated);
    for (const JsonValue &other : schema.items) {
        if (keyword && !keyword->is_true() &&
            (is_among(other.key, applicators) || other.key == "contains")) {
            refuse(*keyword, fmt::format("it cannot be enforced beside {}; merge the schemas, and "
                                         "use {}",
                                         other.key, name));
        }
    }
    return keyword;
}

ArrayForm SchemaReader::read_array(const JsonValue &schema) {
    ArrayForm form = {.min = count(schema, "minItems", 0),
                      .max = count(schema, "maxItems", unbounded)};
    const JsonValue *items = schema.find("items");
    const bool is_tuple = items && items->is(JsonKind::array);
    if (const JsonValue *prefix = is_tuple ? items : find(schema, "prefixItems", JsonKind::array)) {
        for (const JsonValue &item : prefix->items) {
            form.prefix.push_back(set_of(item));
        }
    }
    if (const JsonValue *rest =
            for_the_rest(schema, is_tuple ? "additionalItems" : "items", "unevaluatedItems")) {
        form.rest = set_of(*rest);
    }
    if (const JsonValue *contained = schema.find("contains")) {
        if (count(schema, "maxContains", unbounded) < form.max) {
            refuse(*schema.find("maxContains"), "this keyword cannot be enforced; remove it");
        }
        const uint32_t min = count(schema, "minContains", 1);
        if (min > 1) {
            refuse(*schema.find("minContains"), "it cannot be enforced above 1; remove it");
        }
        form.witnesses.resize(min, {0, set_of(*contained)});
    }
    const JsonValue *unique = find(schema, "uniqueItems", JsonKind::boolean);
    form.unique_items = unique && unique->is_true() ? unique : nullptr;
    return form;
}

void SchemaReader::require(ObjectForm &form, const JsonValue &names) {
    for (const JsonValue &name : names.items) {
        if (!name.is(JsonKind::string)) {
            refuse(name, "it must be the name of a property");
        }
        sets_.member(form, name.text).is_required = true;
    }
}

ObjectForm SchemaReader::read_object(const JsonValue &schema) {
    RegexPool &pool = sets_.spelling().pool();
    const Regex any_key = sets_.spelling().any_text();
    ObjectForm form = {.min = count(schema, "minProperties", 0),
                       .max = count(schema, "maxProperties", unbounded)};
    if (const JsonValue *properties = find(schema, "properties", JsonKind::object)) {
        for (const JsonValue &property : properties->items) {
            // In draft 3 a property says for itself that it is required.
            const JsonValue *required = property.find("required");
            form.members.push_back(
                {property.key, set_of(property), required && required->is_true(), true});
        }
    }
    std::vector<Regex> matched;
    if (const JsonValue *patterns = find(schema, "patternProperties", JsonKind::object)) {
        for (const JsonValue &pattern : patterns->items) {
            matched.push_back(read_pattern(pattern, pattern.key));
            sets_.restrict(form, {matched.back(), set_of(pattern)});
        }
    }
    const JsonValue *rest = for_the_rest(schema, "additionalProperties", "unevaluatedProperties");
    if (rest && set_of(*rest) != any_value) {
        form.patterns.push_back({pool.minus(any_key, pool.choice(matched)), set_of(*rest)});
    }
    if (const JsonValue *names = schema.find("propertyNames")) {
        sets_.restrict(form, {pool.minus(any_key, values_of(*names).strings), no_value});
    }
    if (const JsonValue *required = schema.find("required");
        required && !required->is(JsonKind::boolean) && find(schema, "required", JsonKind::array)) {
        require(form, *required);
    }
    return form;
}

Values SchemaReader::constant(const JsonValue &value) {
    const auto set_of_constant = [&](const JsonValue &part) {
        return sets_.deferred([this, &part] { return constant(part); });
    };
    switch (value.kind) {
    case JsonKind::null:
        return {Values::null};
    case JsonKind::boolean:
        return {value.is_true() ? Values::true_value : Values::false_value};
    case JsonKind::number:
        return {.numbers = sets_.numbers().equal_to(value.text)};
    case JsonKind::string:
        return {.strings = sets_.spelling().literal(value.text)};
    case JsonKind::array: {
        ArrayForm form = {.rest = no_value, .min = static_cast<uint32_t>(value.items.size())};
        std::ranges::transform(value.items, std::back_inserter(form.prefix), set_of_constant);
        return {.arrays = {form}};
    }
    case JsonKind::object:
        break;
    }
    ObjectForm form = {.patterns = {{sets_.spelling().any_text(), no_value}}};
    for (const JsonValue &member : value.items) {
        form.members.push_back({member.key, set_of_constant(member), true, true});
    }
    return {.objects = {form}};
}

// The texts are joined at once, since one by one would take quadratic time.
Values SchemaReader::constants(const JsonValue &list) {
    Values values;
    std::vector<Regex> numbers;
    std::vector<Regex> strings;
    for (const JsonValue &item : list.items) {
        Values one = constant(item);
        numbers.push_back(std::exchange(one.numbers, nothing));
        strings.push_back(std::exchange(one.strings, nothing));
        sets_.unite(values, std::move(one));
    }
    values.numbers = sets_.spelling().pool().choice(numbers);
    values.strings = sets_.spelling().pool().choice(strings);
    return values;
}

// `own` is what the other keywords of the schema allow.
Values SchemaReader::apply(const JsonValue &schema, const JsonValue &keyword, Values own,
                           bool goes_first) {
    const auto narrow = [&](const Values &other) {
        return goes_first ? sets_.intersect(other, own) : sets_.intersect(own, other);
    };
    const auto parts = [&](JsonKind kind) {
        return std::span(find(schema, keyword.key, kind)->items);
    };
    if (keyword.key == "$ref") {
        return narrow(values_of(target_of(keyword)));
    }
    if (keyword.key == "not") {
        return sets_.subtract(std::move(own), values_of(keyword));
    }
    if (keyword.key == "allOf") {
        const std::span<const JsonValue> all = parts(JsonKind::array);
        for (size_t turn = 0; turn < all.size(); ++turn) {
            own = narrow(values_of(all[goes_first ? all.size() - 1 - turn : turn]));
        }
        return own;
    }
    if (keyword.key == "anyOf") {
        Values result;
        for (const JsonValue &option : parts(JsonKind::array)) {
            sets_.unite(result, narrow(values_of(option)));
        }
        return result;
    }
    if (keyword.key == "oneOf") {
        return one_of(*find(schema, "oneOf", JsonKind::array), narrow);
    }
    if (keyword.key == "if") {
        const auto branch = [&](std::string_view name) {
            const JsonValue *found = schema.find(name);
            return found ? narrow(values_of(*found)) : own;
        };
        Values result = sets_.intersect(branch("then"), values_of(keyword));
        sets_.unite(result, sets_.subtract(branch("else"), values_of(keyword)));
        return result;
    }
    for (const JsonValue &dependency : parts(JsonKind::object)) {
        own = apply_dependency(dependency, std::move(own));
    }
    return own;
}

Values SchemaReader::one_of(const JsonValue &list,
                            const std::function<Values(const Values &)> &narrow) {
    // For all but arrays and objects, it is enough to know what several options have.
    Values seen;
    Values seen_twice;
    std::vector<Values> containers;
    for (const JsonValue &option : list.items) {
        Values scalars = values_of(option);
        containers.push_back({.arrays = std::exchange(scalars.arrays, {}),
                              .objects = std::exchange(scalars.objects, {})});
        sets_.unite(seen_twice, sets_.intersect(seen, scalars));
        sets_.unite(seen, std::move(scalars));
    }
    Values result = narrow(sets_.subtract(std::move(seen), seen_twice));
    for (const Values &option : containers) {
        Values only = narrow(option);
        for (auto other = containers.begin(); other != containers.end() && !only.is_empty();
             ++other) {
            sets_.spelling().budget().spend(1);
            if (&*other != &option) {
                only = sets_.subtract(std::move(only), *other);
            }
        }
        sets_.unite(result, std::move(only));
    }
    return result;
}

// An object either lacks the key, or has it and all that depends on it.
Values SchemaReader::apply_dependency(const JsonValue &dependency, Values own) {
    Values with_key = {.objects = {ObjectForm{{{dependency.key, any_value, true}}}}};
    Values result = sets_.subtract(own, with_key);
    if (dependency.is(JsonKind::array)) {
        require(with_key.objects[0], dependency);
    } else {
        with_key = sets_.intersect(with_key, values_of(dependency));
    }
    sets_.unite(result, sets_.intersect(own, with_key));
    return result;
}

} // namespace backplane::grammar
