// Regroups a stream of bytes so that no chunk ends inside a UTF-8 character.
#pragma once

#include <string>
#include <string_view>

namespace backplane {

// Bytes are delayed and never changed: the chunks, joined, equal the input.
class Utf8Stream {
public:
    // Returns all that has come in, less the start of a character whose end may still follow.
    std::string push(std::string_view bytes);

    // Returns what was held back.
    std::string finish();

    bool is_inside_character() const { return !held_.empty(); }

private:
    std::string held_;
};

} // namespace backplane
