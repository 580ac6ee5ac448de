#include "variables.hpp"

#include <cstdlib>

namespace backplane {

void set_variable(const char *name, const std::string &value) {
    _putenv_s(name, value.c_str());
}

} // namespace backplane
