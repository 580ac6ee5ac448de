// Windows has neither /sys nor device nodes, so only plugins tell of its cards.
#include "kernel_cards.hpp"

namespace backplane {

std::vector<KernelCard> kernel_cards(const std::filesystem::path & /*root*/) {
    return {};
}

std::error_code access_error(const std::filesystem::path & /*node*/) {
    return std::make_error_code(std::errc::no_such_device);
}

} // namespace backplane
