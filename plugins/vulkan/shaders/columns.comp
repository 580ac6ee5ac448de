#version 460
// Matmuls for a few tokens at a time: all of decode, and prefill where there are no matrix units.
//
// A workgroup has 4 * kLanes rows. Each invocation takes four of them and a share of the groups of
// columns, unpacks each group once for all tokens, and sums nothing with its neighbours until the
// end. In a gated matmul half of the invocations work on the gate.
#ifdef INTEGER_DOT
#extension GL_EXT_spirv_intrinsics : require
#endif
#define FOUR_ROWS
#include "common.glsl"
#include "byte_groups.glsl"
#include "strips.glsl"
#include "matmul.glsl"

const uint kTokens = kBlockSize;
layout(local_size_x_id = 16) in;
layout(constant_id = 17) const uint kLanes = 4;
layout(constant_id = 18) const bool kNormalizes = false; // an operand that was handed over
layout(constant_id = 19) const bool kHandsOver = false; // a workgroup's 32 rows, as one group
layout(constant_id = 20) const bool kHasBiases = false; // which take registers from the start
const uint kTeamSize = gl_WorkGroupSize.x / kLanes / (kIsGated ? 2 : 1); // slices of the columns

#ifdef INTEGER_DOT
layout(constant_id = 100) const bool kSignedDot = false; // for GPUs that accelerate only OpSDot

// OpSDot and OpSUDot, spelled out for compilers that predate GL_EXT_integer_dot_product.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6019, 6018], id = 4450)
int signed_dot(uint a, uint b, spirv_literal int packed_format);
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6019, 6018], id = 4452)
int signed_unsigned_dot(uint a, uint b, spirv_literal int packed_format);

#define DOTS ivec4
#define FOUR_DOTS(dot) ivec4(dot(activations, quants.x, 0), dot(activations, quants.y, 0), \
                             dot(activations, quants.z, 0), dot(activations, quants.w, 0))
ivec4 dots(uvec4 quants, uint activations) {
    if (kSignedDot) {
        return FOUR_DOTS(signed_dot);
    }
    return FOUR_DOTS(signed_unsigned_dot);
}
#else
const bool kSignedDot = false;

#define DOTS vec4
vec4 dots(uvec4 quants, uint activations) {
    return (255.0 * 127.0) * unpackSnorm4x8(activations) *
           mat4(unpackUnorm4x8(quants.x), unpackUnorm4x8(quants.y), unpackUnorm4x8(quants.z),
                unpackUnorm4x8(quants.w));
}
#endif

// The codebook of the matrix, and then that of a gate of another type.
const uint kMainEntries = CODEBOOK_LENGTH(kMainType);
const uint kGateEntries = kGateType == kMainType ? 0 : CODEBOOK_LENGTH(kGateType);
shared uint codebooks[kMainEntries + kGateEntries + 1];

uint codebook_entry(uint format, uint index) {
    return codebooks[(format == kMainFormat ? 0 : kMainEntries) + index];
}

void share_codebooks() {
    for (uint i = gl_LocalInvocationID.x; i < kMainEntries + kGateEntries; i += gl_WorkGroupSize.x) {
        codebooks[i] = args.codebooks.at[i < kMainEntries ? codebook_start(kMainFormat) + i
                                                          : codebook_start(kGateFormat) + i - kMainEntries];
    }
    barrier();
}

vec4 sums[kTokens];
float squares[kTokens];
uint operand_groups[kTokens]; // where each token's groups start in the operand

Words4 group_of_token(Words4 operand, uint token, uint group) {
    return Words4(advanced(Words(operand), (operand_groups[token] + group) * kGroupWords));
}

// The quants are 8-bit floats, and meet the activations as floats.
void add_float_group(uint format, Group weights, Words4 operand, uint group, uint row, float share) {
    vec4 totals[kTokens];
    [[unroll]] for (uint step = 0; step < 8; ++step) {
        const uvec4 words = weights.planes[step];
        const mat4 quants = mat4(e4m3_256ths(words.x), e4m3_256ths(words.y), e4m3_256ths(words.z), e4m3_256ths(words.w));
        [[unroll]] for (uint token = 0; token < kTokens; ++token) {
            const uvec4 activations = group_of_token(operand, token, group).at[step / 4];
            totals[token] = (step == 0 ? vec4(0) : totals[token]) + unpackSnorm4x8(activations[step % 4]) * quants;
        }
    }
    [[unroll]] for (uint token = 0; token < kTokens; ++token) {
        const vec4 summary = uintBitsToFloat(group_of_token(operand, token, group).at[2]);
        squares[token] += summary.w;
        sums[token] += scale_of(format, weights, 0, row) * ((256.0 * 127.0) * share * summary.x * totals[token]);
    }
}

void add_quantized_group(uint format, Group weights, Words4 operand, uint group, uint row, float share) {
    unpack_steps(format, weights, row);

    // Quants of fewer than 8 bits are signed bytes as they are. The others become so by losing the
    // 128 that stands for a weight of 0, which leaves them no offset.
    const bool is_centered = kSignedDot && zero_of(format) == 128;
    uvec4 quants[8];
    [[unroll]] for (uint step = 0; step < 8; ++step) {
        quants[step] = step_quants(format, weights, step) ^ (is_centered ? 0x80808080u : 0u);
    }
    [[unroll]] for (uint token = 0; token < kTokens; ++token) {
        Words4 own = group_of_token(operand, token, group);
        const vec4 summary = uintBitsToFloat(own.at[2]);
        const vec3 scale_and_sums = share * summary.xyz;
        squares[token] += summary.w;
        DOTS halves[2] = {DOTS(0), DOTS(0)};
        [[unroll]] for (uint part = 0; part < 2; ++part) {
            const uvec4 activations = own.at[part];
            [[unroll]] for (uint step = 0; step < 4; ++step) {
                halves[is_halved(format) ? part : 0] += dots(quants[4 * part + step], activations[step]);
            }
        }
        const float first_sum = scale_and_sums.y + (is_halved(format) ? 0 : scale_and_sums.z);
        sums[token] += scale_of(format, weights, 0, row) * (scale_and_sums.x * vec4(halves[0])) +
                       (is_centered ? vec4(0) : offset_of(format, weights, 0, row) * first_sum);
        if (is_halved(format)) {
            sums[token] += scale_of(format, weights, 1, row) * (scale_and_sums.x * vec4(halves[1])) +
                           (is_centered ? vec4(0) : offset_of(format, weights, 1, row) * scale_and_sums.z);
        }
    }
}

uint run_of(uint group) {
    return kBlocks == kSumBlocks ? group / args.group_count : 0;
}

uint index_of(uint group, uint row) {
    return first_group_of(run_expert(run_of(group)), row) + group - run_of(group) * args.group_count;
}

// Floats are dealt out in parts of a group, whose loads can then all be in flight.
void multiply_floats(uint format, Words strips, Words4 operand, uint row, uint member) {
    const uint kParts = 4;
    const uint kColumns = kGroupColumns / kParts;
    for (uint part = member; part < kRuns * args.group_count * kParts; part += kTeamSize) {
        const uint group = part / kParts;
        const uint first_column = index_of(group, row) * kGroupColumns + part % kParts * kColumns;
        vec4 weights[kColumns];
        [[unroll]] for (uint i = 0; i < kColumns; ++i) {
            weights[i] = float_weight(format, strips, first_column + i, row % kStripRows);
        }
        const float share = run_share(run_of(group));
        [[unroll]] for (uint token = 0; token < kTokens; ++token) {
            [[unroll]] for (uint i = 0; i < kColumns; i += 4) {
                const uvec4 inputs = operand.at[(operand_groups[token] * kParts + part) * (kColumns / 4) + i / 4];
                sums[token] += mat4(weights[i], weights[i + 1], weights[i + 2], weights[i + 3]) *
                               (share * uintBitsToFloat(inputs));
            }
        }
    }
}

// Each group is asked for before the one that precedes it is multiplied.
void multiply_quants(uint format, Words strips, Words4 operand, uint row, uint member) {
    const uint end = kRuns * args.group_count;
    Group next = load_group(format, strips, index_of(min(member, end - 1), row), row % kStripRows);
    for (uint group = member; group < end; group += kTeamSize) {
        const float share = run_share(run_of(group));
        const Group weights = next;
        if (group + kTeamSize < end) {
            next = load_group(format, strips, index_of(group + kTeamSize, row), row % kStripRows);
        }
#ifndef ONLY_TYPE
        if (family_of(format) == kFloat) {
            add_float_group(format, weights, operand, group, row % kStripRows, share);
            continue;
        }
#endif
        add_quantized_group(format, weights, operand, group, row % kStripRows, share);
    }
}

void multiply(uint format, Words strips, Words4 operand, uint row, uint member) {
    if (is_float(format)) {
        multiply_floats(format, strips, operand, row, member);
    } else {
        multiply_quants(format, strips, operand, row, member);
    }
}

#include "column_results.glsl"

// Grid: blocks of tokens, then of rows, so that the workgroups which share weights run together.
void main() {
    if (kBlocks == kSortedBlocks && block_length() == 0) {
        return;
    }
    if (shares_levels(kMainFormat) || shares_levels(kGateFormat)) {
        share_levels();
    }
    if (kMainEntries + kGateEntries != 0) {
        share_codebooks();
    }
    const uint thread = gl_LocalInvocationID.x;
    const bool is_gate = thread / kLanes >= kTeamSize;
    const uint member = thread / kLanes - (is_gate ? kTeamSize : 0);
    const uint first_row = gl_WorkGroupID.y * kRows;

    [[unroll]] for (uint token = 0; token < kTokens; ++token) {
        sums[token] = vec4(0);
        squares[token] = 0;
        operand_groups[token] = operand_of(token) * args.group_count;
    }

    // In the end an invocation finishes one row of one token in each pass. It asks now for what it
    // will then need.
    const uint in_pass = thread / kRows;
    const uint row = first_row + thread % kRows;
    const bool finishes = in_pass < kPassTokens && row < args.rows;
    const float gain = kHandsOver && finishes && IS_GIVEN(args.next_gain) ? args.next_gain.at[row] : 1;
    const vec2 biases = kHasBiases && finishes ? biases_of(row) : vec2(0);
    const vec2 first_updates = finishes ? updates_of(in_pass, row) : vec2(0);
    const float first_residual = finishes ? residual_of(in_pass, row) : 0;

    Words strips = Words(is_gate ? uvec2(args.gate_strips) : uvec2(args.strips));
    Words4 operand = Words4(is_gate ? uvec2(args.gate_operand) : uvec2(args.operand));
    if (kGateFormat != kMainFormat && is_gate) {
        multiply(kGateFormat, strips, operand, first_row + thread % kLanes * 4, member);
    } else {
        multiply(kMainFormat, strips, operand, first_row + thread % kLanes * 4, member);
    }

    [[unroll]] for (uint first = 0; first < kTokens; first += kPassTokens) {
        if (first != 0) {
            barrier();
        }
        [[unroll]] for (uint i = 0; i < 4 * kPassTokens; ++i) {
            shares[(i / 4 * gl_WorkGroupSize.x + thread) * 4 + i % 4] = sums[first + i / 4][i % 4];
        }
        [[unroll]] for (uint i = 0; i < kPassTokens; ++i) {
            if (kNormalizes && thread % kLanes == 0) {
                square_shares[(i * gl_WorkGroupSize.x + thread) / kLanes] = squares[first + i];
            }
        }
        barrier();

        const uint token = first + in_pass;
        const bool is_real = finishes && token < block_length();
        float result = 0;
        if (is_real) {
            const vec2 both = vec2(team_sum(in_pass, thread % kRows, 0),
                                   kIsGated ? team_sum(in_pass, thread % kRows, kTeamSize) : 0);
            result = activated(both * (kNormalizes ? norm_factor(in_pass) : 1) + biases +
                               (first == 0 ? first_updates : updates_of(token, row))) +
                     (first == 0 ? first_residual : residual_of(token, row));
            args.results.at[place_of(token, row)] = result;
        }
        if (kHandsOver) {
            const uint group = result_of(token) * (args.result_stride / kGroupColumns) + gl_WorkGroupID.y;
            hand_over(group, is_real, result, gain);
        }
    }
}
