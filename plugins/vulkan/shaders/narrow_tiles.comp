#version 460
// Matmuls on matrix units for so few tokens that reading the weights takes most of the time.
//
// A workgroup has one strip of rows and up to 64 tokens. Its subgroups deal out the groups of columns,
// and none waits for another until the end. Each invocation expands its row of a group into its
// subgroup's own shared memory. In a gated matmul the later half of the subgroups work on the gate.
#include "matrices.glsl"
#include "common.glsl"
#include "strips.glsl"
#include "matmul.glsl"

layout(local_size_x_id = 16) in;
const uint kTeamSize = gl_WorkGroupSize.x / kStripRows / (kIsGated ? 2 : 1); // in subgroups
const uint kMostTiles = 4;                                                   // of 16 tokens

// [invocation][4 octets of columns]. The fifth spreads them over the banks.
const uint kPitch = 5;
shared uvec4 staged[gl_WorkGroupSize.x * kPitch];
#define OWN_STAGED (gl_SubgroupID * kStripRows * kPitch)

#include "half_weights.glsl"

SUM_MATRIX sums[kMostTiles * 2]; // [tokens][rows]

// The next group, on its way from memory. Past the last group that one is loaded again.
Group weights;
RIGHT_MATRIX tokens[kMostTiles * 2]; // [tokens][step]

void fetch_weights(uint format, uint group) {
    if (!is_float(format)) {
        weights = load_group(format, Words(strips), first_group + min(group, args.group_count - 1), row);
    }
}

// Tokens past the last are whatever the memory holds, and their results are not written.
void fetch_tokens(uint group) {
    const uint index = gl_WorkGroupID.x * args.group_count + min(group, args.group_count - 1);
    Words4 operand = Words4(advanced(Words(args.operand), index * kBlockSize * (kGroupColumns / 2)));
    [[unroll]] for (uint i = 0; i < kMostTiles * 2; ++i) {
        if (i < kBlockSize / 8) {
            LOAD_MATRIX(tokens[i], operand.at, 32 * i, 2, kColumnMajor);
        }
    }
}

void multiply(uint format, uint member) {
    fetch_weights(format, member);
    fetch_tokens(member);
    for (uint group = member; group < args.group_count; group += kTeamSize) {
        expand(format, weights, first_group + group, OWN_STAGED + gl_SubgroupInvocationID * kPitch);
        fetch_weights(format, group + kTeamSize);
        subgroupBarrier();
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            LEFT_MATRIX left;
            LOAD_MATRIX(left, staged, OWN_STAGED + i % 2 * 16 * kPitch + i / 2 * 2, kPitch, kRowMajor);
            [[unroll]] for (uint tile = 0; tile < kMostTiles; ++tile) {
                if (tile < kBlockSize / 16) {
                    sums[2 * tile + i % 2] = MULTIPLY_ADD(left, tokens[2 * tile + i / 2], sums[2 * tile + i % 2]);
                }
            }
        }
        subgroupBarrier();
        fetch_tokens(group + kTeamSize);
    }
}

// A tile of tokens at a time, each subgroup's sums take the place of its weights, as [token][row] floats.
const uint kSumPitch = kStripRows / 4 + 1;

float team_sum(uint token, uint first_member) {
    const uint own_row = gl_SubgroupInvocationID;
    float sum = 0;
    [[unroll]] for (uint i = 0; i < kTeamSize; ++i) {
        sum += uintBitsToFloat(staged[(first_member + i) * kStripRows * kPitch + token * kSumPitch + own_row / 4][own_row % 4]);
    }
    return sum;
}

void write_tile(uint first_token, uint matrix_row, vec2 biases) {
    for (uint token = gl_SubgroupID; token < min(16, block_length() - first_token); token += gl_NumSubgroups) {
        const uint member = first_token + token;
        const uint place = result_of(member) * args.result_stride + matrix_row;
        const float residual = IS_GIVEN(args.residual) ? args.residual.at[place] : 0;
        const vec2 scales = matrix_scales() * Floats(args.gate_operand).at[result_of(member)];
        const vec2 both = vec2(team_sum(token, 0), kIsGated ? team_sum(token, kTeamSize) : 0);
        args.results.at[place] = activated(both * scales + biases + updates_of(member, matrix_row)) + residual;
    }
}

// Grid: blocks of tokens; strips. The operand has the tiled form of prepare.comp.
void main() {
    const bool is_gate = gl_SubgroupID >= kTeamSize;
    const uint matrix_row = gl_WorkGroupID.y * kStripRows + gl_SubgroupInvocationID;
    take_row(is_gate, matrix_row);
    [[unroll]] for (uint i = 0; i < kMostTiles * 2; ++i) {
        sums[i] = SUM_MATRIX(0.0);
    }
    if (kGateFormat != kMainFormat && is_gate) {
        multiply(kGateFormat, gl_SubgroupID % kTeamSize);
    } else {
        multiply(kMainFormat, gl_SubgroupID % kTeamSize);
    }

    const vec2 biases = biases_of(min(matrix_row, args.rows - 1));
    [[unroll]] for (uint tile = 0; tile < kMostTiles; ++tile) {
        if (tile < kBlockSize / 16 && 16 * tile < block_length()) {
            if (tile != 0) {
                barrier();
            }
            STORE_MATRIX(sums[2 * tile], staged, OWN_STAGED, kSumPitch, kColumnMajor);
            STORE_MATRIX(sums[2 * tile + 1], staged, OWN_STAGED + 4, kSumPitch, kColumnMajor);
            barrier();
            if (matrix_row < args.rows) {
                write_tile(16 * tile, matrix_row, biases);
            }
        }
    }
}
