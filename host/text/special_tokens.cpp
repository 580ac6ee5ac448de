#include "special_tokens.hpp"

namespace backplane {
namespace {

bool is_special(TokenType type) {
    return type == TokenType::user_defined || type == TokenType::control ||
           type == TokenType::unknown;
}

} // namespace

SpecialTokens::SpecialTokens(const Vocabulary &vocabulary) : vocabulary_(vocabulary) {
    for (int32_t id = 0; id < vocabulary.size(); ++id) {
        const std::string_view text = vocabulary.text(id);
        if (is_special(vocabulary.type(id)) && !text.empty()) {
            lengths_by_first_byte_[static_cast<uint8_t>(text.front())].insert(text.size());
        }
    }
}

std::optional<SpecialTokens::Match> SpecialTokens::find_first(std::string_view text, size_t from,
                                                              const Filter &allows_control) const {
    for (size_t start = from; start < text.size(); ++start) {
        for (const size_t length : lengths_by_first_byte_[static_cast<uint8_t>(text[start])]) {
            const std::string_view candidate = text.substr(start, length);
            const auto id = vocabulary_.find(candidate);
            if (id && is_special(vocabulary_.type(*id)) &&
                (vocabulary_.type(*id) == TokenType::user_defined ||
                 allows_control(start, candidate.size()))) {
                return Match{start, start + candidate.size(), *id};
            }
        }
    }
    return std::nullopt;
}

} // namespace backplane
