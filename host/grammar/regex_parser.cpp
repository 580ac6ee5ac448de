#include "regex_parser.hpp"

#include "character_classes.hpp"
#include "file_error.hpp"
#include "scanner.hpp"

namespace backplane::grammar {
namespace {

// A part that has no assertion is an expression already. The others depend on their surroundings.
struct Part {
    enum class Kind { plain, start, end, ahead, not_ahead, sequence, choice };

    Kind kind = Kind::plain;
    Regex regex = nothing;
    std::vector<Part> parts;
};

// What must follow a place, up to the end of the text.
struct Continuation {
    Regex at_start; // if the place is the start of the text
    Regex later;
};

class RegexParser {
public:
    RegexParser(std::string_view source, Spelling &spelling, RegexOptions options)
        : in_(source, "the regular expression " + quoted_excerpt(source)), spelling_(spelling),
          pool_(spelling.pool()), options_(options) {}

    Regex parse() {
        const Part whole = take_choice();
        if (!in_.is_at_end()) {
            in_.fail("this ')' closes nothing; write it as \\)");
        }
        if (!options_.is_schema_pattern) {
            return resolve(whole, {empty_text, empty_text}).at_start;
        }
        const Regex any = spelling_.any_text();
        const auto [at_start, later] = resolve(whole, {any, any});
        if (at_start == later) {
            return whole.kind == Part::Kind::plain && pool_.matches_empty(whole.regex)
                       ? any
                       : pool_.concat(any, later);
        }
        return pool_.either(at_start, pool_.sequence({spelling_.any_character(), any, later}));
    }

private:
    static Part plain(Regex regex) { return {Part::Kind::plain, regex}; }

    Part join(Part::Kind kind, std::vector<Part> parts) {
        std::vector<Regex> regexes;
        for (const Part &part : parts) {
            if (part.kind != Part::Kind::plain) {
                return {kind, nothing, std::move(parts)};
            }
            regexes.push_back(part.regex);
        }
        return plain(kind == Part::Kind::choice ? pool_.choice(regexes) : pool_.sequence(regexes));
    }

    Part take_choice() {
        const Nesting nesting(depth_);
        nesting.check();
        std::vector<Part> options;
        do {
            std::vector<Part> parts;
            while (!in_.is_at_end() && in_.peek() != '|' && in_.peek() != ')') {
                parts.push_back(take_repetition());
            }
            options.push_back(join(Part::Kind::sequence, std::move(parts)));
        } while (in_.take("|"));
        return join(Part::Kind::choice, std::move(options));
    }

    Part take_repetition() {
        Part part = take_atom();
        const auto counts = in_.take_quantifier();
        if (!counts) {
            return part;
        }
        in_.take("?"); // A lazy repetition matches the same texts.
        if (part.kind == Part::Kind::plain) {
            return plain(pool_.repeat(part.regex, counts->min, counts->max));
        }
        if (counts->max != 1) {
            in_.fail("a repeated anchor or lookahead is not supported; move it out of the group");
        }
        if (counts->min == 1) {
            return part;
        }
        Part optional = {Part::Kind::choice, nothing, {plain(empty_text)}};
        optional.parts.push_back(std::move(part));
        return optional;
    }

    Part take_atom() {
        if (in_.take("(")) {
            return take_group();
        }
        if (in_.take("^") || in_.take("\\A")) {
            return {Part::Kind::start};
        }
        if (in_.take("$") || in_.take("\\z") || in_.take("\\Z")) {
            return {Part::Kind::end};
        }
        if (in_.take("\\b") || in_.take("\\B")) {
            in_.fail(
                "word boundaries (\\b, \\B) are not supported; spell out what may stand there");
        }
        if (in_.take_quantifier()) {
            in_.fail("this quantifier has nothing to repeat; escape it, or add a group");
        }
        if (in_.take("[")) {
            return plain(spelling_.one_of(take_class()));
        }
        if (in_.take(".")) {
            const IntervalSet line_ends =
                options_.is_schema_pattern
                    ? IntervalSet{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}
                    : IntervalSet{{'\n', '\n'}};
            return plain(options_.dot_matches_all
                             ? spelling_.any_character()
                             : spelling_.one_of(line_ends.complement(last_code_point)));
        }
        if (const auto named = take_named_class()) {
            return plain(spelling_.one_of(*named));
        }
        const uint32_t character = take_single();
        return plain(options_.ignores_case ? spelling_.one_of(in_any_case({{character, character}}))
                                           : spelling_.character(character));
    }

    Part take_group() {
        const RegexOptions outside = options_;
        Part::Kind kind = Part::Kind::plain;
        if (in_.take("?=")) {
            kind = Part::Kind::ahead;
        } else if (in_.take("?!")) {
            kind = Part::Kind::not_ahead;
        } else if (in_.take("?<=") || in_.take("?<!")) {
            in_.fail("lookbehind is not supported; write the expression without it");
        } else if (in_.take("?<") || in_.take("?P<")) {
            in_.take_while([](char c) { return c != '>'; });
            in_.expect(">");
        } else if (in_.take("?")) {
            take_flags();
            if (in_.take(")")) {
                return plain(empty_text); // The flags hold to the end of the enclosing group.
            }
            in_.expect(":");
        }
        Part inside = take_choice();
        in_.expect(")");
        options_ = outside;
        if (kind == Part::Kind::plain) {
            return inside;
        }
        Part lookahead = {kind};
        lookahead.parts.push_back(std::move(inside));
        return lookahead;
    }

    void take_flags() {
        for (bool is_on = true; in_.peek() != ':' && in_.peek() != ')';) {
            if (in_.take("-")) {
                is_on = false;
            } else if (in_.take("i")) {
                options_.ignores_case = is_on;
            } else if (in_.take("s")) {
                options_.dot_matches_all = is_on;
            } else if (!in_.take("u")) {
                in_.fail("this kind of group or flag is not supported; the flags are i and s");
            }
        }
    }

    uint32_t take_single() {
        if (!in_.take("\\")) {
            return in_.take_character();
        }
        if (in_.peek() == 'c' && is_letter(in_.peek(1))) {
            in_.take("c");
            return in_.take_character() % 32;
        }
        if (in_.peek() == 'k' || (is_digit(in_.peek()) && in_.peek() != '0')) {
            in_.fail("backreferences are not supported; write the expression without them");
        }
        return in_.take_escape();
    }

    // Takes \d, \P{Lu} and the like.
    std::optional<IntervalSet> take_named_class() {
        const char letter = in_.peek(1);
        if (in_.peek() != '\\' || std::string_view("dDsSwWpP").find(letter) == std::string::npos) {
            return std::nullopt;
        }
        in_.go_to(in_.position() + 2);
        const char small = static_cast<char>(letter | 0x20);
        std::string name = small == 'd' ? "digit" : small == 's' ? "s" : "word";
        if (small == 'p' && in_.take("{")) {
            name = in_.take_while([](char c) { return c != '}'; });
            in_.expect("}");
        } else if (small == 'p') {
            name = {static_cast<char>(in_.take_character())};
        }
        const IntervalSet set = class_named(name);
        return letter == small ? set : set.complement(last_code_point);
    }

    IntervalSet class_named(std::string_view name) {
        const auto set = find_character_class(name);
        if (!set) {
            in_.fail(
                fmt::format("the class {} is not supported; use a general category such as Lu, "
                            "or list the characters",
                            quoted_excerpt(name)));
        }
        spelling_.budget().spend(set->intervals().size());
        return *set;
    }

    IntervalSet take_class() {
        const bool is_negated = in_.take("^");
        std::vector<Interval> members;
        const auto add = [&](const IntervalSet &set) {
            members.insert(members.end(), set.intervals().begin(), set.intervals().end());
        };
        // Only in ECMAScript is [] a class of its own.
        if (!options_.is_schema_pattern && in_.take("]")) {
            members.push_back({']', ']'});
        }
        while (!in_.take("]")) {
            if (!options_.is_schema_pattern && in_.peek(2) != ']' && in_.take("[:")) {
                add(class_named(in_.take_while(is_letter)));
                in_.expect(":]");
            } else if (const auto named = take_named_class()) {
                add(*named);
            } else if (const uint32_t first = take_single(); in_.peek(1) == ']' || !in_.take("-")) {
                members.push_back({first, first});
            } else if (const auto after_dash = take_named_class()) {
                add({{first, first}, {'-', '-'}});
                add(*after_dash);
            } else if (members.push_back({first, take_single()}); first > members.back().last) {
                in_.fail(
                    "this range ends before it begins; swap its ends, or write \\- for a dash");
            }
        }
        const IntervalSet set =
            options_.ignores_case ? in_any_case(IntervalSet(members)) : IntervalSet(members);
        return is_negated ? set.complement(last_code_point) : set;
    }

    IntervalSet in_any_case(const IntervalSet &set) {
        return with_other_cases(set, spelling_.budget());
    }

    Continuation resolve(const Part &part, Continuation next) {
        switch (part.kind) {
        case Part::Kind::plain: {
            const Regex later = pool_.concat(part.regex, next.later);
            if (next.at_start == next.later || !pool_.matches_empty(part.regex)) {
                return {later, later};
            }
            const Regex moved_on = pool_.concat(pool_.minus(part.regex, empty_text), next.later);
            return {pool_.either(next.at_start, moved_on), later};
        }
        case Part::Kind::start:
            return {next.at_start, nothing};
        case Part::Kind::end:
            return {pool_.both(next.at_start, empty_text), pool_.both(next.later, empty_text)};
        case Part::Kind::ahead:
        case Part::Kind::not_ahead: {
            const Regex any = spelling_.any_text();
            const Continuation seen = resolve(part.parts[0], {any, any});
            const auto keep = part.kind == Part::Kind::ahead ? &RegexPool::both : &RegexPool::minus;
            return {(pool_.*keep)(next.at_start, seen.at_start),
                    (pool_.*keep)(next.later, seen.later)};
        }
        case Part::Kind::sequence:
            for (size_t index = part.parts.size(); index-- > 0;) {
                next = resolve(part.parts[index], next);
            }
            return next;
        case Part::Kind::choice:
            break;
        }
        std::vector<Regex> at_start;
        std::vector<Regex> later;
        for (const Part &option : part.parts) {
            const Continuation resolved = resolve(option, next);
            at_start.push_back(resolved.at_start);
            later.push_back(resolved.later);
        }
        return {pool_.choice(at_start), pool_.choice(later)};
    }

    Scanner in_;
    Spelling &spelling_;
    RegexPool &pool_;
    RegexOptions options_;
    size_t depth_ = 0;
};

} // namespace

Regex parse_regex(std::string_view source, Spelling &spelling, RegexOptions options) {
    return RegexParser(source, spelling, options).parse();
}

Regex literal_in_any_case(std::string_view text, Spelling &spelling) {
    std::vector<Regex> parts;
    for (Scanner in(text, "the text"); !in.is_at_end();) {
        const uint32_t character = in.take_character();
        parts.push_back(
            spelling.one_of(with_other_cases({{character, character}}, spelling.budget())));
    }
    return spelling.pool().sequence(parts);
}

} // namespace backplane::grammar
