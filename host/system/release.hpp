#pragma once

namespace backplane {

// "0.1.0"
const char *release();

} // namespace backplane
