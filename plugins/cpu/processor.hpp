// What the processor says of itself, through CPUID.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace backplane::cpu {

struct Feature {
    std::string_view name; // as the compiler's -m options spell it
    bool present;
    bool enabled; // the operating system saves the registers that it needs
};

std::vector<Feature> processor_features();
std::string processor_name();

} // namespace backplane::cpu
