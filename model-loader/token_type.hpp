#pragma once

#include <cstdint>

namespace backplane {

// The elements of the array tokenizer.ggml.token_type.
enum class TokenType : uint8_t {
    normal = 1,
    unknown = 2,
    control = 3,      // prints nothing, and is found in text only on request
    user_defined = 4, // spelled as plain text, and always found in text as a whole
    unused = 5,
    byte = 6, // spelled <0x0A>
};

} // namespace backplane
