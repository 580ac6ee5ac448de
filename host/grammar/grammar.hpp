// Turns a JSON Schema, a regular expression or a grammar into constraints on a model's answers.
// docs/grammars.md describes each language.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "constraint.hpp"
#include "tokenizer.hpp"

namespace backplane {
namespace grammar {
class RequestBudget;
}

// The answers of one request share a limit on the work of their grammars.
using GrammarBudget = std::shared_ptr<grammar::RequestBudget>;
GrammarBudget make_grammar_budget();

struct GrammarSource {
    enum class Kind { json_schema, regex, gbnf, lark };

    // Allows any JSON object.
    static GrammarSource json_object() { return {Kind::json_schema, R"({"type":"object"})"}; }

    bool operator==(const GrammarSource &) const = default;

    Kind kind = Kind::json_schema;
    std::string text;
};

// Any thread may use a grammar, also after its compiler is gone.
class Grammar {
public:
    virtual ~Grammar() = default;

    // Returns the constraint for one answer. It allows the end tokens wherever the text so far is
    // complete, and nothing else once the text cannot go on.
    virtual std::unique_ptr<Constraint> start(GrammarBudget budget) const = 0;

    // The same, for an answer that is the only one of its request.
    std::unique_ptr<Constraint> start() const { return start(make_grammar_budget()); }
};

// Compiles grammars for one vocabulary, and keeps the most recent ones. It is thread-safe, and
// costs nothing until its first use.
class GrammarCompiler {
public:
    // `vocabulary_size` is the number of the model's logits, which may exceed the tokenizer's size.
    GrammarCompiler(const Tokenizer &tokenizer, std::span<const int32_t> end_tokens,
                    size_t vocabulary_size);

    // Throws std::invalid_argument, in words for the user, if the source is malformed, is beyond a
    // limit, asks for what cannot be enforced, or allows no text at all.
    std::shared_ptr<const Grammar> compile(const GrammarSource &source) const;

    // Throws as compile() does, but does not prepare the vocabulary, which takes far longer.
    void check(const GrammarSource &source) const;

private:
    struct Parts;
    std::shared_ptr<Parts> parts_;
};

} // namespace backplane
