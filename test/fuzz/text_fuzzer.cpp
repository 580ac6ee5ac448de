// The input is text. Every pre-tokenizer must cut it without losing a byte, and the normal forms
// must agree with one another.
#include "byte_spelling.hpp"
#include "fuzzing.hpp"
#include "pre_tokenizers.hpp"
#include "unicode_forms.hpp"
#include "word_splitter.hpp"

using namespace backplane;

namespace {

void require(bool holds, const char *claim) {
    if (!holds) {
        throw std::logic_error(claim);
    }
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const auto splitters = [] {
        std::vector<WordSplitter> list;
        for (const PreTokenizer &entry : known_pre_tokenizers()) {
            list.emplace_back(entry.steps());
        }
        return list;
    }();
    const std::string_view text = test::text_of(data, size);
    const std::string composed = normalized(text, {.composed = true});
    require(normalized(composed, {}) == normalized(text, {}), "composing keeps the decomposition");
    lower_cased(normalized(text, {.composed = true, .compatible = true}));

    const size_t index = size % splitters.size();
    std::string joined;
    splitters[index].split({text}, [&](std::string_view word) { joined += word; });
    require(joined == spell_bytes(known_pre_tokenizers()[index].composes ? composed : text),
            "the words, joined, are the text");
    return 0;
}
