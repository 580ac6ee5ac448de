#include "waves.hpp"

#include "shader_arguments.hpp"

namespace backplane::vulkan {
namespace {

// Other phases may have barriers within, or use the workspace or a cache.
bool touches_only_values(const plugin::Phase &phase) {
    const auto *node = std::get_if<bp_node>(&phase.work);
    return node && (plugin::is_norm(*node) || is_elementwise(*node));
}

bool can_join(const plugin::Phase &wave, const plugin::Phase &phase) {
    return touches_only_values(wave) && touches_only_values(phase) &&
           std::ranges::find_first_of(phase.reads, wave.writes) == phase.reads.end();
}

} // namespace

Waves::Waves(const std::vector<plugin::Phase> &phases) {
    for (const plugin::Phase &phase : phases) {
        if (!joined.empty() && can_join(joined.back(), phase)) {
            std::ranges::copy(phase.reads, std::back_inserter(joined.back().reads));
            std::ranges::copy(phase.writes, std::back_inserter(joined.back().writes));
        } else {
            joined.push_back(phase);
        }
        of_phase.push_back(joined.size() - 1);
    }
}

} // namespace backplane::vulkan
