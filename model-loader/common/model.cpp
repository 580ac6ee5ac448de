#include "model.hpp"

#include <algorithm>
#include <numeric>

#include <fmt/format.h>

namespace backplane {

uint64_t Tensor::element_count() const {
    return std::accumulate(shape.begin(), shape.end(), uint64_t{1}, std::multiplies<>());
}

uint64_t Tensor::byte_count() const {
    return bp_row_bytes(type, element_count());
}

std::string Model::container() const {
    return format + (version == 0 ? "" : fmt::format(" v{}", version)) +
           (parts == 1 ? "" : fmt::format(" in {} parts", parts));
}

std::string Model::summary() const {
    return fmt::format("{}: {}{}{}", path.string(), container(), notices.empty() ? "" : "; ",
                       fmt::join(notices, "; "));
}

const Tensor *Model::find_tensor(std::string_view name) const {
    const auto found = std::ranges::find(tensors, name, &Tensor::name);
    return found == tensors.end() ? nullptr : &*found;
}

} // namespace backplane
