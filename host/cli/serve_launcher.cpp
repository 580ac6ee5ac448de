// host serve, in a program that is linked without serve.cpp.
#include "commands.hpp"
#include "helper_program.hpp"

namespace backplane {

void serve_command(CommandLine &line) {
    become_helper("serve", line, "install or build it with backplane");
}

} // namespace backplane
