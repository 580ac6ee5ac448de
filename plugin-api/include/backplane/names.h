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
    };
    for (size_t i = 0; i < sizeof names / sizeof names[0]; ++i) {
        if (names[i].op == op) {
            return names[i].name;
        }
    }
    return "unknown";
}

#endif
