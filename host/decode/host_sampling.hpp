// BP_OP_SAMPLE on the host, for devices that lack it and for rows whose sampling is known too late.
#pragma once

#include "backplane/graph.h"
#include "prediction.hpp"

namespace backplane {

// Samples among all the logits or, if the prediction has none, among its ranked tokens. Nothing is
// sorted, so the time is linear in the vocabulary. Throws if no token is left to choose.
Sampled sample_on_host(const bp_sampling &sampling, const Prediction &prediction);

} // namespace backplane
