// Converts from f32 to the types that we write: the inverse of backplane/decode.h.
#pragma once

#include <cstddef>
#include <span>

#include "backplane/blocks.h"

namespace backplane {

// `type` is F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K or Q6_K, and `values` are
// whole blocks of it. Returns false if one of them is not a number, or too large for the type.
[[nodiscard]] bool encode(bp_type type, std::span<const float> values, std::byte *out);

// These search for the scales of a block of 256 finite values, in k_quants.cpp.
bp_block_q4_k encode_q4_k(std::span<const float, 256> values);
bp_block_q5_k encode_q5_k(std::span<const float, 256> values);
bp_block_q6_k encode_q6_k(std::span<const float, 256> values);

} // namespace backplane
