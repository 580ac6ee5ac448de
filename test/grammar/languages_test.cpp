#include <random>
#include <regex>

#include "grammar_checks.hpp"
#include "regex.hpp"

namespace backplane::test {
namespace {

std::string random_regex(std::mt19937 &random, int depth) {
    static const Texts atoms = {"a", "b", "1", ".", "[ab]", "[^a]", "\\d", "\\W"};
    static const Texts counts = {"?", "*", "+", "{2}", "{0,2}", "{1,}"};
    const unsigned kind = depth == 0 ? 0 : random() % 5;
    if (kind == 0) {
        return atoms[random() % atoms.size()];
    }
    if (kind == 1) {
        const std::string atom = random_regex(random, 0);
        const std::string inside = random_regex(random, depth - 1);
        return "(" + atom + inside + ")" + counts[random() % counts.size()];
    }
    const std::string first = random_regex(random, depth - 1);
    const std::string second = random_regex(random, depth - 1);
    if (kind == 4) {
        return (random() % 2 == 0 ? "(?=" : "(?!") + first + ")" + second;
    }
    return kind == 2 ? first + second : "(" + first + "|" + second + ")";
}

} // namespace

TEST_CASE("random regular expressions match what std::regex matches") {
    Texts texts = {""};
    for (size_t index = 0; texts[index].size() < 3; ++index) {
        for (const char letter : {'a', 'b', '1', '-'}) {
            texts.push_back(texts[index] + letter);
        }
    }
    std::mt19937 random(1);
    int compared = 0;
    for (int round = 0; round < 150; ++round) {
        const bool searches = round % 2 == 1;
        std::string source = random_regex(random, 3);
        source = (round % 3 == 0 ? "^" : "") + source + (round % 5 == 0 ? "$|^1" : "");
        INFO(source);
        std::shared_ptr<const Grammar> grammar;
        try {
            grammar =
                searches
                    ? compiled(Kind::json_schema,
                               R"({"type": "string", "pattern": ")" +
                                   std::regex_replace(source, std::regex(R"(\\)"), R"(\\)") + "\"}")
                    : compiled(Kind::regex, source);
        } catch (const std::invalid_argument &error) {
            if (std::string_view(error.what()).find("repeated anchor") != std::string::npos) {
                continue;
            }
        }
        ++compared;
        const std::regex reference(source);
        for (const std::string &text : texts) {
            INFO(text);
            REQUIRE((grammar && matches(*grammar, searches ? '"' + text + '"' : text)) ==
                    (searches ? std::regex_search(text, reference)
                              : std::regex_match(text, reference)));
        }
    }
    CHECK(compared > 100);
}

TEST_CASE("regular expressions count characters, and know classes and flags") {
    check_texts(Kind::regex, ".{2}", {"ab", "é中", "😀a"}, {"é", "a\n", "a\xff", "a\xed\xa0\x80"});
    check_texts(Kind::regex, R"(\p{Lu}\P{L}[[:xdigit:]])", {"É1f"}, {"é1f", "Éaf", "É1g"});
    check_texts(Kind::regex, "(?i)é[a-c](?-i:x)", {"ÉBx", "ébx"}, {"ÉBX", "édx"});
    check_texts(Kind::regex, R"((?s:.)\x41\u00e9\u{1F600}\ud83d\ude00)", {"\nAé😀😀"}, {"\nAé😀"});
    check_texts(Kind::regex, R"([]a-][\w-.]a{,2}b{x})", {"]-b{x}", "-.aab{x}"}, {"b-b{x}"});
    check_refusal(Kind::regex, R"((a)\1)", "backreferences");
    check_refusal(Kind::regex, "(?<=a)b", "lookbehind");
    check_refusal(Kind::regex, R"(\bcat)", "word boundaries");
    check_refusal(Kind::regex, R"(\p{Greek})", "'Greek'");
    check_refusal(Kind::regex, "a**", "nothing to repeat");
    check_refusal(Kind::regex, "ab(c", "column 5: ')' is missing");
    check_refusal(Kind::regex, "a\xff", "not UTF-8");
}

TEST_CASE("GBNF is context-free, however its terminals overlap") {
    check_texts(Kind::gbnf, R"x(
        # Sums, with left recursion.
        root ::= root ws "+" ws term |
                 term
        term ::= [0-9]+ | "(" root ")"
        ws   ::= [ \t]? )x",
                {"1", "12 + (3+(45))"}, {"", "1+", "(1", "1  +2"});
    check_texts(Kind::gbnf, R"(root ::= [a-z]* "ab" [a-z]? "b")", {"abb", "ababbb"},
                {"ab", "abba"});
    check_texts(Kind::gbnf, R"(root ::= "a" root "a" | "b" root "b" | )", {"", "abba", "aaaa"},
                {"aba", "abab"});
    check_texts(Kind::gbnf, R"(root ::= root root | root | "a" | "")", {"", "aaaaaaaa"}, {"b"});
    check_texts(Kind::gbnf, R"(root ::= [^\x00-\u00e8\]]. "\"\n")", {"é\n\"\n"}, {"a\n\"\n"});
    check_texts(Kind::gbnf, "root ::= <tool_call> !<[4]>* <[4]>", {"\3a\3\xff\4"},
                {"\3\4\4", "a\4"});
}

TEST_CASE("a rule repeats any number of times, and no other") {
    for (const auto &[min, max] : {std::pair(0, 1), {0, 6}, {3, 3}, {2, 13}, {7, 8}}) {
        const auto grammar = compiled(
            Kind::gbnf, fmt::format(R"x(root ::= x{{{},{}}} x ::= "(" x? ")")x", min, max));
        for (int count = 0; count < 16; ++count) {
            CHECK(matches(*grammar, repeated("(())", count)) == (min <= count && count <= max));
        }
    }
    check_texts(Kind::gbnf, R"x(root ::= x{2,2000000000} x ::= "(" x? ")")x", {"()()()"}, {"()"});
}

TEST_CASE("Lark has terminals, imports and ignored text") {
    check_texts(Kind::lark, R"x(
        ?start: item ("," item)* [";"]  // a list
        item.2: NAME "=" _value -> pair
              # Keywords come in any case.
              | "nil"i
        _value: NUMBER | TEXT | "(" start ")" | "x".."z"~2..3
        NAME: /[a-z]/ (LETTER | "_")*
        %import common (LETTER, NUMBER)
        %import common.ESCAPED_STRING -> TEXT
        %ignore " "
        )x",
                {"a=1", " aB_ = ( NiL , b=\"\\\"\" ; ) ", "a=x y z;"},
                {"a b=1", "a=1 2", "a=x", "a=xyzx", "n il"});
}

TEST_CASE("Lark reads a patch in the manner of coding agents") {
    check_texts(Kind::lark, R"(start: "*** Begin" LF file+ "*** End" LF?
file: "*** File: " /(.+)/ LF line+
line: ("+" | "-") /(.*)/ LF -> line

%import common.LF
)",
                {"*** Begin\n*** File: a b\n+\n-*** End\n*** End"},
                {"*** Begin\n*** File: \n+x\n*** End", "*** Begin\n*** File: a\nx\n*** End"});
}

TEST_CASE("Lark ends free text at a delimiter") {
    for (const char *text : {R"(text[lazy]: /(?s:.*)/ "</x>")", R"(text[suffix="</x>"]: /.*/s)",
                             "text: FREE \"</x>\"\nFREE: /.*/s & ~/.*<\\/x>.*/s"}) {
        check_texts(Kind::lark, std::string("start: text \"!\"\n") + text, {"</x>!", "a\n</</x>!"},
                    {"a</x>b</x>!", "a!"});
    }
}

TEST_CASE("Lark embeds tokens, schemas and other grammars") {
    check_texts(Kind::lark, R"(start: /.*/ <[3]> %json {"enum": ["}", 1]} <|"|>)",
                {"hi\3\"}\"\4", "\0031\4"}, {"<tool_call>1\4", "\3\0031\4", "\3 1\4"});
    check_texts(Kind::lark, R"(start: %string {"type": "string", "pattern": "^a", "maxLength": 2})",
                {"a\"", "a\n"}, {"abc", "b"});
    check_texts(Kind::lark,
                R"(start: %lark "start: \"a\" start?" %gbnf "root ::= [0-9]" %regex "x+")",
                {"aa1xx"}, {"1x", "a1"});
    check_texts(Kind::lark, R"(start: %escaped %lark "start: /.*/ \"\\n\"")", {R"(a\"\n)"},
                {"a\n", R"("\n)"});
    check_texts(Kind::lark,
                R"(start: %json <[4]> {"properties": {"a": {"type": "string"}}, "type": "object"})",
                {"{a:\4\"\n\4,b:[1,None,{c:null}]}"}, {"{a:1}", "{\"a\": \"x\"}", "{a:\4\4,a:1}"});
}

TEST_CASE("a marker is no text, even if the grammar spells it") {
    const auto constraint = compiled(Kind::regex, ".*")->start();
    CHECK(!allows(*constraint, call_token));
    CHECK(!allows(*constraint, 1));
    CHECK_THROWS_WITH(constraint->accept(call_token), has_text("does not allow"));
}

TEST_CASE("a mistake in a grammar is named, with its place") {
    check_refusal(Kind::gbnf, "root ::= a\na ::= \"x\" b\n",
                  "line 2, column 11: 'b' is not defined");
    check_refusal(Kind::gbnf, "a ::= \"x\"", "'root' is not defined");
    check_refusal(Kind::gbnf, "root ::= \"x\"\nroot ::= \"y\"", "defined twice");
    check_refusal(Kind::gbnf, "root ::= \"x", "ends too soon");
    check_refusal(Kind::gbnf, "root ::= \"x\" root", "no text matches");
    check_refusal(Kind::gbnf, "root ::= <[99999]>", "token id below");
    check_refusal(Kind::lark, "start: <nothing>", "no token '<nothing>'");
    check_refusal(Kind::lark, "start: A\nA: \"a\" A?", "must be a regular expression");
    check_refusal(Kind::lark, "start[max_tokens=3]: /a*/", "'max_tokens'");
    check_refusal(Kind::lark, "%declare A\nstart: A", "%declare");
    check_refusal(Kind::lark, "%import python.NAME\nstart: NAME", "'common'");
    check_refusal(Kind::lark, "start: ~other\nother: \"a\"", "take only terminals");
}

TEST_CASE("a grammar beyond a limit is refused") {
    for (const auto &[kind, head] :
         {std::pair(Kind::regex, ""), {Kind::gbnf, "root ::= "}, {Kind::lark, "start: "}}) {
        check_refusal(kind, head + repeated("(", 100'000), "limit of 200 levels");
    }
    check_refusal(Kind::gbnf, "root ::= \"a\"" + repeated("?", 100'000), "limit of 200 levels");
    check_refusal(Kind::lark, "start: " + repeated("(", 99) + "\"a\"" + repeated("***)", 99),
                  "limit of 200 levels");
    check_refusal(Kind::json_schema, repeated("{\"not\":", 100'000), "limit of 200 levels");
    check_refusal(Kind::regex, repeated("a?", 2000), "limit of 1000");
    check_refusal(Kind::regex, repeated("a", (4 << 20) + 1), "limit of 4 MiB");
    check_refusal(Kind::lark, "start: /(aa){0,99999999}/ & /a(aa){0,99999999}/", "million steps");
}

TEST_CASE("a long row of optional parts is followed in few steps") {
    for (const std::string unit : {"a", "ab", "abcab"}) {
        INFO(unit);
        const std::string text = repeated(unit, 800 / unit.size());
        grammar::Budget budget(1'000'000);
        grammar::RegexPool pool(budget);
        std::vector<grammar::Regex> parts;
        for (const char letter : text) {
            parts.push_back(pool.repeat(pool.bytes({&letter, 1}), 0, 1));
        }
        const grammar::Regex row = pool.sequence(parts);
        CHECK(pool.matches(row, text));
        CHECK(pool.matches(row, text.substr(1, 300) + text.substr(500)));
        CHECK_FALSE(pool.matches(row, text + "a"));
    }
}

TEST_CASE("long chains of rules and long right recursions need no deep stack") {
    std::string chain = "root ::= r0+\nr5000 ::= \"b\"\n";
    for (int index = 0; index < 5000; ++index) {
        chain += fmt::format("r{} ::= r{} | \"a\"\n", index, index + 1);
    }
    check_texts(Kind::gbnf, chain, {"ab"}, {"c"});
    // Without Leo's optimization, this would take 200 million steps.
    CHECK(matches(*compiled(Kind::gbnf, R"(root ::= "a" root | "b" | "")"), repeated("a", 20'000)));
}

} // namespace backplane::test
