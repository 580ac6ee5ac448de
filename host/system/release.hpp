#pragma once

namespace backplane {

// Returns a version such as "0.1.0".
const char *release();

} // namespace backplane
