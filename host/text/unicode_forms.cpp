#include "unicode_forms.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "utf8.hpp"

namespace backplane {
namespace {

int combining_class(int32_t code_point) {
    return utf8proc_get_property(code_point)->combining_class;
}

// utf8proc_map would do all this, but takes quadratic time to order a long run of marks.
void append_normalized(std::string_view valid_text, NormalForm form, std::string &out) {
    const auto options = static_cast<utf8proc_option_t>(
        UTF8PROC_STABLE | (form.composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
        (form.compatible ? UTF8PROC_COMPAT : 0));
    std::vector<int32_t> points;
    while (!valid_text.empty()) {
        const Character character = first_character(valid_text);
        std::array<int32_t, 32> parts; // the longest decomposition has 18
        const auto count = utf8proc_decompose_char(character.code_point, parts.data(), parts.size(),
                                                   options, nullptr);
        points.insert(points.end(), parts.begin(), parts.begin() + count);
        valid_text.remove_prefix(character.length);
    }

    const auto is_mark = [](int32_t point) { return combining_class(point) != 0; };
    for (auto end = points.begin(); end != points.end();) {
        const auto begin = std::find_if(end, points.end(), is_mark);
        end = std::find_if_not(begin, points.end(), is_mark);
        std::ranges::stable_sort(begin, end, {}, combining_class);
    }
    points.resize(static_cast<size_t>(utf8proc_normalize_utf32(
        points.data(), static_cast<utf8proc_ssize_t>(points.size()), options)));
    for (const int32_t point : points) {
        append_character(point, out);
    }
}

} // namespace

std::string normalized(std::string_view text, NormalForm form) {
    if (std::ranges::all_of(text, is_ascii)) {
        return std::string(text);
    }
    std::string result;
    for_each_run(
        text, [&](std::string_view run) { append_normalized(run, form, result); },
        [&](std::string_view byte) { result += byte; });
    return result;
}

std::string lower_cased(std::string_view text) {
    constexpr int32_t dotted_capital_i = 0x130; // the one letter that becomes two characters
    std::string result;
    while (!text.empty()) {
        const Character character = first_character(text);
        if (!character.is_valid()) {
            result += text.front();
        } else if (character.code_point == dotted_capital_i) {
            result += "i\u0307";
        } else {
            append_character(utf8proc_tolower(character.code_point), result);
        }
        text.remove_prefix(character.length);
    }
    return result;
}

} // namespace backplane
