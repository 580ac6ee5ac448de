// Which layers of a model each rank gets.
#pragma once

#include <span>
#include <vector>

#include "model_graph.hpp"

namespace backplane::cluster {

// What each rank has left for layers, once the first holds the embeddings and the last the head.
std::vector<double> shares_by_memory(const ModelGraph &model, std::span<const uint64_t> free_bytes);

// The first layer of each rank, and then the end of the last, which includes the output head.
// Layers that share a cache stay together. Throws if there are more ranks than the model has
// pieces.
std::vector<uint32_t> split_layers(const ModelGraph &model, std::span<const double> shares);

} // namespace backplane::cluster
