#include "grammar.hpp"

#include <list>

#include "matcher.hpp"
#include "regex_parser.hpp"
#include "request_budget.hpp"
#include "workspace.hpp"

namespace backplane {
namespace {

std::unique_ptr<const grammar::Rules> compile_rules(const GrammarSource &source,
                                                    const grammar::TokenTable &tokens) {
    if (source.text.size() > grammar::max_source_bytes) {
        throw std::invalid_argument(
            fmt::format("the grammar or schema has {} bytes, above the limit of {} MiB; shorten it",
                        source.text.size(), grammar::max_source_bytes >> 20));
    }
    grammar::Workspace workspace(tokens);
    grammar::Symbol start = 0;
    switch (source.kind) {
    case GrammarSource::Kind::json_schema:
        start = read_json_schema(source.text, workspace);
        break;
    case GrammarSource::Kind::regex:
        start = workspace.rules.text(parse_regex(source.text, workspace.plain));
        break;
    case GrammarSource::Kind::gbnf:
        start = read_gbnf(source.text, workspace, workspace.plain);
        break;
    case GrammarSource::Kind::lark:
        start = read_lark(source.text, workspace, workspace.plain);
        break;
    }
    auto rules = workspace.rules.finish(start);
    if (!rules) {
        throw std::invalid_argument(
            source.kind == GrammarSource::Kind::json_schema
                ? "no value satisfies the JSON Schema; look for keywords that contradict each other"
                : "no text matches the grammar; look for a recursion that has no end");
    }
    return rules;
}

} // namespace

GrammarBudget make_grammar_budget() {
    return std::make_shared<grammar::RequestBudget>();
}

struct GrammarCompiler::Parts {
    struct Kept {
        GrammarSource source;
        std::shared_ptr<const Grammar> grammar;
        size_t bytes;
    };

    std::shared_ptr<const Grammar> find(const GrammarSource &source) {
        const std::scoped_lock lock(mutex);
        const auto found = std::ranges::find(kept, source, &Kept::source);
        if (found == kept.end()) {
            return nullptr;
        }
        kept.splice(kept.begin(), kept, found);
        return found->grammar;
    }

    void keep(Kept entry) {
        const std::scoped_lock lock(mutex);
        kept_bytes += entry.bytes;
        kept.push_front(std::move(entry));
        while (kept.size() > grammar::max_kept_grammars ||
               (kept.size() > 1 && kept_bytes > grammar::max_kept_grammar_bytes)) {
            kept_bytes -= kept.back().bytes;
            kept.pop_back();
        }
    }

    const grammar::TokenTable tokens;

    std::mutex mutex; // guards all that follows
    std::shared_ptr<grammar::SharedLexer> shared;
    std::list<Kept> kept; // The most recently used is first.
    size_t kept_bytes = 0;
};

GrammarCompiler::GrammarCompiler(const Tokenizer &tokenizer, std::span<const int32_t> end_tokens,
                                 size_t vocabulary_size)
    : parts_(new Parts{{tokenizer, end_tokens, vocabulary_size}}) {}

void GrammarCompiler::check(const GrammarSource &source) const {
    compile_rules(source, parts_->tokens);
}

std::shared_ptr<const Grammar> GrammarCompiler::compile(const GrammarSource &source) const {
    if (auto known = parts_->find(source)) {
        return known;
    }
    // No lock is held here, so a large grammar holds up neither other grammars nor any masks.
    auto rules = compile_rules(source, parts_->tokens);
    if (const std::scoped_lock lock(parts_->mutex); !parts_->shared) {
        parts_->shared = std::make_shared<grammar::SharedLexer>(parts_->tokens);
    }
    const size_t bytes = source.text.size() + rules->memory_bytes();
    auto compiled = make_grammar(std::move(rules), parts_->shared);
    parts_->keep({source, compiled, bytes});
    return compiled;
}

} // namespace backplane
