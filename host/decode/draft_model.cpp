#include "draft_model.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

namespace backplane {
namespace {

constexpr double hoped_chance = 0.7;
constexpr double guess_weight = 1.0 / 16;

// With this, a model that is always wrong is tried about once in 40 steps.
constexpr double hope_weight = 1.0 / 1024;

} // namespace

// Models of one family differ in their padding and in the names of a few control tokens.
void check_same_vocabulary(const Model &model, const Model &draft_model) {
    const StringList &ours = model.metadata.get_strings("tokenizer.ggml.tokens");
    const StringList &theirs = draft_model.metadata.get_strings("tokenizer.ggml.tokens");
    size_t same = 0;
    for (size_t id = 0; id < std::min(ours.size(), theirs.size()); ++id) {
        same += ours[id] == theirs[id] ? 1 : 0;
    }
    if (10 * same < 9 * std::max(ours.size(), theirs.size())) {
        throw std::invalid_argument(fmt::format("{} cannot draft for {}: it has only {} of that "
                                                "model's {} tokens, among {} of its own; "
                                                "give -md a smaller model of the same family",
                                                draft_model.path.string(), model.path.string(),
                                                same, ours.size(), theirs.size()));
    }
}

DraftModel::DraftModel(Engine &engine, uint32_t vocabulary_size)
    : engine_(engine), sequences_(engine.sequences()), vocabulary_size_(vocabulary_size),
      prefixes_(sequences_), usual_chance_(hoped_chance) {
    for (size_t level = 0; level < sureness_levels; ++level) {
        chance_by_sureness_[level] = (static_cast<double>(level) + 1) / (sureness_levels + 1);
    }
}

DraftModel::~DraftModel() {
    while (!answers_.empty()) {
        forget(answers_.begin()->first, {});
    }
}

void DraftModel::begin(const Draft &draft) {
    Answer &answer = answers_[draft.request];
    if (!answer.guesses.empty() && answer.text_length == draft.text.tokens.size()) {
        answer.can_grow = false; // The step that tells whether they are right is still in flight.
        return;
    }
    settle(answer, draft.text);
    answer.can_grow = draft.text.tokens.size() + draft.max_length <= engine_.context();
}

// Judges the guesses by the text, and leaves the sequence with nothing but a part of that text.
void DraftModel::settle(Answer &answer, const PrefixKey &text) {
    size_t length = std::min(answer.text_length, text.tokens.size());
    for (const Guess &guess : answer.guesses) {
        if (length == text.tokens.size()) {
            break;
        }
        const bool is_right = guess.token == text.tokens[length];
        move_towards(chance_by_sureness_[guess.sureness], is_right ? 1 : 0, guess_weight);
        move_towards(usual_chance_, is_right ? 1 : 0, guess_weight);
        if (!is_right) {
            break;
        }
        ++length;
    }
    answer.guesses.clear();
    answer.text_length = text.tokens.size();
    if (answer.fork) {
        sequences_.truncate(*answer.fork, 0);
        answer.fork.reset();
    }
    if (answer.sequence) {
        sequences_.truncate(*answer.sequence, length);
    }
}

DraftChances DraftModel::chances(const Draft &draft) const {
    const Answer &answer = answers_.at(draft.request);
    DraftChances chances{};
    double chance = 1;
    for (size_t at = 0; at < (answer.can_grow ? draft.max_length : answer.guesses.size()); ++at) {
        chance *= at < answer.guesses.size() ? chance_by_sureness_[answer.guesses[at].sureness]
                                             : usual_chance_;
        chances[at] = chance;
    }
    return chances;
}

bool DraftModel::extend(std::span<Draft> drafts) {
    std::vector<int32_t> tokens;
    tokens.reserve(engine_.batch()); // so that the feeds can point into it
    std::vector<Feed> feeds;
    std::vector<Draft *> predicted;
    for (Draft &draft : drafts) {
        Answer &answer = answers_.at(draft.request);
        if (const std::optional<Feed> feed = next_feed(draft, answer, tokens)) {
            feeds.push_back(*feed);
            if (feed->predictions != 0) {
                predicted.push_back(&draft);
            }
        }
        answer.can_grow = false;
    }
    if (feeds.empty() || !make_room(feeds)) {
        return false;
    }
    engine_.submit(feeds);
    for (auto next = predicted.begin(); const Prediction &prediction : engine_.wait_unchecked()) {
        Draft &draft = **next++;
        const int32_t token = prediction.best();
        const double probability = std::exp(prediction.score(token));
        if (probability > 0 && static_cast<uint32_t>(token) < vocabulary_size_) { // and no NaN
            const double level = std::min(probability * sureness_levels, sureness_levels - 1.0);
            Answer &answer = answers_.at(draft.request);
            answer.guesses.push_back({token, static_cast<size_t>(level)});
            answer.can_grow = answer.guesses.size() < draft.max_length;
            draft.tokens.push_back(token);
        }
    }
    return tokens.size() <= (1 + max_draft_tokens) * feeds.size();
}

// Appends to `tokens` the answer's last guess, or else what the model has yet to read of its text.
std::optional<Feed> DraftModel::next_feed(const Draft &draft, Answer &answer,
                                          std::vector<int32_t> &tokens) {
    const size_t room = engine_.batch() - tokens.size();
    if (!answer.can_grow || draft.max_length == 0 || room == 0) {
        return std::nullopt;
    }
    if (!answer.guesses.empty()) {
        if (!answer.fork && (sequences_.has_state() || sequences_.has_window())) {
            answer.fork = sequences_.copy(*answer.sequence);
        }
        tokens.push_back(answer.guesses.back().token);
        return Feed{answer.fork.value_or(*answer.sequence), std::span(tokens).last(1)};
    }

    const std::vector<int32_t> &text = draft.text.tokens;
    if (!answer.sequence) {
        const Prefix start = prefixes_.find(draft.text, text.size() - 1).start;
        answer.sequence =
            start.length == 0 ? sequences_.unused_number() : sequences_.copy(start.sequence);
        sequences_.truncate(*answer.sequence, start.length);
    }
    const auto unread =
        std::span(text).subspan(sequences_.truncate(*answer.sequence, text.size() - 1));
    const size_t count = std::min(unread.size(), room);
    for (const int32_t token : unread.first(count)) {
        // Any token may stand for one that this model lacks, since a wrong draft does no harm.
        tokens.push_back(static_cast<uint32_t>(token) < engine_.vocabulary_size() ? token : 0);
    }
    return Feed{*answer.sequence, std::span(tokens).last(count), count == unread.size() ? 1U : 0U};
}

bool DraftModel::make_room(std::span<const Feed> feeds) {
    std::vector<Growth> growths;
    for (const Feed &feed : feeds) {
        growths.push_back({feed.sequence, feed.tokens.size()});
    }
    return prefixes_.make_room(sequences_.pages_needed(growths));
}

void DraftModel::hope() {
    move_towards(usual_chance_, std::max(usual_chance_, hoped_chance), hope_weight);
}

void DraftModel::forget(uint64_t request, const PrefixKey &text) {
    if (const auto node = answers_.extract(request)) {
        Answer &answer = node.mapped();
        settle(answer, text);
        if (answer.sequence) {
            prefixes_.save(*answer.sequence, text);
            sequences_.truncate(*answer.sequence, 0);
        }
    }
}

} // namespace backplane
