#include "json_output.hpp"

#include <fmt/core.h>

#include "process.hpp"

namespace backplane {

void print_json(const Json &document) {
    // JSON escapes only the C0 controls, but a terminal also obeys DEL and those of C1.
    std::string text;
    for (const unsigned char byte : document.dump(2, ' ', false, Json::error_handler_t::replace)) {
        const bool ends_c1_control = text.ends_with('\xc2') && byte < 0xa0;
        if (ends_c1_control) {
            text.pop_back();
        }
        if (ends_c1_control || byte == 0x7f) {
            text += fmt::format("\\u{:04x}", byte);
        } else {
            text += static_cast<char>(byte);
        }
    }
    fmt::print(results(), "{}\n", text);
}

} // namespace backplane
