#include "json_output.hpp"

#include <fmt/core.h>

namespace backplane {

void print_json(const Json &document) {
    fmt::print("{}\n", document.dump(2, ' ', false, Json::error_handler_t::replace));
}

} // namespace backplane
