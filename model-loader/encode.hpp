// From f32 to the types that we write: the inverse of backplane/decode.h.
#pragma once

#include <cstddef>
#include <span>

#include "backplane/blocks.h"

namespace backplane {

// `type` is F32, F16, Q8_0 or Q4_0, and `values` are whole blocks of it. Returns false if one of
// them is not a number, or too large for the type.
[[nodiscard]] bool encode(bp_type type, std::span<const float> values, std::byte *out);

} // namespace backplane
