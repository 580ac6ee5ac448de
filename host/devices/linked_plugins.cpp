// This is alone in its file, so that a static build's definition takes its place at link time.
#include "plugin_source.hpp"

namespace backplane {

std::vector<PluginSource> linked_plugins() {
    return {};
}

} // namespace backplane
