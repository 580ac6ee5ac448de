// Reads the words that people type: keys, flags and lists.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace backplane {

// Leaves out empty entries.
std::vector<std::string> split_list(std::string_view text, char separator);

std::string lower_case(std::string_view text);

// Returns the candidate that `word` is most likely a mistyping of, or "" if none is close.
std::string nearest_word(std::string_view word, std::span<const std::string> candidates);

} // namespace backplane
