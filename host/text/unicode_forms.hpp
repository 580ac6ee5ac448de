// Unicode's normal forms and lower case. Bytes that are not valid UTF-8 stay as they are.
#pragma once

#include <string>
#include <string_view>

namespace backplane {

struct NormalForm {
    bool composed;   // NFC and NFKC
    bool compatible; // NFKC and NFKD
};

std::string normalized(std::string_view text, NormalForm form);
std::string lower_cased(std::string_view text);

} // namespace backplane
