#include "json_writer.hpp"

#include "json.hpp"

namespace backplane::server {

JsonWriter &JsonWriter::value(std::string_view text) {
    const auto is_plain = [](unsigned char byte) {
        return byte >= ' ' && byte < 0x80 && byte != '"' && byte != '\\';
    };
    if (!std::ranges::all_of(text, is_plain)) {
        return value(RawJson{to_text(text)});
    }
    separate();
    out_.append(1, '"').append(text).append(1, '"');
    return *this;
}

} // namespace backplane::server
