// Places a model and loads it, with a smaller cache if the memory turns out not to be there.
#pragma once

#include "pipeline.hpp"

namespace backplane {

// Estimates can be short, and other programs take memory too. So where an allocation fails, or a
// device refuses a cache for its size, a cache whose size the options leave open is halved until it
// fits. The memory counts as taken for as long as the pipeline lives.
std::unique_ptr<Pipeline> place_and_load(const ModelGraph &model,
                                         const std::vector<Device> &devices,
                                         const EngineOptions &options);

} // namespace backplane
