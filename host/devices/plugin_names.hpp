// Holds all that the host knows of plugins by their names: which are builds for the CPU, which
// cards the user has hidden, and what to advise about a card that no device stands for.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "registry.hpp"

namespace backplane {

// Returns whether a plugin of this name is one of the builds for the CPU, such as cpu-avx2.
bool is_cpu_variant(std::string_view plugin_name);

// Returns whether `unused_cards` gives this plugin's reason wherever the machine has a card for it.
bool is_advised_by_card(std::string_view plugin_name);

// Only CUDA obeys this variable, but whoever sets it means the card, whatever plugin reaches it.
inline constexpr const char *hiding_variable = "CUDA_VISIBLE_DEVICES";

// `all` has every device of the registry, with `same_as` filled in.
bool is_hidden(const Device &device, std::span<const Device> all);

// Describes a GPU or an accelerator that the machine has and no device stands for, with what to
// install or fix.
struct UnusedCard {
    std::string address;
    std::string description;   // "NVIDIA GPU 10de:2330", or with the product's name
    std::string kernel_driver; // empty if none is bound
    std::string reason;
    std::string hint;
    bool is_deliberate = false; // someone seems to have kept it from us on purpose

    std::string text() const;
};

// Reads /sys and /dev, under BACKPLANE_SYSROOT if that is set.
std::vector<UnusedCard> unused_cards(const Registry &registry);

} // namespace backplane
