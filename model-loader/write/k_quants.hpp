// Encoders of the blocks of 256 weights, whose scales must be searched for.
#pragma once

#include <span>

#include "backplane/blocks.h"

namespace backplane {

// The values are finite.
bp_block_q4_k encode_q4_k(std::span<const float, 256> values);
bp_block_q5_k encode_q5_k(std::span<const float, 256> values);
bp_block_q6_k encode_q6_k(std::span<const float, 256> values);

} // namespace backplane
