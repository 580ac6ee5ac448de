#include "grammar.hpp"

#include <stdexcept>

namespace backplane {

GrammarCompiler::GrammarCompiler(const Tokenizer &, std::span<const int32_t>, size_t) {}

std::shared_ptr<const Grammar> GrammarCompiler::compile(const GrammarSource &) const {
    throw std::invalid_argument("this kind of grammar is not supported");
}

} // namespace backplane
