#version 460
// Matmuls for many tokens, on matrix units.
//
// A workgroup multiplies 128 rows by 128 tokens, two groups of 32 columns at a time. Each invocation
// expands one group of one row into shared memory, and copies a part of the tokens there. In a gated
// matmul the later 64 rows are the gate's.
#include "matrices.glsl"
#include "common.glsl"
#include "strips.glsl"
#include "matmul.glsl"

// Shared memory is the bottleneck, so a subgroup takes as many as 64 rows by 64 tokens. Four of them
// multiply the first group, and four the second.
layout(local_size_x = 256) in;
const uint kSide = 128;
const uint kTiles = 4;
const uint kRows = kIsGated ? kSide / 2 : kSide; // of the results
#define OWN_ROWS (gl_SubgroupID % 2 * 64)
#define OWN_TOKENS (gl_SubgroupID / 2 % 2 * 64)
#define OWN_GROUP (gl_SubgroupID / 4)

// [row][8 octets of columns], then the same for tokens. The ninth spreads them over the banks.
const uint kPitch = 9;
const uint kTokensStart = kSide * kPitch;
shared uvec4 staged[2 * kSide * kPitch];
shared float token_scales[kSide];

#include "half_weights.glsl"

SUM_MATRIX sums[kTiles * kTiles]; // [tokens][rows]

// Beside its row of weights, this invocation stages an octet of four tokens.
bool is_other_type;
uint token_starts[4];

// The next of those, on their way from memory.
uint next_index;
Group next_group;
uvec4 next_octets[4];

// A group past the last repeats it, and is never multiplied.
void fetch(uint group) {
    const uint thread = gl_LocalInvocationID.x;
    next_index = first_group + min(group + thread / kSide, args.group_count - 1);
    if (is_other_type && !is_float(kGateFormat)) {
        next_group = load_group(kGateFormat, Words(strips), next_index, row);
    } else if (!is_other_type && !is_float(kMainFormat)) {
        next_group = load_group(kMainFormat, Words(strips), next_index, row);
    }
    [[unroll]] for (uint i = 0; i < 4; ++i) {
        next_octets[i] = args.operand.at[token_starts[i] + min(4 * group + thread % 8, 4 * args.group_count - 1)];
    }
}

void stage_fetched() {
    const uint thread = gl_LocalInvocationID.x;
    [[unroll]] for (uint i = 0; i < 4; ++i) {
        staged[kTokensStart + (32 * i + thread / 8) * kPitch + thread % 8] = next_octets[i];
    }
    const uint to = thread % kSide * kPitch + thread / kSide * 4;
    if (is_other_type) {
        expand(kGateFormat, next_group, next_index, to);
    } else {
        expand(kMainFormat, next_group, next_index, to);
    }
}

// A subgroup's part of one step of 16 columns.
LEFT_MATRIX weights[kTiles];
RIGHT_MATRIX tokens[kTiles];

void read_step(uint step) {
    const uint octet = 4 * OWN_GROUP + 2 * step;
    [[unroll]] for (uint i = 0; i < kTiles; ++i) {
        LOAD_MATRIX(weights[i], staged, (OWN_ROWS + 16 * i) * kPitch + octet, kPitch, kRowMajor);
        LOAD_MATRIX(tokens[i], staged, kTokensStart + (OWN_TOKENS + 16 * i) * kPitch + octet, kPitch, kColumnMajor);
    }
}

// An expert often has too few tokens to fill the tiles.
void multiply_step(uint token_count) {
    [[unroll]] for (uint j = 0; j < kTiles; ++j) {
        if (kBlocks != kSortedBlocks || OWN_TOKENS + 16 * j < token_count) {
            [[unroll]] for (uint i = 0; i < kTiles; ++i) {
                sums[j * kTiles + i] = MULTIPLY_ADD(weights[i], tokens[j], sums[j * kTiles + i]);
            }
        }
    }
}

// Sums pass through shared memory, as [group][token][row] floats.
const uint kPassTokens = 32;
const uint kSumPitch = kSide / 4 + 1;

void stage_sums(uint first_token) {
    [[unroll]] for (uint j = 0; j < kTiles; ++j) {
        if (OWN_TOKENS + j / 2 * kPassTokens == first_token) {
            [[unroll]] for (uint i = 0; i < kTiles; ++i) {
                STORE_MATRIX(sums[j * kTiles + i], staged,
                             (OWN_GROUP * kPassTokens + j % 2 * 16) * kSumPitch + OWN_ROWS / 4 + 4 * i, kSumPitch,
                             kColumnMajor);
            }
        }
    }
}

float staged_sum(uint token, uint staged_row) {
    const uint at = token * kSumPitch + staged_row / 4;
    return uintBitsToFloat(staged[at][staged_row % 4]) +
           uintBitsToFloat(staged[at + kPassTokens * kSumPitch][staged_row % 4]);
}

// An invocation keeps its row. It takes all its tokens of a pass through each stage together, since
// so few subgroups hide no latency for each other.
void write_results(uint token_count) {
    const uint kOwn = kPassTokens * kRows / 256;
    const uint own_row = gl_LocalInvocationID.x % kRows;
    const uint first_own = gl_LocalInvocationID.x / kRows * kOwn;
    const uint matrix_row = gl_WorkGroupID.y * kRows + own_row;
    const uint real_row = min(matrix_row, args.rows - 1);
    const vec2 biases = gl_WorkGroupID.z == 0 ? biases_of(real_row) : vec2(0);
    for (uint first_token = 0; first_token < token_count; first_token += kPassTokens) {
        barrier();
        stage_sums(first_token);
        barrier();

        uint places[kOwn];
        vec2 added[kOwn];
        [[unroll]] for (uint i = 0; i < kOwn; ++i) {
            added[i] = biases;
        }
        if (kRank != 0 && gl_WorkGroupID.z == 0) {
            [[unroll]] for (uint i = 0; i < kOwn; ++i) {
                added[i] += updates_of(first_token + first_own + i, real_row);
            }
        }
        float results[kOwn];
        [[unroll]] for (uint i = 0; i < kOwn; ++i) {
            const uint token = first_own + i;
            places[i] = (result_of(first_token + token) * gl_NumWorkGroups.z + gl_WorkGroupID.z) * args.result_stride + real_row;
            const vec2 scaled = vec2(staged_sum(token, own_row), staged_sum(token, own_row + kSide - kRows));
            results[i] = activated(scaled * matrix_scales() * token_scales[first_token + token] + added[i]);
        }
        if (IS_GIVEN(args.residual)) {
            [[unroll]] for (uint i = 0; i < kOwn; ++i) {
                results[i] += args.residual.at[places[i]];
            }
        }
        [[unroll]] for (uint i = 0; i < kOwn; ++i) {
            if (first_token + first_own + i < token_count && matrix_row < args.rows) {
                args.results.at[places[i]] = results[i];
            }
        }
    }
}

// Grid: blocks of tokens; blocks of rows; splits of the columns, whose results are then [token][split].
// The operand is f16, padded with zeros to whole groups.
void main() {
    const uint token_count = block_length();
    if (kBlocks == kSortedBlocks && token_count == 0) {
        return;
    }
    const uint thread = gl_LocalInvocationID.x;
    const bool is_gate = thread % kSide >= kRows;
    take_row(is_gate, min(gl_WorkGroupID.y * kRows + thread % kRows, args.rows - 1));
    is_other_type = kGateFormat != kMainFormat && is_gate;
    [[unroll]] for (uint i = 0; i < 4; ++i) {
        token_starts[i] = operand_of(32 * i + thread / 8) * args.group_count * 4;
    }

    [[unroll]] for (uint i = 0; i < kTiles * kTiles; ++i) {
        sums[i] = SUM_MATRIX(0.0);
    }
    const uint begin = args.group_count * gl_WorkGroupID.z / gl_NumWorkGroups.z;
    const uint end = args.group_count * (gl_WorkGroupID.z + 1) / gl_NumWorkGroups.z;
    fetch(begin);
    if (thread < kSide) {
        token_scales[thread] = Floats(args.gate_operand).at[operand_of(thread)];
    }
    stage_fetched();

    // With the second step in registers, the next groups can be staged. Half of the subgroups multiply
    // before they do their part of that and half after, so that the matrix units stay busy.
    for (uint group = begin; group < end; group += 2) {
        const bool is_real = group + OWN_GROUP < end;
        barrier();
        fetch(group + 2); // between barriers, or compilers move it up and then wait for it at once
        read_step(0);
        if (is_real) {
            multiply_step(token_count);
        }
        read_step(1);
        barrier();
        if (is_real && OWN_GROUP == 0) {
            multiply_step(token_count);
        }
        stage_fetched();
        if (is_real && OWN_GROUP != 0) {
            multiply_step(token_count);
        }
    }
    write_results(token_count);
}
