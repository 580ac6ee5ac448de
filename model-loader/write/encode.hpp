// Converts from f32 to the types that we write: the inverse of backplane/decode.h.
#pragma once

#include <cstddef>
#include <span>

#include "backplane/blocks.h"

namespace backplane {

// `type` is any but MXFP4, and `values` are whole blocks of it. Returns false if one of them is not
// a number, or too large for the type.
[[nodiscard]] bool encode(bp_type type, std::span<const float> values, std::byte *out);

// These search for the scales of a block of finite values, in k_quants.cpp.
bp_block_q2_k encode_q2_k(std::span<const float, 256> values);
bp_block_q3_k encode_q3_k(std::span<const float, 256> values);
bp_block_q4_k encode_q4_k(std::span<const float, 256> values);
bp_block_q5_k encode_q5_k(std::span<const float, 256> values);
bp_block_q6_k encode_q6_k(std::span<const float, 256> values);
bp_block_iq4_xs encode_iq4_xs(std::span<const float, 256> values);
bp_block_iq4_nl encode_iq4_nl(std::span<const float, 32> values);

} // namespace backplane
