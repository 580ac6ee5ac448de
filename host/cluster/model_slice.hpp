// Some layers of a model, as a model that the engine can place.
#pragma once

#include "model_graph.hpp"

namespace backplane::cluster {

struct ModelSlice {
    ModelGraph
        model; // with the whole model's tables and named ports, and its layers counted from 0

    // The values that come from earlier layers, and that later ones need. They include those that
    // only pass through. What leaves the last slice is the model's outputs.
    std::vector<uint32_t> arriving;
    std::vector<uint32_t> leaving;
};

ModelSlice slice_model(const ModelGraph &model, uint32_t first_layer, uint32_t end_layer);

} // namespace backplane::cluster
