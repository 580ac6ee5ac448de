#include "machine.hpp"

#include <sys/auxv.h>

namespace backplane::cpu {

// Linux reports only what it has also enabled.
std::vector<Feature> processor_features() {
    const unsigned long capabilities = getauxval(AT_HWCAP);
    return {
        {"neon", (capabilities & HWCAP_ASIMD) != 0, true},
        {"dotprod", (capabilities & HWCAP_ASIMDDP) != 0, true},
    };
}

// These processors have a part number, but no name.
std::string processor_name() {
    return "aarch64 processor";
}

} // namespace backplane::cpu
