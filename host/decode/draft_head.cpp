#include "draft_head.hpp"

#include <algorithm>
#include <utility>

namespace backplane {
namespace {

// The head reads its rows once so many wait. Where it cannot, as while prompts take the steps, it
// loses the oldest of twice as many. Its later drafts are then a little worse.
constexpr size_t patience = 128;

} // namespace

DraftHead::DraftHead(const Engine &engine)
    : Guesser(engine.vocabulary_size()), head_(*engine.head()), width_(head_.hidden_width()),
      batch_(engine.batch()) {}

void DraftHead::keep_last(Rows &rows, size_t count) const {
    const size_t kept = std::min(count * width_, rows.waiting.size());
    rows.waiting.erase(rows.waiting.begin(), rows.waiting.end() - static_cast<ptrdiff_t>(kept));
}

void DraftHead::record_hidden(uint64_t request, size_t position, std::span<const float> row) {
    Rows &rows = rows_[request];
    if (position != rows.end || !head_.has_cache()) {
        rows.waiting.clear();
    } else if (waiting_count(rows) == 2 * patience) {
        keep_last(rows, patience);
    }
    rows.waiting.insert(rows.waiting.end(), row.begin(), row.end());
    rows.end = position + 1;
}

bool DraftHead::can_begin(const Draft &draft) const {
    const auto found = rows_.find(draft.request);
    return found != rows_.end() && !found->second.waiting.empty() &&
           found->second.end + 1 == draft.text.tokens.size();
}

bool DraftHead::is_behind() const {
    return std::ranges::any_of(
        rows_, [&](const auto &entry) { return waiting_count(entry.second) >= patience; });
}

// Returns the oldest rows that wait, as many as are this answer's share of a step.
HeadFeed DraftHead::waiting_feed(const Draft &draft, size_t answers) {
    const Rows &rows = rows_.at(draft.request);
    const size_t first = rows.end - waiting_count(rows);
    const size_t count = std::min(waiting_count(rows), batch_ / answers);
    return {.sequence = draft.sequence,
            .first = static_cast<uint32_t>(first),
            .tokens = std::span(draft.text.tokens).subspan(first + 1, count),
            .hidden = std::span(rows.waiting).first(count * width_),
            .guesses = count == waiting_count(rows)};
}

// The last row goes on waiting, since a draft begins with it.
void DraftHead::catch_up(std::span<const Draft> drafts) {
    std::vector<HeadFeed> feeds;
    std::vector<Rows *> read;
    for (const Draft &draft : drafts) {
        if (rows_.contains(draft.request) && waiting_count(rows_.at(draft.request)) > 1) {
            feeds.emplace_back(waiting_feed(draft, drafts.size())).guesses = false;
            read.push_back(&rows_.at(draft.request));
        }
    }
    if (!feeds.empty()) {
        head_.run(feeds);
    }
    for (size_t i = 0; i < feeds.size(); ++i) {
        keep_last(*read[i], std::max<size_t>(waiting_count(*read[i]) - feeds[i].tokens.size(), 1));
    }
}

bool DraftHead::extend(std::span<Draft> drafts) {
    std::vector<HeadFeed> feeds;
    std::vector<Draft *> fed;
    size_t tokens = 0;
    for (Draft &draft : drafts) {
        Attempt &own = attempt(draft);
        if (!std::exchange(own.can_grow, false) || draft.max_length == 0) {
            continue;
        }
        const Rows &rows = rows_.at(draft.request);
        const auto position =
            static_cast<uint32_t>(rows.end - 1 + (head_.has_cache() ? own.guesses.size() : 0));
        if (position < head_.end_of(draft.sequence)) {
            feeds.push_back(own.guesses.empty() ? waiting_feed(draft, drafts.size())
                                                : HeadFeed{draft.sequence,
                                                           position,
                                                           {&own.guesses.back().token, 1},
                                                           rows.guessed});
            fed.push_back(&draft);
            tokens += feeds.back().tokens.size();
        }
    }
    if (feeds.empty()) {
        return false;
    }
    const std::vector<HeadGuess> guesses = head_.run(feeds);
    auto guess = guesses.begin();
    for (size_t i = 0; i < feeds.size(); ++i) {
        Rows &rows = rows_.at(fed[i]->request);
        if (attempt(*fed[i]).guesses.empty()) {
            keep_last(rows, waiting_count(rows) - feeds[i].tokens.size());
        }
        if (feeds[i].guesses) {
            rows.guessed.assign(guess->hidden.begin(), guess->hidden.end());
            add_guess(*fed[i], guess->token, guess->probability);
            ++guess;
        }
    }
    return tokens <= (1 + max_draft_tokens) * feeds.size();
}

} // namespace backplane
