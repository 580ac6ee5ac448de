#include "word_splitter.hpp"

#include <array>
#include <limits>
#include <stdexcept>
#include <string>

#include <fmt/core.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "utf8.hpp"

namespace backplane {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T *)>;

std::runtime_error pattern_error(int code) {
    std::array<PCRE2_UCHAR, 256> message{};
    pcre2_get_error_message(code, message.data(), message.size());
    return std::runtime_error(fmt::format("the pre-tokenizer failed: {}",
                                          reinterpret_cast<const char *>(message.data())));
}

// PCRE2's \s also takes U+180E, which Unicode, and so the models' own tokenizers, do not.
std::string with_unicode_spaces(std::string_view pattern) {
    std::string result;
    while (!pattern.empty()) {
        const std::string_view atom = pattern.substr(0, pattern.front() == '\\' ? 2 : 1);
        if (atom == R"(\s)") {
            result += R"(\p{White_Space})";
        } else if (atom == R"(\S)") {
            result += R"(\P{White_Space})";
        } else {
            result += atom;
        }
        pattern.remove_prefix(atom.size());
    }
    return result;
}

size_t valid_prefix_length(std::string_view text) {
    size_t length = 0;
    while (length < text.size()) {
        const Character character = first_character(text.substr(length));
        if (!character.is_valid()) {
            break;
        }
        length += character.length;
    }
    return length;
}

} // namespace

class WordSplitter::Pattern {
public:
    explicit Pattern(std::string_view pattern) {
        const std::string source = with_unicode_spaces(pattern);
        int error = 0;
        PCRE2_SIZE error_offset = 0;
        code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                  PCRE2_UTF | PCRE2_UCP, &error, &error_offset, nullptr));
        if (!code_) {
            throw pattern_error(error);
        }
        pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE); // PCRE2 interprets if this fails
        // A long run of spaces takes as many steps, and the default limit would refuse it.
        pcre2_set_match_limit(limits_.get(), std::numeric_limits<uint32_t>::max());
    }

    // Visits the matches in valid UTF-8, and the gaps between them.
    void cut(std::string_view text, const Visitor &visit) const {
        const Owned<pcre2_match_data> match(pcre2_match_data_create(1, nullptr),
                                            pcre2_match_data_free);
        size_t done = 0;
        while (done < text.size()) {
            // Left to check the encoding, PCRE2 would go over the rest of the text at each match.
            const int status =
                pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                            done, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), limits_.get());
            if (status == PCRE2_ERROR_NOMATCH) {
                visit(text.substr(done));
                return;
            }
            if (status < 0) {
                throw pattern_error(status);
            }
            const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(match.get());
            if (bounds[0] > done) {
                visit(text.substr(done, bounds[0] - done));
            }
            visit(text.substr(bounds[0], bounds[1] - bounds[0]));
            done = bounds[1];
        }
    }

private:
    Owned<pcre2_code> code_{nullptr, pcre2_code_free};
    Owned<pcre2_match_context> limits_{pcre2_match_context_create(nullptr),
                                       pcre2_match_context_free};
};

WordSplitter::WordSplitter(std::span<const std::string_view> patterns)
    : patterns_(patterns.begin(), patterns.end()) {}

WordSplitter::~WordSplitter() = default;

void WordSplitter::split(std::string_view text, const Visitor &visit) const {
    while (!text.empty()) {
        const size_t valid = valid_prefix_length(text);
        if (valid > 0) {
            split_valid(text.substr(0, valid), 0, visit);
        } else {
            visit(text.substr(0, 1));
        }
        text.remove_prefix(valid > 0 ? valid : 1);
    }
}

void WordSplitter::split_valid(std::string_view text, size_t stage, const Visitor &visit) const {
    if (stage == patterns_.size()) {
        visit(text);
        return;
    }
    patterns_[stage].cut(text,
                         [&](std::string_view piece) { split_valid(piece, stage + 1, visit); });
}

} // namespace backplane
