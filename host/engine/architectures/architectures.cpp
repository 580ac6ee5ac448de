#include "architectures.hpp"

#include <fmt/format.h>

namespace backplane {

Architecture find_architecture(std::string_view name) {
    constexpr std::pair<std::string_view, Architecture> table[] = {
        {"gpt2", gpt2},
        {"llama", llama},
    };
    std::vector<std::string_view> known;
    for (const auto &[candidate, architecture] : table) {
        if (candidate == name) {
            return architecture;
        }
        known.push_back(candidate);
    }
    throw std::invalid_argument(fmt::format("its architecture is '{}', and the known ones are {}",
                                            name, fmt::join(known, ", ")));
}

} // namespace backplane
