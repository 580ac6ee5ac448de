#include "layer_split.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/core.h>

#include "backplane/helpers.h"

namespace backplane::cluster {
namespace {

// The layers that a rank may begin with, other than the first.
std::vector<uint32_t> possible_cuts(const ModelGraph &model) {
    std::vector<uint32_t> first_users(model.graph.caches.size(), BP_NONE);
    std::vector<bool> is_tied_to_previous(model.movable_layers());
    for (size_t i = 0; i < model.graph.nodes.size(); ++i) {
        if (const uint32_t cache = model.graph.nodes[i].cache; cache != BP_NONE) {
            const uint32_t layer = model.node_layers[i];
            first_users[cache] = std::min(first_users[cache], layer);
            std::fill(is_tied_to_previous.begin() + first_users[cache] + 1,
                      is_tied_to_previous.begin() + layer + 1, true);
        }
    }
    std::vector<uint32_t> cuts;
    for (uint32_t layer = 1; layer < model.movable_layers(); ++layer) {
        if (!is_tied_to_previous[layer]) {
            cuts.push_back(layer);
        }
    }
    return cuts;
}

} // namespace

std::vector<double> shares_by_memory(const ModelGraph &model,
                                     std::span<const uint64_t> free_bytes) {
    std::vector<double> shares(free_bytes.begin(), free_bytes.end());
    for (size_t i = 0; i < model.graph.nodes.size(); ++i) {
        const bp_node &node = model.graph.nodes[i];
        const bool is_of_head = model.node_layers[i] == model.layer_count;
        if (model.graph.subgraph_of(node.output) == 0 &&
            (node.op == BP_OP_EMBED || (is_of_head && node.op == BP_OP_MATMUL))) {
            (is_of_head ? shares.back() : shares.front()) -=
                static_cast<double>(bp_weight_bytes(&model.graph.weights[node.weights[0]]));
        }
    }
    for (double &share : shares) {
        share = std::max(share, 1.0);
    }
    return shares;
}

std::vector<uint32_t> split_layers(const ModelGraph &model, std::span<const double> shares) {
    const std::vector<uint32_t> cuts = possible_cuts(model);
    if (shares.size() > cuts.size() + 1) {
        throw std::runtime_error(
            fmt::format("the model can be cut into {} pieces, and there are {} ranks; start fewer",
                        cuts.size() + 1, shares.size()));
    }
    const double total = std::reduce(shares.begin(), shares.end());
    std::vector<uint32_t> bounds = {0};
    double given = 0;
    auto first_free = cuts.begin();
    for (size_t rank = 0; rank + 1 < shares.size(); ++rank) {
        given += shares[rank];
        const double ideal = given / total * model.layer_count;
        const auto left_to_others = static_cast<ptrdiff_t>(shares.size() - rank - 2);
        const auto nearest =
            std::ranges::min_element(first_free, cuts.end() - left_to_others, {},
                                     [&](uint32_t cut) { return std::abs(cut - ideal); });
        bounds.push_back(*nearest);
        first_free = nearest + 1;
    }
    bounds.push_back(model.movable_layers());
    return bounds;
}

} // namespace backplane::cluster
