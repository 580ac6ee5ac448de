// Turns the other ways in which GGUF files name and store tensors into the usual one. The table in
// families.cpp says which apply to a model. A shape that does not suit is a std::invalid_argument.
#pragma once

#include "model.hpp"

namespace backplane {

struct OtherName {
    std::string_view other;
    std::string_view usual;
};

// The names are what follows "blk.N.". Where the usual one has no suffix such as ".weight", a
// tensor keeps its own.
void rename_layer_tensors(Model &model, std::span<const OtherName> names);

// Cuts each attn_qkv into attn_q, attn_k and attn_v.
void split_attention_matrices(Model &model);

// Cuts each ffn_gate_up_exps in which the outputs of gate and up take turns.
void split_alternating_experts(Model &model);

// Cuts each ssm_in of Qwen3-Next's first files into attn_qkv and attn_gate.
void split_delta_net_matrices(Model &model);

// Cuts the matrices that some files of Qwen3.8-Flash-Next join because they have the same input.
void split_qwen4_matrices(Model &model);

// Cuts each attn_kv_b of DeepSeek's first files into attn_k_b and attn_v_b.
void split_latent_matrices(Model &model);

// Ollama's Gemma 3 lists a token for images beyond the last row of its embeddings.
void drop_tokens_without_embeddings(Model &model);

} // namespace backplane
