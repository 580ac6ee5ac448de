#include "machine.hpp"

#include <sys/utsname.h>

namespace backplane::cpu {

// The portable kernels need nothing beyond what the compiler assumes of the architecture.
std::vector<Feature> processor_features() {
    return {};
}

std::string processor_name() {
    utsname system{};
    uname(&system);
    return std::string(system.machine) + " processor";
}

} // namespace backplane::cpu
