// From f32 to the types that we write: the inverse of backplane/decode.h.
#pragma once

#include <cstddef>
#include <span>

#include "backplane/blocks.h"

namespace backplane {

// `type` is F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K or Q6_K, and `values` are
// whole blocks of it. Returns false if one of them is not a number, or too large for the type.
[[nodiscard]] bool encode(bp_type type, std::span<const float> values, std::byte *out);

} // namespace backplane
