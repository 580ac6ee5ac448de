#include "utf8_stream.hpp"

#include <bit>
#include <utility>

namespace backplane {
namespace {

size_t unfinished_tail_length(std::string_view text) {
    constexpr size_t longest_character = 4;
    for (size_t tail = 1; tail < longest_character && tail <= text.size(); ++tail) {
        // A continuation byte opens with a single 1 bit, and a lead byte with one for each byte.
        const auto ones = static_cast<size_t>(
            std::countl_one(static_cast<unsigned char>(text[text.size() - tail])));
        if (ones != 1) {
            return ones > tail && ones <= longest_character ? tail : 0;
        }
    }
    return 0;
}

} // namespace

std::string Utf8Stream::push(std::string_view bytes) {
    std::string text = finish().append(bytes);
    const size_t whole = text.size() - unfinished_tail_length(text);
    held_ = text.substr(whole);
    text.resize(whole);
    return text;
}

std::string Utf8Stream::finish() {
    return std::exchange(held_, {});
}

} // namespace backplane
