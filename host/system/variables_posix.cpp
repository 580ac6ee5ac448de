#include "variables.hpp"

#include <cstdlib>

namespace backplane {

void set_variable(const char *name, const std::string &value) {
    setenv(name, value.c_str(), 1);
}

} // namespace backplane
