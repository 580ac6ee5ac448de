#include "draft_model.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/core.h>

namespace backplane {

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
    : Guesser(vocabulary_size), engine_(engine), sequences_(engine.sequences()),
      prefixes_(sequences_) {}

DraftModel::~DraftModel() {
    for (const auto &[request, reading] : readings_) {
        sequences_.truncate(reading.fork.value_or(reading.sequence), 0);
        sequences_.truncate(reading.sequence, 0);
    }
}

bool DraftModel::can_begin(const Draft &draft) const {
    return draft.text.tokens.size() + draft.max_length <= engine_.context();
}

void DraftModel::rewind(uint64_t request, size_t length) {
    if (const auto found = readings_.find(request); found != readings_.end()) {
        if (const std::optional<uint32_t> fork = std::exchange(found->second.fork, std::nullopt)) {
            sequences_.truncate(*fork, 0);
        }
        sequences_.truncate(found->second.sequence, length);
    }
}

void DraftModel::release(uint64_t request, const PrefixKey &text) {
    if (const auto node = readings_.extract(request)) {
        prefixes_.save(node.mapped().sequence, text);
        sequences_.truncate(node.mapped().sequence, 0);
    }
}

bool DraftModel::extend(std::span<Draft> drafts) {
    std::vector<int32_t> tokens;
    tokens.reserve(engine_.batch()); // so that the feeds can point into it
    std::vector<Feed> feeds;
    std::vector<Draft *> predicted;
    for (Draft &draft : drafts) {
        if (const std::optional<Feed> feed = next_feed(draft, tokens)) {
            feeds.push_back(*feed);
            if (feed->predictions != 0) {
                predicted.push_back(&draft);
            }
        }
        attempt(draft).can_grow = false;
    }
    if (feeds.empty() || !make_room(feeds)) {
        return false;
    }
    engine_.submit(feeds);
    for (auto next = predicted.begin(); const Prediction &prediction : engine_.wait_unchecked()) {
        const int32_t token = prediction.best();
        add_guess(**next++, token, std::exp(prediction.score(token)));
    }
    return tokens.size() <= (1 + max_draft_tokens) * feeds.size();
}

// Appends to `tokens` the answer's last guess, or else what the model has yet to read of its text.
std::optional<Feed> DraftModel::next_feed(const Draft &draft, std::vector<int32_t> &tokens) {
    const Attempt &own = attempt(draft);
    const size_t room = engine_.batch() - tokens.size();
    if (!own.can_grow || draft.max_length == 0 || room == 0) {
        return std::nullopt;
    }
    const std::vector<int32_t> &text = draft.text.tokens;
    if (!readings_.contains(draft.request)) {
        const Prefix start = prefixes_.find(draft.text, text.size() - 1).start;
        const uint32_t sequence =
            start.length == 0 ? sequences_.unused_number() : sequences_.copy(start.sequence);
        sequences_.truncate(sequence, start.length);
        readings_[draft.request].sequence = sequence;
    }
    Reading &reading = readings_.at(draft.request);
    if (!own.guesses.empty()) {
        if (!reading.fork && (sequences_.has_state() || sequences_.has_window())) {
            reading.fork = sequences_.copy(reading.sequence);
        }
        tokens.push_back(own.guesses.back().token);
        return Feed{reading.fork.value_or(reading.sequence), std::span(tokens).last(1)};
    }

    const auto unread =
        std::span(text).subspan(sequences_.truncate(reading.sequence, text.size() - 1));
    const size_t count = std::min(unread.size(), room);
    for (const int32_t token : unread.first(count)) {
        // Any token may stand for one that this model lacks, since a wrong draft does no harm.
        tokens.push_back(static_cast<uint32_t>(token) < engine_.vocabulary_size() ? token : 0);
    }
    return Feed{reading.sequence, std::span(tokens).last(count), count == unread.size() ? 1U : 0U};
}

bool DraftModel::make_room(std::span<const Feed> feeds) {
    std::vector<Growth> growths;
    for (const Feed &feed : feeds) {
        growths.push_back({feed.sequence, feed.tokens.size()});
    }
    return prefixes_.make_room(sequences_.pages_needed(growths));
}

} // namespace backplane
