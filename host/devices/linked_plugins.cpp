// Alone in its file, so that a static build's own definition takes its place at link time.
#include "plugin_source.hpp"

namespace backplane {

std::vector<PluginSource> linked_plugins() {
    return {};
}

} // namespace backplane
