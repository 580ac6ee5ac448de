#pragma once

#include <algorithm>
#include <cmath>

namespace backplane {

// Returns the factor by which YaRN multiplies queries and keys in a context that is `stretch` times
// as long as the original. A model may weigh the logarithm in it otherwise than by 1.
inline double yarn_scale(double stretch, double weight = 1) {
    return 1 + 0.1 * weight * std::log(std::max(stretch, 1.0));
}

} // namespace backplane
