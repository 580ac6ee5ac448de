#include <future>
#include <random>

#include "grammar_checks.hpp"
#include "matcher.hpp"
#include "request_budget.hpp"
#include "workspace.hpp"

namespace backplane::test {
namespace {

const std::string open_object = R"({
    "type": "object", "required": ["a"],
    "properties": {"a": {"type": "string", "maxLength": 14}, "ab": {"minimum": 11, "maximum": 111},
                   "b": {"pattern": "^[ab1]+$", "minLength": 2, "maxLength": 30, "type": "string"}}})";

// Returns the masks along a seeded walk through the grammar.
std::vector<std::vector<uint32_t>> masks_of_walk(const Grammar &grammar, unsigned seed) {
    std::mt19937 random(seed);
    std::vector<std::vector<uint32_t>> masks;
    const auto constraint = grammar.start();
    for (int step = 0; step < 40; ++step) {
        const std::span<const uint32_t> mask = constraint->mask();
        masks.emplace_back(mask.begin(), mask.end());
        constraint->accept(allowed_token_from(*constraint, random(), vocabulary().size()));
    }
    return masks;
}

} // namespace

// accept() follows bytes, and uses neither the trie nor anything that the lexer keeps about tokens.
TEST_CASE("a mask has exactly the tokens whose bytes can follow") {
    using Case = std::tuple<Kind, std::string, std::string>;
    const auto [kind, source, text] = GENERATE(
        Case(Kind::json_schema, open_object,
             R"({"a":"aaabbb1é,aaaaa","ab":11,"b":"ab1","a1":[1]})"),
        Case(Kind::regex, "[ab]{0,26}(\",|1)[^\"]{1,9}", "aaaaaaaaaaaaaaaaaa\",ab,b"),
        Case(Kind::regex, "[^:]{13}:[^:]{2,14}:([^ ]+ ){0,9}", "aaaaaaabababé:ab:a b "),
        Case(Kind::regex, ".*ab\"[^é]*1", "aab\"ab\"1"),
        Case(Kind::lark, "start: (text \":\")+\ntext[lazy]: /.*ab/", "aab:1ab:"),
        Case(Kind::gbnf, R"x(root ::= [ab1] root | "(" root ")" root | " "* ","?)x", "a((b))1  ,"));
    INFO(source);
    const auto grammar = compiled(kind, source);
    const auto after = [&](std::string_view prefix) {
        auto constraint = grammar->start();
        for (const char byte : prefix) {
            constraint->accept(first_byte_token + static_cast<uint8_t>(byte));
        }
        return constraint;
    };
    for (size_t length = 0; length <= text.size(); ++length) {
        const std::string prefix = text.substr(0, length);
        INFO(prefix);
        const auto constraint = after(prefix);
        Texts wrong;
        for (auto token = first_byte_token; token < static_cast<int32_t>(vocabulary().size());
             ++token) {
            bool can_follow = true;
            try {
                after(prefix)->accept(token);
            } catch (const std::invalid_argument &) {
                can_follow = false;
            }
            if (allows(*constraint, token) != can_follow) {
                wrong.push_back(vocabulary().piece(token));
            }
        }
        REQUIRE(wrong == Texts());
    }
}

TEST_CASE("a finished text allows only its end") {
    const auto constraint = compiled(Kind::regex, "a")->start();
    CHECK(!allows(*constraint, end_token));
    constraint->accept(first_byte_token + 'a');
    std::vector<uint32_t> only_end((vocabulary().size() + 31) / 32);
    only_end[0] = 1U << end_token;
    CHECK(std::ranges::equal(constraint->mask(), only_end));
}

TEST_CASE("a mask covers logits that have no token, and allows none of them") {
    const GrammarCompiler compiler(vocabulary(), {&end_token, 1}, vocabulary().size() + 100);
    const auto constraint = compiler.compile({Kind::lark, "start: <[*]> | /.+/"})->start();
    CHECK(constraint->mask().size() == (vocabulary().size() + 131) / 32);
    CHECK(allows(*constraint, static_cast<int32_t>(vocabulary().size()) - 1));
    CHECK(!allows(*constraint, static_cast<int32_t>(vocabulary().size())));
}

TEST_CASE("the answers of a request share a budget, which only costly grammars use up") {
    // Returns the length that the answers reach.
    const auto reached = [](const std::string &gbnf, size_t count, size_t max_length) {
        const GrammarBudget budget = make_grammar_budget();
        std::vector<std::unique_ptr<Constraint>> answers(count);
        std::ranges::generate(answers, [&] { return compiled(Kind::gbnf, gbnf)->start(budget); });
        size_t length = 0;
        try {
            for (; length < max_length; ++length) {
                for (const auto &answer : answers) {
                    answer->mask();
                    answer->accept(first_byte_token + 'c');
                }
            }
        } catch (const std::invalid_argument &error) {
            CHECK_THAT(error.what(), has_text("limit for one request"));
        }
        return length;
    };
    // Each of its tokens is far below the limit for one token.
    CHECK(reached("root ::= x\nx ::= x x | [c]", 128, 150) < 150);
    CHECK(reached("root ::= x\nx ::= x x | [c]", 1, 150) == 150);
    CHECK(reached(R"(root ::= "c" root "d" | "")", 128, 300) == 300);
}

TEST_CASE("tokens fill a budget up again, but not beyond its reserve") {
    grammar::RequestBudget budget;
    size_t length = 0;
    while (++length < 100'000) {
        budget.add_token(length);
        budget.charge_steps(5'000, 500'000);
        budget.take_items(500);
    }
    budget.check();
    while (++length < 200'000) {
        budget.add_token(length);
    }
    SECTION("the parser's steps") {
        budget.charge_steps(20'000'001, 0);
        CHECK_THROWS_WITH(budget.check(), has_text("more steps"));
    }
    SECTION("the lexer's steps") {
        budget.charge_steps(0, 100'000'001);
        CHECK_THROWS_WITH(budget.check(), has_text("more steps"));
    }
    SECTION("items") {
        CHECK_THROWS_WITH(budget.take_items(16'000'001), has_text("more items"));
    }
}

TEST_CASE("recent grammars are kept, and a grammar outlives its compiler") {
    std::shared_ptr<const Grammar> first;
    {
        const GrammarCompiler compiler = test_compiler(vocabulary());
        first = compiler.compile(GrammarSource::json_object());
        CHECK(compiler.compile(GrammarSource::json_object()) == first);
        for (int number = 0; number < 256; ++number) {
            compiler.compile({Kind::regex, std::to_string(number)});
        }
        CHECK(compiler.compile(GrammarSource::json_object()) != first);
    }
    CHECK(matches(*first, R"({"a": [1]})"));
    CHECK(!matches(*first, "[1]"));
}

TEST_CASE("answers on several threads get the same masks, also when the lexer is replaced") {
    const auto shared = std::make_shared<grammar::SharedLexer>(
        grammar::TokenTable(vocabulary(), {&end_token, 1}, vocabulary().size()));
    shared->max_bytes = 40'000;
    grammar::Workspace workspace(shared->tokens);
    const auto forgetful =
        make_grammar(workspace.rules.finish(read_json_schema(open_object, workspace)), shared);

    std::vector<std::future<std::vector<std::vector<uint32_t>>>> walks;
    for (unsigned seed = 0; seed < 4; ++seed) {
        walks.push_back(std::async(std::launch::async, masks_of_walk, std::cref(*forgetful), seed));
    }
    for (unsigned seed = 0; seed < 4; ++seed) {
        CHECK(walks[seed].get() == masks_of_walk(*compiled(Kind::json_schema, open_object), seed));
    }
    CHECK(shared->generation > 4);
}

} // namespace backplane::test
