#include "json_output.hpp"

#include <fmt/core.h>

#include "standard_output.hpp"

namespace backplane {

void print_json(const Json &document) {
    fmt::print(results(), "{}\n", document.dump(2, ' ', false, Json::error_handler_t::replace));
}

} // namespace backplane
