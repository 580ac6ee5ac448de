#pragma once

#include <string_view>

#include "syntax.hpp"

namespace backplane::jinja {

Block parse(std::string_view source);

} // namespace backplane::jinja
