// BP_OP_SAMPLE in float64, and the choices that its tolerance allows.
#pragma once

#include "backplane/graph.h"
#include "reference_math.hpp"

namespace backplane::check {

Matrix sample(const Matrix &logits, std::span<const bp_sampling> rows);

// Returns each token's chance of being chosen, at a temperature above 0.
std::vector<double> probabilities(Row logits, const bp_sampling &sampling);

// Returns whether BP_TOLERANCE_SAMPLE lets a device choose this token, and say whether it had
// several to draw from.
bool may_choose(Row logits, const bp_sampling &sampling, uint32_t token, bool had_several);

} // namespace backplane::check
