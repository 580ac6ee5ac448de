#pragma once

#include <string>

namespace backplane {

// Sets a variable of the environment, for the helpers that are started later. A secret goes to a
// helper this way, since every user can read a process's arguments. Call it before threads start.
void set_variable(const char *name, const std::string &value);

} // namespace backplane
