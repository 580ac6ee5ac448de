#include "conversation.hpp"

#include <algorithm>
#include <span>

namespace backplane {
namespace {

// A model may cut its answer into other tokens than the tokenizer would, and the cache holds the
// model's. So `tokens` gets those of `computed` for as long as both spell the same text.
std::vector<int32_t> with_computed_start(std::span<const int32_t> tokens,
                                         std::span<const int32_t> computed,
                                         const Tokenizer &tokenizer) {
    struct Reader {
        std::span<const int32_t> tokens;
        size_t position = 0;
        size_t agreed = 0;   // where both last stood between tokens, with the same text behind
        std::string ahead{}; // the text since then
    };
    Reader fresh{tokens};
    Reader old{computed};
    while (true) {
        if (fresh.ahead == old.ahead) {
            const auto [first, second] = std::ranges::mismatch(tokens.subspan(fresh.position),
                                                               computed.subspan(old.position));
            fresh.agreed = fresh.position = static_cast<size_t>(first - tokens.begin());
            old.agreed = old.position = static_cast<size_t>(second - computed.begin());
            fresh.ahead = old.ahead = "";
        }
        Reader &behind = fresh.ahead.size() < old.ahead.size() ? fresh : old;
        const Reader &other = &behind == &fresh ? old : fresh;
        if (behind.position == behind.tokens.size() || !other.ahead.starts_with(behind.ahead)) {
            break;
        }
        const std::string piece = tokenizer.piece(behind.tokens[behind.position++]);
        if (piece.empty()) { // a control token, which equals only itself
            break;
        }
        behind.ahead += piece;
    }
    std::vector<int32_t> result(computed.begin(), computed.first(old.agreed).end());
    result.insert(result.end(), tokens.subspan(fresh.agreed).begin(), tokens.end());
    return result;
}

} // namespace

void Conversation::add_answer(ChatMessage message, std::vector<int32_t> computed) {
    add(std::move(message));
    computed_ = std::move(computed);
}

TextPrompt Conversation::prompt() const {
    TextPrompt result = template_.apply(messages_, options_);
    result.tokens = with_computed_start(result.tokens, computed_, tokenizer_);
    return result;
}

// Each try renders the whole text. Its length is close to linear in the number of turns, so
// interpolation needs only a few tries; bisection takes over where it is not.
size_t Conversation::shorten_to(size_t token_count) {
    constexpr size_t max_interpolations = 5;
    const auto first = std::ranges::find(messages_, "user", &ChatMessage::role) - messages_.begin();
    const auto without_turns = [&](size_t turns) {
        std::vector<ChatMessage> kept(messages_.begin(), messages_.begin() + first);
        kept.insert(kept.end(), messages_.begin() + first + 2 * static_cast<ptrdiff_t>(turns),
                    messages_.end());
        return kept;
    };
    struct Try {
        size_t turns;
        size_t tokens;
    };
    const auto measure = [&](size_t turns) {
        return Try{turns, template_.apply(without_turns(turns), options_).tokens.size()};
    };

    Try too_few{0, prompt().tokens.size()};
    if (too_few.tokens <= token_count || std::ssize(messages_) - first <= 2) {
        return 0;
    }
    Try enough = measure(static_cast<size_t>(std::ssize(messages_) - first - 1) / 2);
    for (size_t tries = 0; enough.tokens <= token_count && enough.turns - too_few.turns > 1;
         ++tries) {
        const size_t range = enough.turns - too_few.turns;
        const size_t step = tries < max_interpolations ? range * (too_few.tokens - token_count) /
                                                             (too_few.tokens - enough.tokens)
                                                       : range / 2;
        const Try next = measure(too_few.turns + std::clamp<size_t>(step, 1, range - 1));
        (next.tokens <= token_count ? enough : too_few) = next;
    }
    messages_ = without_turns(enough.turns);
    return enough.turns;
}

} // namespace backplane
