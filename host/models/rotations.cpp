#include "rotations.hpp"

#include <algorithm>
#include <span>
#include <stdexcept>

#include <fmt/format.h>

#include "file_error.hpp"

namespace backplane {
namespace {

constexpr std::string_view rotation_prefix = "prism.hadamard.";

std::string rotation_key(std::string_view name) {
    return fmt::format("{}{}", rotation_prefix, name);
}

std::invalid_argument unknown_rotation(std::string_view key, std::string_view what) {
    return std::invalid_argument(fmt::format(
        "its weights need a transform that is not known: {} {}; use another file of the model",
        quoted_excerpt(key), what));
}

// Returns the text of a key, which must be one of these. The first is its default.
std::string known_text(const Metadata &metadata, std::string_view name,
                       std::initializer_list<std::string_view> known) {
    std::string text =
        metadata.find<std::string>(rotation_key(name)).value_or(std::string(*known.begin()));
    if (std::ranges::count(known, text) == 0) {
        throw unknown_rotation(rotation_key(name), "is " + quoted_excerpt(text));
    }
    return text;
}

} // namespace

Rotations::Rotations(const Metadata &metadata) {
    // A tied table serves both ways without being told.
    constexpr std::string_view known_keys[] = {
        "version",     "transform",   "axis",         "block_size",           "sign_mode",
        "sign_widths", "sign_values", "weight_names", "inverse_weight_names", "gdn_v_grouped",
        "tied_output"};
    bool is_rotated = false;
    for (const Metadata::Entry &entry : metadata.entries()) {
        if (entry.key.starts_with(rotation_prefix)) {
            is_rotated = true;
            if (std::ranges::count(known_keys, entry.key.substr(rotation_prefix.size())) == 0) {
                throw unknown_rotation(entry.key, "is set");
            }
        }
    }
    if (!is_rotated) {
        return;
    }

    // Version 2 adds only tied_output.
    if (const uint32_t version = metadata.find<uint32_t>(rotation_key("version")).value_or(1);
        version != 1 && version != 2) {
        throw unknown_rotation(rotation_key("version"), fmt::format("is {}", version));
    }
    known_text(metadata, "transform", {"normalized-sylvester-walsh-hadamard"});
    known_text(metadata, "axis", {"input-last-dimension"});
    size_ = metadata.get<uint32_t>(rotation_key("block_size"));
    const bool has_signs = metadata.contains(rotation_key("sign_values"));
    if (metadata.contains(rotation_key("sign_mode"))
            ? known_text(metadata, "sign_mode", {"identity", "explicit"}) == "explicit"
            : has_signs) {
        read_signs(metadata);
    }
    for (const char *list : {"weight_names", "inverse_weight_names"}) {
        if (metadata.contains(rotation_key(list))) {
            const StringList &names = metadata.get_strings(rotation_key(list));
            for (size_t i = 0; i < names.size(); ++i) {
                names_.emplace(names[i]);
            }
        }
    }
}

void Rotations::read_signs(const Metadata &metadata) {
    const auto widths = metadata.find_array<uint32_t>(rotation_key("sign_widths"))
                            .value_or(std::vector<uint32_t>());
    const auto values =
        metadata.find_array<float>(rotation_key("sign_values")).value_or(std::vector<float>());
    std::span<const float> rest = values;
    for (const uint32_t width : widths) {
        if (width > rest.size()) {
            break;
        }
        signs_[width].assign(rest.begin(), rest.begin() + width);
        rest = rest.subspan(width);
    }
    if (signs_.empty() || signs_.size() != widths.size() || !rest.empty() ||
        !std::ranges::all_of(values, [](float sign) { return sign == 1 || sign == -1; })) {
        throw unknown_rotation(rotation_key("sign_values"),
                               "is not a run of 1 and -1 for each of sign_widths");
    }
}

bool Rotations::has(std::string_view weight_name) const {
    return names_.contains(weight_name.substr(0, weight_name.find('[')));
}

std::vector<float> Rotations::signs(uint32_t columns, uint32_t width) const {
    const auto found = signs_.find(columns);
    if (found == signs_.end()) {
        throw unknown_rotation(rotation_key("sign_widths"), fmt::format("lacks {}", columns));
    }
    std::vector<float> all;
    while (all.size() < width) {
        all.insert(all.end(), found->second.begin(), found->second.end());
    }
    return all;
}

} // namespace backplane
