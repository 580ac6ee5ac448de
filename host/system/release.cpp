#include "release.hpp"

namespace backplane {

const char *release() {
    return BACKPLANE_VERSION;
}

} // namespace backplane
