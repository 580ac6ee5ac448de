#version 460
// Products for a few tokens at a time: all of decode, and prefill where there are no matrix units.
//
// A workgroup has 4 * kLanes rows. Each invocation takes four of them and a share of the groups of
// columns, unpacks each group once for all tokens, and sums nothing with its neighbours until the
// end. In a gated product half of the invocations work on the gate.
#ifdef INTEGER_DOT
#extension GL_EXT_spirv_intrinsics : require
#endif
#define FOUR_ROWS
#include "common.glsl"
#include "strips.glsl"
#include "product.glsl"

const uint kTokens = kBlockSize;
layout(constant_id = 4) const uint kLanes = 4;
layout(local_size_x_id = 5) in;

#ifdef INTEGER_DOT
// OpSUDot, spelled out for compilers that predate GL_EXT_integer_dot_product.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6019, 6018], id = 4452)
int signed_unsigned_dot(uint a, uint b, spirv_literal int packed_format);

#define DOTS ivec4
ivec4 dots(uvec4 quants, uint activations) {
    return ivec4(signed_unsigned_dot(activations, quants.x, 0), signed_unsigned_dot(activations, quants.y, 0),
                 signed_unsigned_dot(activations, quants.z, 0), signed_unsigned_dot(activations, quants.w, 0));
}
#else
#define DOTS vec4
vec4 dots(uvec4 quants, uint activations) {
    return (255.0 * 127.0) * unpackSnorm4x8(activations) *
           mat4(unpackUnorm4x8(quants.x), unpackUnorm4x8(quants.y), unpackUnorm4x8(quants.z),
                unpackUnorm4x8(quants.w));
}
#endif

vec4 sums[kTokens];
uint operand_groups[kTokens]; // where each token's groups start in the operand

void add_float_group(uint type, Words strips, Words4 operand, uint index, uint group, uint row, float share) {
    [[unroll]] for (uint step = 0; step < 8; ++step) {
        const uint column = index * kGroupColumns + 4 * step;
        const mat4 weights =
            mat4(float_weight(type, strips, column, row), float_weight(type, strips, column + 1, row),
                 float_weight(type, strips, column + 2, row), float_weight(type, strips, column + 3, row));
        [[unroll]] for (uint token = 0; token < kTokens; ++token) {
            sums[token] += weights * (share * uintBitsToFloat(operand.at[(operand_groups[token] + group) * 8 + step]));
        }
    }
}

// prepare.comp has the form of the operand.
void add_quantized_group(uint type, Words strips, Words4 operand, uint index, uint group, uint row, float share) {
    const Group weights = load_group(type, strips, index, row);
    uvec4 quants[8];
    [[unroll]] for (uint step = 0; step < 8; ++step) {
        quants[step] = step_quants(type, weights, step);
    }
    [[unroll]] for (uint token = 0; token < kTokens; ++token) {
        const uint first = (operand_groups[token] + group) * 3;
        const vec3 scale_and_sums = share * uintBitsToFloat(operand.at[first + 2].xyz);
        DOTS halves[2] = {DOTS(0), DOTS(0)};
        [[unroll]] for (uint part = 0; part < 2; ++part) {
            const uvec4 activations = operand.at[first + part];
            [[unroll]] for (uint step = 0; step < 4; ++step) {
                halves[is_halved(type) ? part : 0] += dots(quants[4 * part + step], activations[step]);
            }
        }
        const float first_sum = scale_and_sums.y + (is_halved(type) ? 0 : scale_and_sums.z);
        sums[token] += scale_of(type, weights, 0, row) * (scale_and_sums.x * vec4(halves[0])) +
                       offset_of(type, weights, 0, row) * first_sum;
        if (is_halved(type)) {
            sums[token] += scale_of(type, weights, 1, row) * (scale_and_sums.x * vec4(halves[1])) +
                           offset_of(type, weights, 1, row) * scale_and_sums.z;
        }
    }
}

void multiply(uint type, Words strips, Words4 operand, uint row, uint first_group, uint stride) {
    for (uint group = first_group; group < run_count() * args.group_count; group += stride) {
        const uint run = kBlocks == kSumBlocks ? group / args.group_count : 0;
        const uint index = first_group_of(run_expert(run), row) + group - run * args.group_count;
        if (is_float(type)) {
            add_float_group(type, strips, operand, index, group, row % kStripRows, run_share(run));
        } else {
            add_quantized_group(type, strips, operand, index, group, row % kStripRows, run_share(run));
        }
    }
}

const uint kRows = 4 * kLanes;
const uint kPassTokens = kTokens < 4 ? kTokens : 4;
shared float shares[kPassTokens * gl_WorkGroupSize.x * 4]; // [token][slice][row]

float team_sum(uint token, uint row, uint first_slice, uint team_size) {
    const uint first = token * gl_WorkGroupSize.x * 4 + first_slice * kRows + row;
    vec4 sum = vec4(0);
    for (uint at = first; at < first + team_size * kRows; at += 4 * kRows) {
        sum += vec4(shares[at], shares[at + kRows], shares[at + 2 * kRows], shares[at + 3 * kRows]);
    }
    return sum.x + sum.y + sum.z + sum.w;
}

// Grid: blocks of tokens, then of rows, so that the workgroups which share weights run together.
void main() {
    if (kBlocks == kSortedBlocks && block_length() == 0) {
        return;
    }
    if (has_levels(kMainType) || has_levels(kGateType)) {
        share_levels();
    }
    const uint thread = gl_LocalInvocationID.x;
    const bool gated = IS_GIVEN(args.gate_strips);
    const uint team_size = gl_WorkGroupSize.x / kLanes / (gated ? 2 : 1);
    const bool is_gate = thread / kLanes >= team_size;
    const uint member = thread / kLanes - (is_gate ? team_size : 0);
    const uint first_row = gl_WorkGroupID.y * kRows;

    [[unroll]] for (uint token = 0; token < kTokens; ++token) {
        sums[token] = vec4(0);
        operand_groups[token] = operand_of(token) * args.group_count;
    }
    Words strips = Words(is_gate ? uvec2(args.gate_strips) : uvec2(args.strips));
    Words4 operand = Words4(is_gate ? uvec2(args.gate_operand) : uvec2(args.operand));
    if (kGateType != kMainType && is_gate) {
        multiply(kGateType, strips, operand, first_row + thread % kLanes * 4, member, team_size);
    } else {
        multiply(kMainType, strips, operand, first_row + thread % kLanes * 4, member, team_size);
    }

    [[unroll]] for (uint first = 0; first < kTokens; first += kPassTokens) {
        if (first != 0) {
            barrier();
        }
        [[unroll]] for (uint i = 0; i < 4 * kPassTokens; ++i) {
            shares[(i / 4 * gl_WorkGroupSize.x + thread) * 4 + i % 4] = sums[first + i / 4][i % 4];
        }
        barrier();

        const uint in_pass = thread / kRows;
        const uint token = first + in_pass;
        const uint row = thread % kRows;
        if (in_pass < kPassTokens && token < block_length() && first_row + row < args.rows) {
            finish(token, first_row + row, team_sum(in_pass, row, 0, team_size),
                   gated ? team_sum(in_pass, row, team_size, team_size) : 0);
        }
    }
}
