#include "guesser.hpp"

#include <algorithm>

namespace backplane {
namespace {

constexpr double hoped_chance = 0.7;
constexpr double guess_weight = 1.0 / 16;

// With this, a guesser that is always wrong is tried about once in 40 steps.
constexpr double hope_weight = 1.0 / 1024;

} // namespace

Guesser::Guesser(uint32_t vocabulary_size)
    : vocabulary_size_(vocabulary_size), usual_chance_(hoped_chance) {
    for (size_t level = 0; level < sureness_levels; ++level) {
        chance_by_sureness_[level] = (static_cast<double>(level) + 1) / (sureness_levels + 1);
    }
}

void Guesser::begin(const Draft &draft) {
    Attempt &own = attempts_[draft.request];
    if (!own.guesses.empty() && own.text_length == draft.text.tokens.size()) {
        own.can_grow = false; // The step that tells whether they are right is still in flight.
        return;
    }
    settle(draft.request, draft.text);
    own.can_grow = can_begin(draft);
}

// Judges the guesses by the text, and keeps nothing but a part of that text.
void Guesser::settle(uint64_t request, const PrefixKey &text) {
    Attempt &own = attempts_.at(request);
    size_t length = std::min(own.text_length, text.tokens.size());
    for (const Guess &guess : own.guesses) {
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
    own.guesses.clear();
    own.text_length = text.tokens.size();
    rewind(request, length);
}

DraftChances Guesser::chances(const Draft &draft) const {
    const Attempt &own = attempts_.at(draft.request);
    DraftChances chances{};
    double chance = 1;
    for (size_t at = 0; at < (own.can_grow ? draft.max_length : own.guesses.size()); ++at) {
        chance *=
            at < own.guesses.size() ? chance_by_sureness_[own.guesses[at].sureness] : usual_chance_;
        chances[at] = chance;
    }
    return chances;
}

void Guesser::add_guess(Draft &draft, int32_t token, double probability) {
    if (probability > 0 && static_cast<uint32_t>(token) < vocabulary_size_) {
        const double level = std::min(probability * sureness_levels, sureness_levels - 1.0);
        Attempt &own = attempt(draft);
        own.guesses.push_back({token, static_cast<size_t>(level)});
        own.can_grow = own.guesses.size() < draft.max_length;
        draft.tokens.push_back(token);
    }
}

void Guesser::hope() {
    move_towards(usual_chance_, std::max(usual_chance_, hoped_chance), hope_weight);
}

void Guesser::forget(uint64_t request, const PrefixKey &text) {
    if (attempts_.contains(request)) {
        settle(request, text);
        attempts_.erase(request);
    }
    release(request, text);
}

} // namespace backplane
