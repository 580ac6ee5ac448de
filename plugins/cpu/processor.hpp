// What the processor says of itself.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace backplane::cpu {

struct Feature {
    std::string_view name; // as a variant's list of features spells it
    bool present;
    bool enabled; // the operating system saves the registers that it needs
};

std::vector<Feature> processor_features();
std::string processor_name();

} // namespace backplane::cpu
