// The heads that draft for a model: multi-token prediction, Gemma 4's assistant and EAGLE-3.
#pragma once

#include "model_graph.hpp"

namespace backplane {

// Returns whether the file holds only a head, and no model that could run by itself.
bool is_draft_head(const Model &file);

// Opens a file or a folder that may hold only a head.
Model load_draft_head(const std::filesystem::path &path, LoadOptions options);

// Gives a GGUF model the head that lies beside it. One that cannot be read only gets a notice.
void attach_draft_head(Model &model, const LoadOptions &options);

// Returns the head that came with the model, which may be the model's own file, or null.
const Model *own_draft_head(const Model &model);

// A head, before it joins the model's graph.
struct HeadGraph {
    // Its first subgraph drafts. A second one, if it has that, makes the hidden rows from the
    // inputs of the model's `tapped_layers`. Otherwise they are the input of the one such layer, or
    // of the output matrix. What follows the model's last layer counts as one more.
    ModelGraph own;
    std::vector<uint32_t> tapped_layers;

    std::map<std::string, std::string> shared_weights; // the model's names, by the head's
    std::map<uint32_t, uint32_t> shared_caches;        // likewise
    std::vector<int32_t> token_ids;                    // see DraftHeadFacts
};

// `graph` is the model's. Throws std::invalid_argument, with the end of a sentence about the head.
HeadGraph build_draft_head(const Model &head, const Model &model, const ModelGraph &graph,
                           uint32_t candidate_count, uint32_t context);

// Returns the graph with the head as its last subgraph, and with the hidden port. If the head has a
// cache, each variant comes again as one that fills it. Throws as build_draft_head does.
ModelGraph with_draft_head(const ModelGraph &graph, const HeadGraph &head);

} // namespace backplane
