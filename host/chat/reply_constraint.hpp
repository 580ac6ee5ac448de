// Constrains a whole reply: reasoning that is free, and then an answer or calls of tools.
#pragma once

#include "reply_decoder.hpp"

namespace backplane {

// What a reply must keep to, beside the tools of its ReplyOptions.
struct ReplyRules {
    std::optional<GrammarSource> grammar;
    std::optional<size_t> reasoning_budget;
};

// Makes the constraints for one model. Any thread may use it.
class ReplyConstraints {
public:
    // Gives the constraint of one answer, which draws on the budget of its request.
    using Maker = std::function<std::unique_ptr<Constraint>(const GrammarBudget &)>;

    ReplyConstraints(const Tokenizer &tokenizer, std::span<const int32_t> end_tokens,
                     size_t vocabulary_size);

    // Returns whether such a reply may need a constraint.
    static bool are_needed(const ReplyOptions &options, const ReplyRules &rules) {
        return rules.grammar || options.callable_tools() ||
               (rules.reasoning_budget && options.splits_reasoning);
    }

    // Compiles the grammars of the replies to a prompt, and throws as GrammarCompiler does. This
    // object must outlive the maker and its constraints.
    Maker prepare(std::string_view prompt, const ReplyOptions &options,
                  const ReplyRules &rules) const;

private:
    struct Plan;
    class Follower;

    std::shared_ptr<const Grammar> compile_lark(std::string_view start) const;
    std::string lark_of(std::string_view pattern) const;
    void plan_openings(std::string_view prompt, Plan &plan) const;

    Tokenizer tokenizer_;
    GrammarCompiler compiler_;
    std::vector<uint32_t> all_but_ends_; // a mask
    std::vector<int32_t> line_breaks_;
    std::vector<int32_t> tag_overruns_; // whose text goes on after the bracket that may close a tag
};

} // namespace backplane
