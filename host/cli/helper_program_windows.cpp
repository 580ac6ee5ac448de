// None of these helpers is built for Windows.
#include "helper_program.hpp"

#include <stdexcept>

namespace backplane {
namespace {

[[noreturn]] void refuse(const std::string &name) {
    throw std::runtime_error("the helper `" + name + "` is not built for Windows; " +
                             (name == "pull"
                                  ? "download the model by other means, and name it with -m"
                                  : "use the build for Linux"));
}

} // namespace

HelperResult run_helper(const std::string &name, std::vector<std::string> /*arguments*/) {
    refuse(name);
}

void become_helper(const std::string &name, const CommandLine & /*line*/, const char * /*remedy*/) {
    refuse(name);
}

} // namespace backplane
