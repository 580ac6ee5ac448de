#include "matcher.hpp"

#include <set>
#include <utility>

#include "chart.hpp"

namespace backplane::grammar {
namespace {

class CompiledGrammar : public Grammar, public std::enable_shared_from_this<CompiledGrammar> {
public:
    CompiledGrammar(std::unique_ptr<const Rules> rules, std::shared_ptr<SharedLexer> shared)
        : rules_(std::move(rules)), shared_(std::move(shared)) {}

    std::unique_ptr<Constraint> start(GrammarBudget budget) const override;

    const Rules &rules() const { return *rules_; }
    SharedLexer &shared() const { return *shared_; }

    // Returns the lexer's copy of a terminal. The caller holds the lexer's mutex.
    Regex in_lexer(Regex terminal) const {
        if (generation_ != shared_->generation) {
            generation_ = shared_->generation;
            copies_.clear();
        }
        return shared_->lexer->pool().import(rules_->pool, terminal, copies_);
    }

private:
    std::unique_ptr<const Rules> rules_;
    std::shared_ptr<SharedLexer> shared_;
    mutable std::vector<Regex> copies_;
    mutable uint64_t generation_ = 0;
};

void set_tokens(std::span<uint32_t> mask, Interval tokens) {
    for (uint32_t word = tokens.first / 32; word <= tokens.last / 32; ++word) {
        const uint32_t from_first = word == tokens.first / 32 ? ~0U << (tokens.first % 32) : ~0U;
        const uint32_t to_last = word == tokens.last / 32 ? ~0U >> (31 - tokens.last % 32) : ~0U;
        mask[word] |= from_first & to_last;
    }
}

// The text is split into terminals in every possible way at once, so that an answer can be exactly
// what the grammar describes, and never comes to a dead end.
class Matcher : public Constraint {
public:
    Matcher(std::shared_ptr<const CompiledGrammar> grammar, GrammarBudget request)
        : grammar_(std::move(grammar)), shared_(grammar_->shared()), request_(std::move(request)),
          chart_(grammar_->rules(), budget_, *request_), mask_(shared_.trie.mask_words()) {}

    std::span<const uint32_t> mask() override {
        if (state_ == masked_state_) {
            return mask_;
        }
        const Work work(*this);
        follow_lexer();
        masked_state_.reset();
        std::ranges::fill(mask_, 0);
        begun_.clear();
        for (const Lexeme lexeme : state_.open) {
            add_reach(lexeme, Lexer::token_start);
        }
        if (state_.row) {
            add_whole_tokens(*state_.row);
            pending_.emplace_back(*state_.row, Lexer::token_start);
        }
        while (!pending_.empty()) {
            const auto [row, places] = pending_.back();
            pending_.pop_back();
            for_each_terminal(row, [&, from = places](Lexeme lexeme) { add_reach(lexeme, from); });
        }
        if (std::ranges::all_of(mask_, [](uint32_t word) { return word == 0; })) {
            throw std::invalid_argument(
                "the model has no token for what the grammar needs next, which is a character that "
                "it cannot write or the end of the text; use another model or grammar");
        }
        masked_state_ = state_;
        return mask_;
    }

    void accept(int32_t token) override {
        if (token < 0 || static_cast<size_t>(token) >= shared_.tokens.size()) {
            throw std::invalid_argument(fmt::format("token {} is not in the vocabulary", token));
        }
        const Work work(*this);
        follow_lexer();
        request_->add_token(++length_);
        const bool was_complete = state_.row && chart_.accepts(*state_.row);
        const std::vector<Chart::Slot> as_token = slots_for_token(token);
        const std::string_view piece = shared_.pieces[token];
        finished_.clear();
        for (const char byte : piece) {
            end_terminals();
            move_on(static_cast<uint8_t>(byte));
        }
        if (piece.empty()) {
            if (as_token.empty() && was_complete &&
                std::ranges::count(shared_.tokens.end_tokens(), token) > 0) {
                return;
            }
            state_ = {};
        }
        finished_.insert(finished_.end(), as_token.begin(), as_token.end());
        end_terminals();
        if (state_.open.empty() && !state_.row) {
            throw std::invalid_argument(fmt::format("the grammar does not allow token {}", token));
        }
    }

private:
    // A terminal that has begun, and the expression for the rest of it.
    struct Lexeme {
        Chart::Slot slot;
        Regex rest;

        auto operator<=>(const Lexeme &) const = default;
    };

    struct State {
        std::vector<Lexeme> open;
        std::optional<Chart::Row> row; // if some terminal ends with the last byte

        bool operator==(const State &) const = default;
    };

    // Holds the lexer's lock, and replaces a lexer that has grown too large. The request pays for
    // the steps that are taken meanwhile, also if they end in an error.
    class Work {
    public:
        explicit Work(Matcher &matcher) : matcher_(matcher), lock_(matcher.shared_.mutex) {
            matcher.request_->check();
            SharedLexer &shared = matcher.shared_;
            if (shared.lexer->memory_bytes() > shared.max_bytes) {
                shared.lexer = std::make_shared<Lexer>(shared.trie);
                ++shared.generation;
            }
            matcher.budget_.renew();
            shared.lexer->budget().renew();
        }

        ~Work() {
            matcher_.request_->charge_steps(matcher_.budget_.spent(),
                                            matcher_.shared_.lexer->budget().spent());
        }

        Work(const Work &) = delete;
        Work &operator=(const Work &) = delete;

    private:
        Matcher &matcher_;
        std::scoped_lock<std::mutex> lock_;
    };

    // Moves the open terminals to the current lexer.
    void follow_lexer() {
        if (lexer_ != shared_.lexer) {
            std::vector<Regex> copies;
            for (Lexeme &lexeme : state_.open) {
                lexeme.rest = shared_.lexer->pool().import(lexer_->pool(), lexeme.rest, copies);
            }
            masked_state_.reset();
            lexer_ = shared_.lexer;
        }
    }

    template <class Visitor>
    void for_each_terminal(Chart::Row row, Visitor visit) {
        for (const Chart::Slot slot : chart_.slots(row)) {
            if (const Rules::Definition &terminal = chart_.terminal(slot);
                terminal.kind == Rules::Kind::text) {
                visit(Lexeme{slot, grammar_->in_lexer(terminal.value)});
            }
        }
    }

    // Returns null for a terminal that is text.
    const IntervalSet *tokens_of(Chart::Slot slot) const {
        const Rules::Definition &terminal = chart_.terminal(slot);
        return terminal.kind == Rules::Kind::tokens ? &grammar_->rules().token_sets[terminal.value]
                                                    : nullptr;
    }

    // The parser is asked only if the terminal can end within a token.
    void add_reach(Lexeme lexeme, Lexer::Places from) {
        const Lexer::Reach &reach = lexer_->reach(lexeme.rest, from);
        lexer_->add_tokens(reach, mask_);
        if (reach.ends != Lexer::nowhere) {
            const Beginning next = {chart_.scan({&lexeme.slot, 1}), reach.ends};
            if (begun_.insert(next).second) {
                pending_.push_back(next);
            }
        }
    }

    void add_whole_tokens(Chart::Row row) {
        for (const Chart::Slot slot : chart_.slots(row)) {
            if (const IntervalSet *tokens = tokens_of(slot)) {
                budget_.spend(tokens->intervals().size() + mask_.size() / 64);
                for (const Interval interval : tokens->intervals()) {
                    set_tokens(mask_, interval);
                }
            }
        }
        if (chart_.accepts(row)) {
            for (const int32_t token : shared_.tokens.end_tokens()) {
                set_token(mask_, token);
            }
        }
    }

    std::vector<Chart::Slot> slots_for_token(int32_t token) const {
        std::vector<Chart::Slot> slots;
        if (state_.row) {
            for (const Chart::Slot slot : chart_.slots(*state_.row)) {
                const IntervalSet *tokens = tokens_of(slot);
                if (tokens && tokens->contains(static_cast<uint32_t>(token))) {
                    slots.push_back(slot);
                }
            }
        }
        return slots;
    }

    // Leaves the terminals that end with the byte in `finished_`.
    void move_on(uint8_t byte) {
        std::vector<Lexeme> &open = state_.open;
        if (const auto row = std::exchange(state_.row, std::nullopt)) {
            for_each_terminal(*row, [&](Lexeme lexeme) { open.push_back(lexeme); });
        }
        budget_.spend(2 * open.size());
        for (Lexeme &lexeme : open) {
            const Edge edge = lexer_->pool().transitions(lexeme.rest).on(byte);
            lexeme.rest = edge.target;
            if (edge.accepts) {
                finished_.push_back(lexeme.slot);
            }
        }
        std::erase_if(open, [](Lexeme lexeme) {
            return lexeme.rest == nothing || lexeme.rest == empty_text;
        });
        std::ranges::sort(open);
        open.erase(std::unique(open.begin(), open.end()), open.end());
    }

    void end_terminals() {
        if (!finished_.empty()) {
            state_.row = chart_.scan(finished_);
            finished_.clear();
        }
    }

    // The terminals of a row may begin at these places within tokens.
    using Beginning = std::pair<Chart::Row, Lexer::Places>;

    std::shared_ptr<const CompiledGrammar> grammar_;
    SharedLexer &shared_;
    std::shared_ptr<Lexer> lexer_; // the one to which the expressions of `state_` belong
    GrammarBudget request_;
    size_t length_ = 0; // in tokens
    Budget budget_{max_token_steps};
    Chart chart_;
    State state_ = {{}, Chart::first_row};
    std::optional<State> masked_state_; // the state for which `mask_` was made
    std::vector<uint32_t> mask_;

    std::vector<Chart::Slot> finished_;
    std::vector<Beginning> pending_;
    std::set<Beginning> begun_;
};

std::unique_ptr<Constraint> CompiledGrammar::start(GrammarBudget budget) const {
    return std::make_unique<Matcher>(shared_from_this(), std::move(budget));
}

} // namespace

std::shared_ptr<const Grammar> make_grammar(std::unique_ptr<const Rules> rules,
                                            std::shared_ptr<SharedLexer> shared) {
    return std::make_shared<CompiledGrammar>(std::move(rules), std::move(shared));
}

} // namespace backplane::grammar
