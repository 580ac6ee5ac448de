#include "pattern.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <stdexcept>
#include <string>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "file_error.hpp"
#include "utf8.hpp"

namespace backplane {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T *)>;

std::runtime_error pattern_error(std::string_view source, std::string_view cause) {
    return std::runtime_error(fmt::format("the model's tokenizer cannot use its pattern {}: {}",
                                          quoted_excerpt(source), cause));
}

std::string message_of(int code) {
    std::array<PCRE2_UCHAR, 256> message{};
    pcre2_get_error_message(code, message.data(), message.size());
    return reinterpret_cast<const char *>(message.data());
}

// PCRE2's \s also takes U+180E, which Unicode does not, and its \w leaves out marks.
std::string translated_escape(std::string_view escape, bool is_in_class) {
    const std::string word = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
    if (escape == R"(\s)") {
        return R"(\p{White_Space})";
    }
    if (escape == R"(\S)") {
        return R"(\P{White_Space})";
    }
    if (escape == R"(\w)") {
        return is_in_class ? word : '[' + word + ']';
    }
    return escape == R"(\W)" && !is_in_class ? "[^" + word + ']' : std::string(escape);
}

// Oniguruma's classes can nest, where PCRE2 would take the brackets as characters.
std::string translated(std::string_view source) {
    std::string result;
    size_t depth = 0;
    for (std::string_view rest = source; !rest.empty();) {
        std::string_view atom = rest.substr(0, rest.front() == '\\' ? 2 : 1);
        if (depth > 0 && (rest.starts_with("&&") || rest.starts_with("[^"))) {
            throw pattern_error(source, "classes that intersect or subtract are not supported");
        }
        if (depth > 0 && rest.starts_with("[:") && rest.find(":]") != std::string_view::npos) {
            atom = rest.substr(0, rest.find(":]") + 2);
            result += atom;
        } else if (atom == "[") {
            result += depth++ == 0 ? atom : "";
        } else if (atom == "]" && depth > 0) {
            result += --depth == 0 ? atom : "";
        } else {
            result += translated_escape(atom, depth > 0);
        }
        rest.remove_prefix(atom.size());
    }
    return result;
}

// A long run of spaces takes steps in proportion, and must pass. A pattern that takes far more
// would never end.
uint32_t step_limit(size_t text_bytes) {
    return static_cast<uint32_t>(std::min<uint64_t>(100'000 + uint64_t{64} * text_bytes,
                                                    std::numeric_limits<uint32_t>::max()));
}

} // namespace

struct Pattern::Compiled {
    std::string source;
    Owned<pcre2_code> code;
};

Pattern::Pattern(std::string_view source) {
    const std::string text = translated(source);
    int error = 0;
    PCRE2_SIZE error_offset = 0;
    Owned<pcre2_code> code(
        pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error,
                      &error_offset, nullptr),
        pcre2_code_free);
    if (!code) {
        throw pattern_error(source, message_of(error));
    }
    pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE); // PCRE2 interprets if this fails
    compiled_ = std::make_shared<const Compiled>(Compiled{std::string(source), std::move(code)});
}

void Pattern::for_each_match(std::string_view text, const Visitor &visit) const {
    const Owned<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    const Owned<pcre2_match_context> limits(pcre2_match_context_create(nullptr),
                                            pcre2_match_context_free);
    if (!match || !limits) {
        throw std::bad_alloc();
    }
    pcre2_set_match_limit(limits.get(), step_limit(text.size()));
    // Left to check the encoding, PCRE2 would go over the rest of the text at each match.
    const auto search = [&](size_t from, uint32_t options) {
        return pcre2_match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                           text.size(), from, PCRE2_NO_UTF_CHECK | options, match.get(),
                           limits.get());
    };

    size_t last_end = std::string_view::npos;
    for (size_t from = 0; from < text.size();) {
        int status = search(from, 0);
        if (status == PCRE2_ERROR_JIT_STACKLIMIT) { // a group that repeats over a long word
            status = search(from, PCRE2_NO_JIT);
        }
        if (status == PCRE2_ERROR_NOMATCH) {
            return;
        }
        if (status < 0) {
            throw pattern_error(compiled_->source, message_of(status));
        }
        const size_t start = pcre2_get_ovector_pointer(match.get())[0];
        const size_t end = pcre2_get_ovector_pointer(match.get())[1];
        if (end != last_end) { // an empty match right after another does not count
            visit(start, end);
        }
        last_end = end;
        from = end > start || end == text.size() ? end
                                                 : end + first_character(text.substr(end)).length;
    }
}

} // namespace backplane
