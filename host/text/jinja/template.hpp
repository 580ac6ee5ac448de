// The part of Jinja that chat templates use, set up as transformers does it.
#pragma once

#include <string_view>

#include "budget.hpp"
#include "error.hpp"
#include "parser.hpp"

namespace backplane::jinja {

// Both calls throw Error. Any number of threads may render at once.
class Template {
public:
    explicit Template(std::string_view source) : body_(parse(source)) {}

    Text render(Variables variables, uint64_t steps = max_steps) const;

private:
    Block body_;
};

} // namespace backplane::jinja
