#include "tool_parameters.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <stdexcept>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

namespace backplane {
namespace {

using Schema = nlohmann::ordered_json;

constexpr int max_reference_depth = 64;
constexpr size_t max_parameters = 4096;
constexpr size_t max_split_schema_bytes = size_t{16} << 20; // of all tools of a request

// With one of these, `properties` alone does not tell which arguments may be given together.
constexpr const char *joint_keywords[] = {"$ref",
                                          "allOf",
                                          "anyOf",
                                          "oneOf",
                                          "not",
                                          "if",
                                          "enum",
                                          "minProperties",
                                          "dependencies",
                                          "dependentRequired",
                                          "const",
                                          "propertyNames",
                                          "maxProperties",
                                          "patternProperties",
                                          "dependentSchemas"};

constexpr std::string_view annotations[] = {"title",    "description", "default",
                                            "examples", "deprecated",  "$comment"};

const Schema *member_of(const Schema &schema, const char *key) {
    const auto found = schema.find(key);
    return found == schema.end() ? nullptr : &*found;
}

const Schema &referent(const Schema &reference, const Schema &root) {
    const std::string text = reference.get<std::string>();
    std::string pointer;
    for (size_t at = 1; at < text.size(); ++at) {
        uint8_t byte = static_cast<uint8_t>(text[at]);
        if (byte == '%' && at + 2 < text.size()) {
            std::from_chars(&text[at + 1], &text[at + 3], byte, 16);
            at += 2;
        }
        pointer += static_cast<char>(byte);
    }
    if (!text.starts_with('#') || !(pointer.empty() || pointer.starts_with('/')) ||
        !root.contains(Schema::json_pointer(pointer))) {
        throw std::invalid_argument(fmt::format(
            "'$ref' is '{:.200}', which is no place in this schema; write it as '#/$defs/NAME'",
            text));
    }
    return root.at(Schema::json_pointer(pointer));
}

unsigned type_of_value(const Schema &value) {
    if (value.is_number()) {
        const double number = value.get<double>();
        return number == std::floor(number) ? Parameter::integer_type : Parameter::fraction_type;
    }
    if (value.is_boolean()) {
        return value.get<bool>() ? Parameter::true_value : Parameter::false_value;
    }
    if (value.is_structured()) {
        return value.is_array() ? Parameter::array_type : Parameter::object_type;
    }
    return value.is_null() ? Parameter::null_value : Parameter::string_type;
}

unsigned type_named(const Schema &name) {
    constexpr std::pair<const char *, unsigned> names[] = {
        {"string", Parameter::string_type},
        {"integer", Parameter::integer_type},
        {"number", Parameter::integer_type | Parameter::fraction_type},
        {"array", Parameter::array_type},
        {"object", Parameter::object_type},
        {"null", Parameter::null_value},
        {"boolean", Parameter::true_value | Parameter::false_value}};
    for (const auto &[spelling, types] : names) {
        if (name == spelling) {
            return types;
        }
    }
    throw std::invalid_argument(
        fmt::format("'type' is {:.200}, which JSON Schema does not define", name.dump()));
}

Schema bracketed_and_number_types(unsigned types) {
    Schema names = Schema::array();
    if ((types & (Parameter::integer_type | Parameter::fraction_type)) != 0) {
        names.push_back((types & Parameter::fraction_type) != 0 ? "number" : "integer");
    }
    for (const char *name : {"array", "object"}) {
        if ((types & type_named(name)) != 0) {
            names.push_back(name);
        }
    }
    return names;
}

// Finds the types that the parts of a schema admit. The answer is exact for null, true and false,
// but for the keywords that negate, and may be too wide for the other types.
class TypeFinder {
public:
    struct Types {
        unsigned set = Parameter::any_type;
        bool is_all = true; // nothing but the type is asked of a value
    };

    explicit TypeFinder(const Schema &root) : root_(root) {}

    Types find(const Schema &schema, int depth = 0) {
        if (!schema.is_object()) {
            return {schema == false ? 0U : Parameter::any_type};
        }
        const auto [known, is_new] = known_.emplace(&schema, Types{.is_all = false});
        if (is_new && depth < max_reference_depth) {
            Types types;
            for (const auto &[keyword, value] : schema.get_ref<const Schema::object_t &>()) {
                const Types part = find_for(keyword, value, depth + 1);
                types = {types.set & part.set, types.is_all && part.is_all};
            }
            known->second = types;
        }
        return known->second;
    }

private:
    Types find_for(const std::string &keyword, const Schema &value, int depth) {
        constexpr unsigned constants =
            Parameter::null_value | Parameter::true_value | Parameter::false_value;
        if (keyword == "$ref") {
            return find(referent(value, root_), depth);
        }
        if (keyword == "const") {
            return {type_of_value(value), false};
        }
        if (keyword == "not" || keyword == "if") {
            return {Parameter::any_type & ~constants, false};
        }
        Types types{keyword == "allOf" ? Parameter::any_type : 0U,
                    keyword == "type" || keyword == "anyOf"};
        if (keyword == "type" || keyword == "enum") {
            for (const Schema &item : value) { // A single value counts as a list of one.
                types.set |= keyword == "type" ? type_named(item) : type_of_value(item);
            }
        } else if (keyword == "anyOf" || keyword == "oneOf" || keyword == "allOf") {
            unsigned repeated = 0;
            for (const Schema &item : value) {
                const Types part = find(item, depth);
                repeated |= types.set & part.set;
                types = {keyword == "allOf" ? types.set & part.set : types.set | part.set,
                         types.is_all && part.is_all};
            }
            types.set &= keyword == "oneOf" ? ~(repeated & constants) : ~0U;
        } else {
            return {.is_all = std::ranges::count(annotations, keyword) != 0};
        }
        return types;
    }

    const Schema &root_;
    std::map<const Schema *, Types> known_;
};

// Calls `visit` for each object in the value, outer ones first.
void for_each_object(Schema &value, const auto &visit) {
    if (value.is_object()) {
        visit(value);
    }
    if (value.is_structured()) {
        for (Schema &inner : value) {
            for_each_object(inner, visit);
        }
    }
}

// Returns a part of a schema, with copies of the other parts that it refers to.
Schema standing_alone(Schema part, const Schema &root) {
    std::vector<const Schema *> referents;
    const auto relink = [&](Schema &object) {
        if (const Schema *reference = member_of(object, "$ref");
            reference && reference->is_string()) {
            const Schema *target = &referent(*reference, root);
            const auto index = std::ranges::find(referents, target) - referents.begin();
            if (index == std::ssize(referents)) {
                referents.push_back(target);
            }
            object["$ref"] = fmt::format("#/$defs/d{}", index);
        }
    };
    for_each_object(part, relink);
    Schema definitions;
    for (size_t index = 0; index < referents.size(); ++index) {
        Schema copy = *referents[index];
        for_each_object(copy, relink);
        definitions[fmt::format("d{}", index)] = std::move(copy);
    }
    if (!referents.empty()) {
        part["$defs"] = std::move(definitions);
    }
    return part.is_boolean() && part == true ? Schema::object() : part;
}

// A template of this notation sorts the keys, in the declaration of a tool and in its calls.
void sort_bare_keys(Schema &object) {
    if (!object.contains("properties") || !object["properties"].is_object()) {
        return;
    }
    Schema &properties = object["properties"];
    std::multimap<std::string, std::string> keys; // by their lower case
    for (const auto &property : properties.items()) {
        std::string key = property.key();
        if (key.empty() || key.find(':') != std::string::npos || key.starts_with('}') ||
            key.starts_with(' ') || key.ends_with(' ')) {
            throw std::invalid_argument(fmt::format(
                "this model cannot write the name of the property '{:.200}'; rename it", key));
        }
        std::ranges::transform(key, key.begin(), [](uint8_t byte) { return std::tolower(byte); });
        keys.emplace(std::move(key), property.key());
    }
    Schema sorted = Schema::object();
    for (const auto &[lower, key] : keys) {
        sorted[key] = std::move(properties[key]);
    }
    properties = std::move(sorted);
}

// Returns the properties of an object's schema, and then any that are only required, with an
// empty schema.
Schema named_properties(const Schema &object) {
    Schema properties = object.value("properties", Schema::object());
    const Schema required = object.value("required", Schema::array());
    if (std::max(properties.size(), required.size()) > max_parameters) {
        throw std::invalid_argument(fmt::format(
            "it has more parameters than the limit of {}; leave some out", max_parameters));
    }
    for (const Schema &name : required) {
        properties.emplace(name.get<std::string>(), Schema::object());
    }
    return properties;
}

void check_split_bytes(size_t bytes) {
    if (bytes > max_split_schema_bytes) {
        throw std::invalid_argument(
            "with it, the parameters of the tools, each with what it refers "
            "to, exceed the limit of 16 MiB; make the schemas smaller");
    }
}

void split_into_members(const Schema &root, const ToolFormat &format, size_t &split_bytes,
                        ToolParameters &result) {
    const Schema *object = &root;
    for (int depth = 0; depth < max_reference_depth && object->contains("$ref") &&
                        !object->contains("properties") && !object->contains("required");
         ++depth) {
        object = &referent(object->at("$ref"), root);
    }
    for (const char *keyword : joint_keywords) {
        if (const Schema *value = member_of(*object, keyword);
            value && *value != Schema{{"type", "string"}}) {
            throw std::invalid_argument(
                fmt::format("'{}' cannot be enforced at the top of the schema in the format {}; "
                            "move it into a property",
                            keyword, format.name));
        }
    }

    TypeFinder finder(root);
    const auto describe = [&](const std::string &name, const Schema &schema) {
        const auto [types, is_all] = finder.find(schema);
        Schema alone = standing_alone(schema, root);
        check_split_bytes(split_bytes += alone.dump().size());
        Parameter parameter{.name = name, .types = types, .has_only_types = is_all};
        if ((types & Parameter::string_type) != 0) {
            alone["type"] = "string";
            parameter.string_schema = alone.dump();
        }
        if (!parameter.first_bytes().empty()) {
            alone["type"] = bracketed_and_number_types(types);
            parameter.json_schema = alone.dump();
        }
        return parameter;
    };
    const Schema properties = named_properties(*object);
    const Schema required = object->value("required", Schema::array());
    const Schema *listed = member_of(*object, "properties");
    const Schema *others = member_of(*object, "additionalProperties");
    if (others) { // Each name that is only required gets a copy.
        const size_t copies = properties.size() - (listed ? listed->size() : 0);
        check_split_bytes(split_bytes + copies * others->dump().size());
    }
    for (const auto &[name, schema] : properties.get_ref<const Schema::object_t &>()) {
        const bool is_other = others && !(listed && listed->contains(name));
        Parameter parameter = describe(name, is_other ? *others : schema);
        parameter.is_required = std::find(required.begin(), required.end(), name) != required.end();
        if (name.empty() ||
            name.find_first_of(format.member.empty() ? "=()'\" \t\r\n" : "<>\n") !=
                std::string::npos ||
            (parameter.is_required && parameter.types == 0)) {
            throw std::invalid_argument(fmt::format(
                "this model cannot write the property '{:.200}'; change its name or schema", name));
        }
        if (parameter.types != 0) {
            result.named.push_back(std::move(parameter));
        }
    }
    if (others && *others != false) {
        result.others = describe("", *others);
    }
}

} // namespace

std::string_view shown_parameters(const Tool &tool) {
    if (tool.is_custom) {
        return R"({"type":"object","properties":{"input":{"type":"string"}},"required":["input"]})";
    }
    if (tool.parameters.empty()) {
        return R"({"type":"object","properties":{}})";
    }
    return tool.parameters;
}

std::string json_string(std::string_view text) {
    return Schema(text).dump(-1, ' ', false, Schema::error_handler_t::replace);
}

std::string Parameter::first_bytes() const {
    return fmt::format("{}{}{}", (types & (integer_type | fraction_type)) != 0 ? "-0123456789" : "",
                       (types & array_type) != 0 ? "[" : "", (types & object_type) != 0 ? "{" : "");
}

bool Parameter::may_be_no_string(std::string_view start) const {
    return (types & string_type) == 0 || start.empty() ||
           first_bytes().find(start.front()) != std::string::npos ||
           std::ranges::any_of(constants, [&](const Constant &constant) {
               return (types & constant.type) != 0 &&
                      (constant.json.starts_with(start) || constant.python.starts_with(start));
           });
}

std::string Parameter::to_json(std::string_view value) const {
    for (const Constant &constant : constants) {
        if ((types & constant.type) != 0 && (value == constant.json || value == constant.python)) {
            return std::string(constant.json);
        }
    }
    const bool is_json = !value.empty() && may_be_no_string(value) && Schema::accept(value);
    const bool is_wrong_number =
        is_json && (types & (string_type | fraction_type)) == string_type &&
        value.find_first_of("[{") != 0 && type_of_value(Schema::parse(value)) == fraction_type;
    return is_json && !is_wrong_number ? std::string(value) : json_string(value);
}

ToolParameters::ToolParameters(const Tool &tool, const ToolFormat &format,
                               size_t &split_bytes) try {
    Schema root = Schema::parse(shown_parameters(tool));
    if (!root.is_object() || (TypeFinder(root).find(root).set & Parameter::object_type) == 0) {
        throw std::invalid_argument("its schema must describe an object");
    }
    root["type"] = "object";
    for (const char *keyword : {"properties", "required"}) { // Go's clients send null for none.
        if (root.contains(keyword) && root[keyword].is_null()) {
            root.erase(keyword);
        }
    }
    if (!root.contains("additionalProperties") &&
        std::ranges::none_of(joint_keywords, [&](const char *key) { return root.contains(key); })) {
        const bool is_open = !root.contains("properties");
        root["properties"] = named_properties(root);
        root["additionalProperties"] = is_open;
    }
    if (format.notation == ToolFormat::Notation::members ||
        format.notation == ToolFormat::Notation::keywords) {
        split_into_members(root, format, split_bytes, *this);
    } else if (format.notation == ToolFormat::Notation::quoted) {
        for_each_object(root, sort_bare_keys);
    }
    schema = root.dump();
} catch (const Schema::exception &error) {
    const std::string_view text = error.what(); // "[json.exception.KIND] CAUSE"
    throw std::invalid_argument(
        fmt::format("its schema is malformed: {:.200}", text.substr(text.find(' ') + 1)));
}

const Parameter *ToolParameters::find(std::string_view name) const {
    const auto found = std::ranges::find(named, name, &Parameter::name);
    return found != named.end() ? &*found : others ? &*others : nullptr;
}

} // namespace backplane
