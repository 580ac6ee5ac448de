// Each expression follows the grammar of the RFC that JSON Schema names. Where one leaves out rare
// forms, its comment says so; none admits a string that the RFC does not.
#include "json_formats.hpp"

#include "regex_parser.hpp"

namespace backplane::grammar {
namespace {

using FormatSources = std::map<std::string_view, std::string>;

// RFC 3339, without leap seconds and the year 0.
void add_times(FormatSources &formats) {
    const std::string year = R"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]))";
    const std::string fourth = "(0[48]|[2468][048]|[13579][26])";
    const std::string day = R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|)"
                            R"((0[13578]|1[02])-31))";
    const std::string clock = R"(([01]\d|2[0-3]):[0-5]\d)";
    formats["date"] = "(" + year + "-" + day + R"(|(\d\d)" + fourth + "|" + fourth + "00)-02-29)";
    formats["time"] = clock + R"(:[0-5]\d(\.\d{1,12})?([Zz]|[+-])" + clock + ")";
    formats["date-time"] = formats["date"] + "[Tt]" + formats["time"];
    const std::string time = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
    formats["duration"] =
        R"(P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + time + ")?|" + time + ")";
}

// RFC 1123, 4291 and 5321. An address has no quotes or brackets, and all names are ASCII. No
// label has two hyphens after its second character, as those in Punycode do.
void add_addresses(FormatSources &formats) {
    const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    formats["ipv4"] = "(" + octet + R"(\.){3})" + octet;
    const std::string group = "[0-9A-Fa-f]{1,4}";
    const std::string last_two = "(" + group + ":" + group + "|" + formats["ipv4"] + ")";
    std::string ipv6 = "(" + group + ":){6}" + last_two;
    for (int after = 0; after <= 7; ++after) {
        ipv6 += after == 7 ? "|::" : fmt::format("|(({0}:){{0,{1}}}{0})?::", group, 6 - after);
        ipv6 += after == 0   ? ""
                : after == 1 ? group
                             : fmt::format("({}:){{{}}}{}", group, after - 2, last_two);
    }
    formats["ipv6"] = ipv6;
    const std::string label = fmt::format("{0}({1}{{0,2}}{0}|{1}({0}{1}|-{0}){1}{{0,58}}{0})?",
                                          "[A-Za-z0-9]", "[A-Za-z0-9-]");
    formats["hostname"] = formats["idn-hostname"] = label + R"((\.)" + label + ")*";
    const std::string atom = R"([\w!#$%&'*+/=?^`{|}~-]+)";
    formats["email"] = formats["idn-email"] = atom + R"((\.)" + atom + ")*@" + formats["hostname"];
}

// RFC 3986 and 3987. `wide` lists the characters beyond ASCII that need no escape.
std::pair<std::string, std::string> identifier_and_reference(const FormatSources &formats,
                                                             const std::string &wide) {
    const auto one_of = [&](const std::string &more) {
        return R"(([\w.~!$&'()*+,;=)" + wide + more + "-]|%[0-9A-Fa-f]{2})";
    };
    const std::string authority = "//(" + one_of(":") + R"(*@)?(\[()" + formats.at("ipv6") +
                                  R"()\]|)" + one_of("") + R"(*)(:\d*)?)";
    const std::string path = "(/" + one_of(":@/") + "*)?";
    const std::string rooted = authority + path + "|/(" + one_of(":@") + one_of(":@/") + "*)?";
    const std::string end = R"((\?)" + one_of(":@/?") + "*)?(#" + one_of(":@/?") + "*)?";
    const std::string absolute =
        "[A-Za-z][A-Za-z0-9+.-]*:(" + rooted + "|" + one_of(":@") + one_of(":@/") + "*)?" + end;
    return {absolute, absolute + "|(" + rooted + "|" + one_of("@") + "+" + path + ")?" + end};
}

FormatSources make_format_sources() {
    FormatSources formats;
    add_times(formats);
    add_addresses(formats);
    std::tie(formats["uri"], formats["uri-reference"]) = identifier_and_reference(formats, "");
    std::tie(formats["iri"], formats["iri-reference"]) =
        identifier_and_reference(formats, R"(\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef)");
    formats["uuid"] = "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}";
    formats["json-pointer"] = "(/([^~/]|~[01])*)*";
    formats["relative-json-pointer"] = R"((0|[1-9]\d*)(#|)" + formats["json-pointer"] + ")";

    // RFC 6570, in ASCII.
    const std::string variable = R"(\w+(\.\w+)*(:[1-9]\d{0,3}|\*)?)";
    formats["uri-template"] = R"(([\w!#$&(-;=?@\[\]~]|%[0-9A-Fa-f]{2}|\{[+#./;?&]?)" + variable +
                              "(," + variable + R"()*\})*)";

    // ECMAScript's, with one level of groups, and only these ranges.
    const std::string escape = R"(\\[dDsSwWnt$()*+./?\[\\\]^{|}])";
    const std::string single = R"(([^$()*+?\[\\\]^{|}]|)" + escape +
                               R"(|\[\^?(a-z|A-Z|0-9|[^\[\\\]^-]|)" + escape + R"()+-?\]))";
    const std::string times = R"((([*+?]|\{\d{1,3},?\})\??)?)";
    const std::string flat = "([$^|]|" + single + times + ")";
    formats["regex"] = "(" + flat + R"(|\((\?:)?)" + flat + R"(*\))" + times + ")*";
    return formats;
}

} // namespace

std::optional<Regex> strings_of_format(std::string_view name, Spelling &spelling) {
    constexpr uint32_t max_hostname_length = 253;
    static const FormatSources formats = make_format_sources();
    const auto found = formats.find(name);
    if (found == formats.end()) {
        return std::nullopt;
    }
    const Regex strings = parse_regex(found->second, spelling);
    return name.ends_with("hostname")
               ? spelling.pool().with_length(strings, spelling.any_character(), 0,
                                             max_hostname_length)
               : strings;
}

} // namespace backplane::grammar
