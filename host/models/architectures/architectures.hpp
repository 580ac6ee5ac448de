// An architecture writes a model's forward pass, and returns the logits of the selected tokens.
//
// A value has a row for each token, and comments give its shape as [T, elements of a row]:
//
//     T  tokens in the step      S  selected tokens, which get logits
//     D  width of the embedding  F  width of the feed-forward network
//     H  query heads             G  key/value heads
//     d  size of a head          V  tokens in the vocabulary
//     E  experts                 K  experts that a token uses
//
// In the last layer, the values from needed_rows() on have S rows in place of T.
#pragma once

#include "model_builder.hpp"

namespace backplane {

using Architecture = ValueId (*)(ModelBuilder &g);

// Finds an architecture by GGUF's name for it, and throws for one that is unknown.
Architecture find_architecture(std::string_view name);

ValueId deepseek2(ModelBuilder &g);
ValueId gemma2(ModelBuilder &g);
ValueId gemma3(ModelBuilder &g);
ValueId gemma4(ModelBuilder &g);
ValueId glm4(ModelBuilder &g);
ValueId glm4_moe(ModelBuilder &g);
ValueId gpt2(ModelBuilder &g);
ValueId gpt_oss(ModelBuilder &g);
ValueId granite(ModelBuilder &g);
ValueId lfm2(ModelBuilder &g);
ValueId llama(ModelBuilder &g);
ValueId minimax_m2(ModelBuilder &g);
ValueId mistral3(ModelBuilder &g);
ValueId nemotron_h(ModelBuilder &g);
ValueId olmo2(ModelBuilder &g);
ValueId phi3(ModelBuilder &g);
ValueId qwen2(ModelBuilder &g);
ValueId qwen3(ModelBuilder &g);
ValueId qwen35(ModelBuilder &g);
ValueId qwen4_exp(ModelBuilder &g);
ValueId smollm3(ModelBuilder &g);

// These are encoders, which return the last hidden states. embedder_graph.cpp finds them.
ValueId bert(ModelBuilder &g);
ValueId nomic_bert(ModelBuilder &g);

// ---- Rotary positions (Su et al., 2021), in rope.cpp -------------------------------------------

struct Rope {
    WeightId frequencies;
    RopeParameters parameters;

    ValueId operator()(GraphBuilder &g, ValueId x) const {
        return g.rope(x, frequencies, parameters);
    }
};

// Builds plain, linear, YaRN, Llama 3's or long RoPE from the model's rope.* keys and divisors.
Rope model_rope(ModelBuilder &g, uint32_t pairing);

// In Gemma and OLMo, the layers with a window have a base of their own, and are never scaled.
Rope local_rope(ModelBuilder &g, uint32_t pairing);

// ---- The attention of the current layer, in attention.cpp --------------------------------------

// Says what happens to the queries and keys between their matrices and attention, in this order.
struct QueryKeySteps {
    bool has_norms = false;     // over each head or the whole row, as long as their gains are
    ValueId query_factors;      // [T, 1], or none
    const Rope *rope = nullptr; // null for a layer without positions
};

// Returns the results of all heads, before the output matrix.
ValueId attend(ModelBuilder &g, ValueId x, const QueryKeySteps &steps);

// ---- The Mamba-2 block of the current layer, in mamba2.cpp -------------------------------------

// Returns its result before the output matrix, ssm_out.
ValueId mamba2(ModelBuilder &g, ValueId x);

// ---- The blocks of Qwen 3.5 that its successors keep, in qwen35.cpp -----------------------------

// These two return their results before the output matrix. `blocks` are those that an indexer
// chose.
ValueId gated_attention(ModelBuilder &g, ValueId x, const Rope &rope, ValueId blocks = {});
ValueId gated_delta_net(ModelBuilder &g, ValueId x);

// Beside the chosen experts is one that all tokens use, each as much as its own gate says.
ValueId experts_with_gated_shared(ModelBuilder &g, ValueId x);

// ---- Residual streams, in qwen4_exp.cpp ---------------------------------------------------------

uint32_t stream_count(const ModelBuilder &g);

// ---- A table of n-grams that stays on disk, in ngram_table.cpp ---------------------------------

// Returns the rows that the n-grams ending in each token hash to, side by side.
ValueId embed_ngrams(ModelBuilder &g);

// ---- The gated feed-forward network of the current layer, in feed_forward.cpp -----------------

// Returns down(activation(gate(x)) * up(x)). A shared expert's names end in the `suffix` "_shexp".
ValueId gated_network(ModelBuilder &g, ValueId x, uint32_t activation,
                      std::string_view suffix = {});

// Works like gated_network(), where ffn_up holds the rows of the gate and then its own.
ValueId joined_gated_network(ModelBuilder &g, ValueId x, uint32_t activation);

bool has_experts(const ModelBuilder &g);

// Turns a score for each expert into the experts that each token uses, with their shares. Without
// `factors`, the shares are multiplied by the model's expert_weights_scale.
ValueId choose_experts(ModelBuilder &g, ValueId scores, WeightId factors = {});

// Multiplies by the matrix `part`, which is "gate" or "up", of each chosen expert.
ValueId expert_linear(ModelBuilder &g, ValueId x, ValueId routing, std::string_view part);

// Multiplies by the "down" matrix of each chosen expert, and sums the results by their shares.
ValueId mix_experts(ModelBuilder &g, ValueId x, ValueId routing);

// Applies gated_network() for each chosen expert, and sums the results by their shares.
ValueId gated_experts(ModelBuilder &g, ValueId x, ValueId routing, uint32_t activation);

// Applies the gated network with SiLU, through the experts if the layer has a router.
ValueId swiglu(ModelBuilder &g, ValueId x);

// Returns residual + swiglu(x), and adds the expert that all tokens share if the layer has one.
ValueId add_swiglu(ModelBuilder &g, ValueId residual, ValueId x);

} // namespace backplane
