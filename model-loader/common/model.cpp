#include "model.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include <fmt/format.h>

namespace backplane {

bp_type_traits stored_traits(bp_type type) {
    static const std::map<bp_type, bp_type_traits> foreign = {
        {4, {"q4_2", 16, 10}},    {5, {"q4_3", 16, 12}}, {9, {"q8_1", 32, 36}},
        {15, {"q8_K", 256, 292}}, {24, {"i8", 1, 1}},    {25, {"i16", 1, 2}},
        {26, {"i32", 1, 4}},      {27, {"i64", 1, 8}},   {28, {"f64", 1, 8}},
    };
    const auto found = foreign.find(type);
    return found == foreign.end() ? bp_traits(type) : found->second;
}

std::string Tensor::type_name() const {
    const char *known = stored_traits(type).name;
    return known ? known : std::to_string(type);
}

uint64_t Tensor::element_count() const {
    return std::accumulate(shape.begin(), shape.end(), uint64_t{1}, std::multiplies<>());
}

uint64_t Tensor::byte_count() const {
    const bp_type_traits traits = stored_traits(type);
    return element_count() / traits.block_length * traits.block_bytes;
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
