// Valid blocks of any weight type, made far faster than by quantizing.
#pragma once

#include <cstddef>
#include <vector>

#include "backplane/blocks.h"

namespace backplane::test {

// Their weights have a mean of 0 and about this deviation.
std::vector<std::byte> random_blocks(bp_type type, size_t count, double deviation, uint64_t seed);

} // namespace backplane::test
