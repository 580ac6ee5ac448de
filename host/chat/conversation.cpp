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

size_t Conversation::shorten_to(size_t token_count) {
    size_t dropped = 0;
    for (; prompt().tokens.size() > token_count; ++dropped) {
        const auto question = std::ranges::find(messages_, "user", &ChatMessage::role);
        if (messages_.end() - question <= 2) {
            break;
        }
        messages_.erase(question, question + 2);
    }
    return dropped;
}

} // namespace backplane
