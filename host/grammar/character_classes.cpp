#include "character_classes.hpp"

#include <map>

#include <utf8proc.h>

#include "spelling.hpp"

namespace backplane::grammar {
namespace {

using Categories = std::map<std::string_view, std::vector<Interval>>;

Categories find_categories() {
    Categories categories;
    for (int32_t first = 0, last = 0; first <= int32_t{last_code_point}; first = ++last) {
        const auto category = utf8proc_category(first);
        while (last < int32_t{last_code_point} && utf8proc_category(last + 1) == category) {
            ++last;
        }
        const std::string_view name = utf8proc_category_string(first);
        for (const std::string_view key : {name, name.substr(0, 1)}) {
            categories[key].push_back({static_cast<uint32_t>(first), static_cast<uint32_t>(last)});
        }
    }
    categories["Letter"] = categories["L"];
    return categories;
}

} // namespace

std::optional<IntervalSet> find_character_class(std::string_view name) {
    static const std::map<std::string_view, IntervalSet> listed = {
        {"alnum", {{'0', '9'}, {'A', 'Z'}, {'a', 'z'}}},
        {"alpha", {{'A', 'Z'}, {'a', 'z'}}},
        {"ascii", {{0, 0x7f}}},
        {"blank", {{'\t', '\t'}, {' ', ' '}}},
        {"cntrl", {{0, 0x1f}, {0x7f, 0x7f}}},
        {"digit", {{'0', '9'}}},
        {"graph", {{'!', '~'}}},
        {"lower", {{'a', 'z'}}},
        {"print", {{' ', '~'}}},
        {"punct", {{'!', '/'}, {':', '@'}, {'[', '`'}, {'{', '~'}}},
        {"space", {{'\t', '\r'}, {' ', ' '}}},
        {"upper", {{'A', 'Z'}}},
        {"word", {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}},
        {"xdigit", {{'0', '9'}, {'A', 'F'}, {'a', 'f'}}},
        {"s", // as ECMAScript has it

         {{'\t', '\r'},
          {' ', ' '},

          {0xa0, 0xa0},
          {0x1680, 0x1680},
          {0x2000, 0x200a},
          {0x2028, 0x2029},
          {0x202f, 0x202f},
          {0x205f, 0x205f},
          {0x3000, 0x3000},
          {0xfeff, 0xfeff}}}};
    if (const auto found = listed.find(name); found != listed.end()) {
        return found->second;
    }
    static const Categories categories = find_categories();
    if (const auto found = categories.find(name); found != categories.end()) {
        return IntervalSet(found->second);
    }
    return std::nullopt;
}

IntervalSet with_other_cases(const IntervalSet &set, Budget &budget) {
    constexpr uint32_t last_with_case = 0x1ffff;
    std::vector<Interval> members = set.intervals();
    for (const Interval interval : set.intervals()) {
        for (uint32_t code = interval.first; code <= std::min(interval.last, last_with_case);
             ++code) {
            budget.spend(1);
            for (const auto convert : {utf8proc_tolower, utf8proc_toupper}) {
                if (const auto other = static_cast<uint32_t>(convert(static_cast<int32_t>(code)));
                    other != code) {
                    members.push_back({other, other});
                }
            }
        }
    }
    return IntervalSet(std::move(members));
}

} // namespace backplane::grammar
