// The first byte picks a language. Any text in it either compiles or is refused with a message, and
// an answer that follows the masks never comes to a dead end.
#include <random>

#include "../grammar/test_vocabulary.hpp"

using namespace backplane;
using namespace backplane::test;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const Tokenizer tokenizer = test_tokenizer();
    static const GrammarCompiler compiler = test_compiler(tokenizer);
    if (size == 0) {
        return 0;
    }
    std::shared_ptr<const Grammar> grammar;
    try {
        grammar = compiler.compile(
            {static_cast<GrammarSource::Kind>(data[0] % 4), {data + 1, data + size}});
    } catch (const std::invalid_argument &) {
        return 0;
    }
    try {
        std::minstd_rand random(static_cast<unsigned>(size));
        const auto constraint = grammar->start();
        for (int step = 0; step < 24; ++step) {
            constraint->accept(allowed_token_from(*constraint, random(), tokenizer.size()));
        }
    } catch (const std::invalid_argument &error) {
        if (std::string_view(error.what()).find("the limit") == std::string_view::npos) {
            throw;
        }
    }
    return 0;
}
