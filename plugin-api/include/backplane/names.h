/* Names for people to read. They are no part of the ABI. */
#ifndef BACKPLANE_NAMES_H
#define BACKPLANE_NAMES_H

#include "backplane/graph.h"

static inline const char *bp_operation_name(uint32_t op) {
    static const struct {
        uint32_t op;
        const char *name;
    } names[] = {
        {BP_OP_EMBED, "embed"},
        {BP_OP_SELECT_ROWS, "select_rows"},
        {BP_OP_SLICE, "slice"},
        {BP_OP_ADD, "add"},
        {BP_OP_MULTIPLY, "multiply"},
        {BP_OP_SCALE, "scale"},
        {BP_OP_SOFT_CAP, "soft_cap"},
        {BP_OP_RMS_NORM, "rms_norm"},
        {BP_OP_LAYER_NORM, "layer_norm"},
        {BP_OP_MATMUL, "matmul"},
        {BP_OP_ACTIVATION, "activation"},
        {BP_OP_GATED_ACTIVATION, "gated_activation"},
        {BP_OP_ROPE, "rope"},
        {BP_OP_ATTENTION, "attention"},
        {BP_OP_TOP_K, "top_k"},
        {BP_OP_SCALE_ROWS, "scale_rows"},
        {BP_OP_CLAMPED_GATED_ACTIVATION, "clamped_gated_activation"},
        {BP_OP_ROUTE_EXPERTS, "route_experts"},
        {BP_OP_EXPERT_MATMUL, "expert_matmul"},
        {BP_OP_EXPERT_SUM, "expert_sum"},
        {BP_OP_CAUSAL_CONVOLUTION, "causal_convolution"},
        {BP_OP_GATED_DELTA_RULE, "gated_delta_rule"},
        {BP_OP_SAMPLE, "sample"},
        {BP_OP_ENCODER_ATTENTION, "encoder_attention"},
        {BP_OP_POOL_ROWS, "pool_rows"},
        {BP_OP_CLAMP, "clamp"},
        {BP_OP_HADAMARD, "hadamard"},
        {BP_OP_HEAD_MATMUL, "head_matmul"},
        {BP_OP_LATENT_ATTENTION, "latent_attention"},
        {BP_OP_SELECTIVE_SCAN, "selective_scan"},
        {BP_OP_CHOOSE_BLOCKS, "choose_blocks"},
        {BP_OP_MIX_STREAMS, "mix_streams"},
        {BP_OP_SPREAD_STREAMS, "spread_streams"},
    };
    for (size_t i = 0; i < sizeof names / sizeof names[0]; ++i) {
        if (names[i].op == op) {
            return names[i].name;
        }
    }
    return "unknown";
}

#endif
