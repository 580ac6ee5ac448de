// The settings that apply to every card. backplane/cuda_driver.h reads those that choose a driver.
#pragma once

#include "card.hpp"

namespace backplane::cuda {

// Throws Unavailable for a bad value.
CardSettings read_card_settings(const bp_host &host);

} // namespace backplane::cuda
