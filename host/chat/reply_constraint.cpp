#include "reply_constraint.hpp"

#include <algorithm>
#include <deque>

#include <fmt/core.h>

#include "partial_match.hpp"
#include "tool_grammar.hpp"

namespace backplane {
namespace {

using Mask = std::span<const uint32_t>;
using GrammarPointer = std::shared_ptr<const Grammar>;

// Models put an empty line between their reasoning and their answer, in one token or two.
constexpr size_t max_line_break_tokens = 2;

// The budget gives way by so many tokens if that completes a character.
constexpr size_t max_continuation_bytes = 3;

bool mask_allows(Mask mask, int32_t token) {
    return (mask[static_cast<size_t>(token) / 32] >> (token % 32) & 1) != 0;
}

void set_in_mask(std::vector<uint32_t> &mask, int32_t token, bool is_allowed) {
    uint32_t &word = mask[static_cast<size_t>(token) / 32];
    const uint32_t bit = uint32_t{1} << (token % 32);
    word = is_allowed ? word | bit : word & ~bit;
}

} // namespace

struct ReplyConstraints::Plan {
    ReasoningSplitter splitter; // as it stands after the prompt
    std::optional<size_t> budget;

    // A null grammar is a way that the reply cannot take.
    GrammarPointer reasoning_opening{};
    GrammarPointer answer_header{}; // of a channel
    GrammarPointer answer{};
    GrammarPointer calls{};

    bool has_free_answer = false;     // Any text will do, and no grammar has to follow it.
    std::optional<int32_t> trigger{}; // begins the calls within such a text
    bool may_end_in_reasoning = false;
};

// Reads the reply as the ReplyDecoder will, to know where the reasoning begins and ends. Elsewhere
// it follows every grammar that the reply still fits, and allows what any of them allows.
class ReplyConstraints::Follower final : public Constraint {
public:
    Follower(const ReplyConstraints &model, std::shared_ptr<const Plan> plan, GrammarBudget work)
        : model_(model), plan_(std::move(plan)), work_(std::move(work)),
          splitter_(plan_->splitter) {
        if (is_reasoning()) {
            check_budget();
        } else {
            begin_reply();
            add_branch(plan_->reasoning_opening);
        }
    }

    Mask mask() override {
        if (!forced_.empty()) {
            mask_.assign(model_.all_but_ends_.size(), 0);
            set_in_mask(mask_, forced_.front(), true);
            return mask_;
        }
        if (is_reasoning()) {
            return plan_->may_end_in_reasoning ? Mask() : reasoning_mask();
        }
        if (is_free_) {
            return {};
        }
        if (branches_.size() == 1 && line_breaks_left_ == 0) {
            return branches_.front().mask();
        }
        mask_.assign(model_.all_but_ends_.size(), 0);
        for (Branch &branch : branches_) {
            std::ranges::transform(branch.mask(), mask_, mask_.begin(), std::bit_or());
        }
        for (const int32_t token :
             line_breaks_left_ > 0 ? model_.line_breaks_ : std::vector<int32_t>()) {
            set_in_mask(mask_, token, true);
        }
        return mask_;
    }

    void accept(int32_t token) override {
        const Place before = splitter_.place();
        splitter_.push(token);
        const Place place = splitter_.place();
        if (place == Place::reasoning) {
            if (!forced_.empty()) {
                forced_.pop_front();
            }
            reasoning_tokens_ += before == Place::reasoning ? 1 : 0;
            check_budget();
        } else if (before == Place::reasoning ||
                   (place == Place::channel_header && before != place)) {
            forced_.clear();
            begin_reply();
            line_breaks_left_ = splitter_.has_channels() ? 0 : max_line_break_tokens;
        } else if (before == Place::channel_header && place == Place::answer &&
                   !splitter_.is_in_call()) {
            branches_.clear();
            add_answer();
        } else {
            follow(token);
        }
    }

private:
    using Place = ReasoningSplitter::Place;

    struct Branch {
        Mask mask() { return last_mask.empty() ? last_mask = constraint->mask() : last_mask; }

        std::unique_ptr<Constraint> constraint;
        Mask last_mask{}; // is empty until it is asked for
    };

    bool is_reasoning() const { return splitter_.place() == Place::reasoning; }

    void add_branch(const GrammarPointer &grammar) {
        if (grammar && !is_free_) {
            branches_.push_back({grammar->start(work_)});
        }
    }

    void add_answer() {
        is_free_ = plan_->has_free_answer;
        add_branch(plan_->answer);
    }

    void begin_reply() {
        branches_.clear();
        is_free_ = false;
        if (splitter_.has_channels()) {
            add_branch(plan_->answer_header);
        } else {
            add_answer();
        }
        add_branch(plan_->calls);
    }

    void follow(int32_t token) {
        if (is_free_ && token == plan_->trigger) {
            is_free_ = false;
            add_branch(plan_->calls);
        }
        if (line_breaks_left_ > 0 && std::ranges::count(model_.line_breaks_, token) != 0) {
            --line_breaks_left_; // The splitter drops it.
            return;
        }
        line_breaks_left_ = 0;
        std::erase_if(branches_,
                      [&](Branch &branch) { return !mask_allows(branch.mask(), token); });
        if (branches_.empty() && !is_free_) {
            throw std::invalid_argument("the answer so far does not follow its grammar");
        }
        for (Branch &branch : branches_) {
            branch.constraint->accept(token);
            branch.last_mask = {};
        }
    }

    void check_budget() {
        if (plan_->budget && forced_.empty() && reasoning_tokens_ >= *plan_->budget &&
            (!splitter_.is_inside_character() ||
             reasoning_tokens_ - *plan_->budget >= max_continuation_bytes)) {
            std::string_view tag = splitter_.closing_tag();
            if (!model_.tokenizer_.find_marker(tag)) {
                tag.remove_prefix(splitter_.start_of_closing_tag().size());
            }
            const std::vector<int32_t> closing =
                model_.tokenizer_.encode(tag, {.add_bos = false, .parse_special = true});
            forced_.assign(closing.begin(), closing.end());
        }
    }

    // A token that ends a tag of plain text must not begin the answer too, unseen by any grammar.
    Mask reasoning_mask() {
        if (splitter_.start_of_closing_tag().empty()) {
            return model_.all_but_ends_;
        }
        mask_ = model_.all_but_ends_;
        for (const int32_t token : model_.tag_overruns_) {
            if (!ReasoningSplitter(splitter_).push(token).answer.empty()) {
                set_in_mask(mask_, token, false);
            }
        }
        return mask_;
    }

    const ReplyConstraints &model_;
    std::shared_ptr<const Plan> plan_;
    GrammarBudget work_;
    ReasoningSplitter splitter_;
    std::vector<Branch> branches_;
    bool is_free_ = false;
    size_t line_breaks_left_ = 0;
    size_t reasoning_tokens_ = 0;
    std::deque<int32_t> forced_; // the rest of the tag that ends the reasoning
    std::vector<uint32_t> mask_;
};

ReplyConstraints::ReplyConstraints(const Tokenizer &tokenizer, std::span<const int32_t> end_tokens,
                                   size_t vocabulary_size)
    : tokenizer_(tokenizer), compiler_(tokenizer, end_tokens, vocabulary_size),
      all_but_ends_((vocabulary_size + 31) / 32) {
    for (int32_t id = 0; static_cast<size_t>(id) < std::min(vocabulary_size, tokenizer.size());
         ++id) {
        set_in_mask(all_but_ends_, id, !tokenizer.ends_generation(id));
        const std::string piece = tokenizer.piece(id);
        if (piece == "\n" || piece == "\n\n") {
            line_breaks_.push_back(id);
        }
        const std::string_view text = without_trailing_spaces(piece);
        if (!text.empty() && text.find_first_of(">]") < text.size() - 1) {
            tag_overruns_.push_back(id);
        }
    }
}

ReplyConstraints::Maker ReplyConstraints::prepare(std::string_view prompt,
                                                  const ReplyOptions &options,
                                                  const ReplyRules &rules) const {
    const GrammarPointer answer = rules.grammar ? compiler_.compile(*rules.grammar) : nullptr;
    if (!options.splits_reasoning) {
        return
            [answer](const GrammarBudget &work) { return answer ? answer->start(work) : nullptr; };
    }
    const std::shared_ptr<const ToolSet> tools = options.callable_tools();
    const auto plan =
        std::make_shared<Plan>(Plan{{tokenizer_, prompt, tools}, rules.reasoning_budget});
    const bool has_channels = plan->splitter.has_channels();
    const bool needs_call = tools && tools->choice == ToolChoice::required;
    plan->answer = needs_call ? nullptr : answer;
    plan->has_free_answer = plan->may_end_in_reasoning = !needs_call && !answer;

    if (tools && (tools->format.place == ToolFormat::Place::header) == has_channels) {
        plan->trigger = tools->trigger();

        // Where no token announces the calls, their grammar has to follow the text as well.
        const bool follows_text = plan->has_free_answer && !plan->trigger && !has_channels;
        plan->calls = compile_calls(*tools, follows_text, compiler_);
        plan->has_free_answer = plan->has_free_answer && !follows_text;
    } else if (needs_call) {
        throw std::invalid_argument("this model cannot call a tool in the middle of a message; end "
                                    "the messages with one that is not the assistant's");
    }
    plan_openings(prompt, *plan);
    return [this, plan](const GrammarBudget &work) {
        return std::make_unique<Follower>(*this, plan, work);
    };
}

void ReplyConstraints::plan_openings(std::string_view prompt, Plan &plan) const {
    if (plan.splitter.has_channels()) {
        const std::string start =
            fmt::format("({})? {}", lark_of("<|start|>assistant"), lark_of("<|channel|>"));
        plan.reasoning_opening = compile_lark(start + lark_of("analysis<|message|>"));
        if (plan.answer || plan.has_free_answer) {
            // Before a call, the model may tell the user what it is about to do, as commentary.
            plan.answer_header = compile_lark(
                fmt::format(R"({} ("final" (" "? {})?{}){})", start, lark_of("<|constrain|>json"),
                            plan.has_free_answer && plan.calls ? R"( | "commentary")" : "",
                            lark_of("<|message|>")));
        }
        return;
    }
    for (const auto &[opening, closing] : reasoning_tags) {
        const bool is_known =
            tokenizer_.find_marker(closing) || prompt.find(closing) != std::string_view::npos;
        if (is_known && !without_trailing_spaces(prompt).ends_with(closing)) {
            plan.reasoning_opening = compile_lark(lark_of(opening));
            return;
        }
    }
}

std::shared_ptr<const Grammar> ReplyConstraints::compile_lark(std::string_view start) const {
    return compiler_.compile({GrammarSource::Kind::lark, fmt::format("start: {}\n", start)});
}

std::string ReplyConstraints::lark_of(std::string_view pattern) const {
    std::string lark;
    for (const Step &step : steps_of(pattern)) {
        lark += " " + lark_word(step.text, tokenizer_.find_marker(step.text));
    }
    return lark;
}

} // namespace backplane
