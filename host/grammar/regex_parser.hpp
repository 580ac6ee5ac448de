// Reads regular expressions.
#pragma once

#include "spelling.hpp"

namespace backplane::grammar {

struct RegexOptions {
    // JSON Schema's patterns are ECMAScript's, and match anywhere in a text unless they are
    // anchored. All others must match the whole text.
    bool is_schema_pattern = false;
    bool ignores_case = false;
    bool dot_matches_all = false;
};

// Returns an expression for the texts that match. Throws std::invalid_argument.
Regex parse_regex(std::string_view source, Spelling &spelling, RegexOptions options = {});

// Matches a text in any mixture of cases.
Regex literal_in_any_case(std::string_view text, Spelling &spelling);

} // namespace backplane::grammar
