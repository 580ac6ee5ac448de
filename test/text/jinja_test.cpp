#include <cstdlib>
#include <ctime>

#include <nlohmann/json.hpp>

#include "../chat/byte_vocabulary.hpp"
#include "chat_template.hpp"
#include "jinja/json_reader.hpp"
#include "jinja/template.hpp"
#include "testing.hpp"

namespace backplane::test {
namespace {

using jinja::Template;
using jinja::Text;
using Json = nlohmann::ordered_json;

std::string render(const std::string &source, const Json &json = Json::object(),
                   uint64_t steps = jinja::max_steps) {
    keep_fuzz_seed("jinja", source);
    jinja::Variables variables;
    for (const auto &member : json.items()) {
        variables[member.key()] = jinja::from_json(member.value().dump()).value();
    }
    return std::string(Template(source).render(variables, steps).bytes());
}

bool has_jinja() {
    return run_program({PYTHON_WITH_JINJA, "-c", "import jinja2"}).status == 0;
}

Json cases_from_python(const std::vector<std::string> &folders) {
    // Templates print the date, so both sides get a time zone in which it is noon.
    const std::time_t hour = std::time(nullptr) / 3600 % 24;
    set_variable("TZ", fmt::format("UTC{:+}", hour - 12));
    tzset();

    std::vector<std::string> command = {PYTHON_WITH_JINJA, "-B", RENDER_WITH_JINJA};
    command.insert(command.end(), folders.begin(), folders.end());
    const RunResult python = run_program(command);
    REQUIRE(python.err == "");
    return Json::parse(python.out);
}

// Returns how many renderings succeeded.
size_t compare_with_python(const std::vector<std::string> &folders) {
    size_t successes = 0;
    for (const Json &entry : cases_from_python(folders)) {
        for (const Json &rendering : entry.at("renderings")) {
            const std::string source = entry.at("source");
            const Json &variables = rendering.at("variables");
            INFO(entry.at("name").dump() << " with " << variables.dump());
            if (rendering.contains("expected")) {
                CHECK(render(source, variables) == rendering.at("expected").get<std::string>());
                ++successes;
            } else {
                INFO(rendering.at("failure").dump());
                CHECK_THROWS_WITH(render(source, variables), has_text("line "));
            }
        }
    }
    return successes;
}

std::string repeated(const std::string &part, size_t count) {
    std::string text;
    while (count-- > 0) {
        text += part;
    }
    return text;
}

// Sets `ns.v` to the expression again and again.
std::string iterated(const std::string &first, const std::string &next, size_t count) {
    return fmt::format("{{% set ns = namespace(v={}) %}}{{% for i in range({}) %}}"
                       "{{% set ns.v = {} %}}{{% endfor %}}",
                       first, count, next);
}

TEST_CASE("each construct of Jinja gives what it gives in Python") {
    SKIP_ON_WINDOWS("it needs the Python of the building machine");
    SKIP_UNLESS(has_jinja(), "Python has no jinja2");
    CHECK(compare_with_python({}) >= 80);
}

TEST_CASE("published chat templates render byte for byte as in Python") {
    SKIP_WITHOUT_TEST_DATA();
    SKIP_ON_WINDOWS("it needs the Python of the building machine");
    SKIP_UNLESS(has_jinja(), "Python has no jinja2");
    std::vector<std::string> folders = {data_path("chat-templates")};
    if (const char *more = std::getenv("MORE_CHAT_TEMPLATES")) {
        folders.emplace_back(more);
    }
    CHECK(compare_with_python(folders) >= 90);
}

// Takes the variables that transformers would give a template.
std::string chat_prompt(const std::string &source, const Json &variables) {
    std::vector<ChatMessage> messages;
    for (const Json &given : variables.at("messages")) {
        ChatMessage &message =
            messages.emplace_back(ChatMessage{given.at("role"), given.at("content")});
        message.tool_call_id = given.value("tool_call_id", "");
        for (const Json &call : given.value("tool_calls", Json::array())) {
            const Json &function = call.at("function");
            message.tool_calls.push_back(
                {call.at("id"), function.at("name"), function.at("arguments").dump()});
        }
    }
    const Json &function = variables.at("tools").at(0).at("function");
    const Tool tool{function.at("name"), function.at("description"),
                    function.at("parameters").dump()};
    return ChatTemplate(source, Tokenizer(vocabulary())).apply(messages, {.tools = {tool}}).text;
}

TEST_CASE("tools, calls and results are in the prompt as Python writes them") {
    SKIP_WITHOUT_TEST_DATA();
    SKIP_ON_WINDOWS("it needs the Python of the building machine");
    SKIP_UNLESS(has_jinja(), "Python has no jinja2");
    size_t count = 0;
    for (const Json &entry : cases_from_python({data_path("chat-templates")})) {
        const std::string source = entry.at("source");
        for (const Json &rendering : entry.at("renderings")) {
            const Json &variables = rendering.at("variables");
            if (!variables.at("tools").is_null() &&
                source.find("tool_calls") != std::string::npos) {
                INFO(entry.at("name").dump());
                CHECK(chat_prompt(source, variables) ==
                      rendering.at("expected").get<std::string>());
                ++count;
            }
        }
    }
    CHECK(count >= 10);
}

TEST_CASE("a template may have been saved on Windows") {
    CHECK(render("\uFEFF{% if true %}\r\na\r\n{% endif %}\r\n{{ 'b\r\n' }}\r\n") == "a\nb\n");
}

TEST_CASE("a template's error has its line") {
    const std::pair<const char *, const char *> cases[] = {
        {"{% include 'a' %}", "line 3: the tag 'include' is out of place or not supported"},
        {"{% for a in b recursive %}", "line 3: expected '%}', but found 'recursive'"},
        {"{% if a %}\n\nb", "line 5: expected 'endif', but found the end of the template"},
        {"{{ 'a\nb' ~\n $ }}", "line 5: unexpected '$'"},
        {"{{ 'a\nb }}", "line 3: the string has no end"},
        {"{{ 1 ~\n 'a' | wordwrap }}", "line 4: the filter 'wordwrap' is not supported"},
        {"{{ 1 is escaped }}", "line 3: the test 'escaped' is not supported"},
        {"{{ 'a'.zfill(3) }}", "line 3: expected a function, but found the undefined 'zfill'"},
        {"{{ '%d' % 1 }}", "line 3: '%' is not supported between a string and an integer"},
        {"{{ '{:3}'.format(1) }}", "line 3: a field of the format has no argument, or options"},
        {"{{ 2 ** 63 }}", "line 3: the result of '**' does not fit in 64 bits"},
        {"{% macro m() %}\n{{ a.b }}{% endmacro %}\n{{ m() }}",
         "line 4: cannot look into the undefined 'a'"},
        {"{{ raise_exception('No\x1b') }}", "line 3: No\\x1b"},
    };
    for (const auto &[source, message] : cases) {
        CHECK_THROWS_WITH(render(std::string("{# a\n#}\n") + source), has_text(message));
    }
}

TEST_CASE("a template cannot exhaust the stack") {
    for (const char *part :
         {"(", "[", "{1:", "-", "not ", "1+", "a.", "a|", "f(", "1 if 1 else "}) {
        CHECK_THROWS_WITH(Template("{{ " + repeated(part, 1000) + "a }}"),
                          has_text("deeper than the limit of 128"));
    }
    for (const std::string &source :
         {repeated("{% if a %}", 1000), iterated("0", "[ns.v]", 1000),
          iterated("0", "{1: ns.v}.get", 1000),
          std::string("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}")}) {
        CHECK_THROWS_WITH(render(source), has_text("deeper than the limit"));
    }
}

TEST_CASE("a template cannot take endless time or memory") {
    CHECK_THROWS_WITH(Template(std::string(jinja::max_source_bytes + 1, 'a')),
                      has_text("limit of 1 MiB"));
    CHECK_THROWS_WITH(render(iterated("'a'", "ns.v ~ ns.v", 30)), has_text("limit of 64 MiB"));

    const std::string shared_halves = iterated("0", "[ns.v, ns.v]", 100);
    for (const std::string source : {
             "{% for a in range(999) %}{% for b in range(999) %}{% endfor %}{% endfor %}",
             "{{ [1] * 10 ** 18 }}",
             "{{ '' * 10 ** 18 }}",
             "{{ 1 ** (10 ** 18) }}",
             "{{ 'a' * 9999 ~ 'b' in 'a' * 20000 }}",
             "{{ range(9999) | unique | list }}",
             "{{ ns.v == ns.v }}",
             "{{ ns.v }}",
             "{{ ns.v | tojson }}",
         }) {
        CHECK_THROWS_WITH(render(shared_halves + source, Json::object(), 100'000),
                          has_text("limit of 100000 steps"));
    }
}

TEST_CASE("quoted bytes stay marked, whatever a template does with them") {
    // Quoted bytes are shown as '#'.
    const std::pair<const char *, const char *> cases[] = {
        {"'<' + q + '>' ~ q", "<#####>#####"},
        {"('[' ~ q ~ ']')[1:3] ~ ('[' ~ q)[::-1] ~ q[1] ~ q * 0", "#######[#"},
        {"('x' ~ q) | trim | upper", "X####"},
        {"(q ~ 'c,d').split(',') | join('+')", "##+##c+d"},
        {"q.replace(',', '<>')", "##<>##"},
        {"[q, 'x'] | tojson", R"(["######", "x"])"},
        {"{'k': q}", "{'k': '######'}"},
        {"'({})'.format(q) ~ q.split() | first | list | join", "(#####)###"},
        {"m(q) | indent(1)", "(####\n )"},
    };
    for (const auto &[expression, expected] : cases) {
        const Text text =
            Template(std::string("{% macro m(a) %}({{ a }}){% endmacro %}{{ ") + expression + " }}")
                .render({{"q", Text(" a,b\n", true)}});
        std::string shown(text.bytes());
        for (size_t offset = 0; offset < shown.size(); ++offset) {
            shown[offset] = text.has_quoted_bytes(offset, 1) ? '#' : shown[offset];
        }
        CHECK(shown == expected);
    }
}

} // namespace
} // namespace backplane::test
