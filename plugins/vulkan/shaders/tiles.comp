#version 460
// Products for many tokens, on matrix units.
//
// A workgroup multiplies 128 rows by 128 tokens, 64 columns at a time. Each invocation expands one
// group of one row to f16 in shared memory, while its next group is on its way into registers. In
// a gated product the later 64 rows are the gate's.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "common.glsl"
#include "strips.glsl"
#include "product.glsl"

// Eight subgroups of 32, each with 32 rows by 64 tokens.
layout(local_size_x = 256) in;
const uint kSide = 128;
const uint kRowTiles = 2;
const uint kTokenTiles = 4;

// [row][8 octets of columns], then the same for tokens. The ninth spreads them over the banks.
const uint kPitch = 9;
const uint kTokensStart = kSide * kPitch;
shared uvec4 staged[2 * kSide * kPitch];

#define MATRIX(element, use) coopmat<element, gl_ScopeSubgroup, 16, 16, use>
MATRIX(float, gl_MatrixUseAccumulator) sums[kRowTiles * kTokenTiles];

void expand(uint type, Words strips, Group group, uint index, uint row, uint to) {
    [[unroll]] for (uint octet = 0; octet < 4; ++octet) {
        const vec4 low = step_weights(type, strips, group, index, 2 * octet, row);
        const vec4 high = step_weights(type, strips, group, index, 2 * octet + 1, row);
        staged[to + octet] = uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy),
                                   packHalf2x16(high.zw));
    }
}

// An expert often has too few tokens to fill a tile.
void multiply_staged(uint token_count) {
    [[unroll]] for (uint octet = 0; octet < 8; octet += 2) {
        MATRIX(float16_t, gl_MatrixUseA) weights[kRowTiles];
        [[unroll]] for (uint i = 0; i < kRowTiles; ++i) {
            const uint row = (gl_SubgroupID % 4 * kRowTiles + i) * 16;
            coopMatLoad(weights[i], staged, row * kPitch + octet, kPitch, gl_CooperativeMatrixLayoutRowMajor);
        }
        [[unroll]] for (uint j = 0; j < kTokenTiles; ++j) {
            const uint token = (gl_SubgroupID / 4 * kTokenTiles + j) * 16;
            if (kBlocks == kSortedBlocks && token >= token_count) {
                continue;
            }
            MATRIX(float16_t, gl_MatrixUseB) tokens;
            coopMatLoad(tokens, staged, kTokensStart + token * kPitch + octet, kPitch,
                        gl_CooperativeMatrixLayoutColumnMajor);
            [[unroll]] for (uint i = 0; i < kRowTiles; ++i) {
                sums[j * kRowTiles + i] = coopMatMulAdd(weights[i], tokens, sums[j * kRowTiles + i]);
            }
        }
    }
}

// Half of the tokens at a time pass through shared memory, as [token][row] floats.
void write_results(uint rows, uint token_count) {
    const uint pitch = kSide / 4 + 1;
    for (uint pass = 0; pass < 2; ++pass) {
        barrier();
        if (gl_SubgroupID / 4 == pass) {
            [[unroll]] for (uint i = 0; i < kRowTiles * kTokenTiles; ++i) {
                const uint row = (gl_SubgroupID % 4 * kRowTiles + i % kRowTiles) * 16;
                coopMatStore(sums[i], staged, i / kRowTiles * 16 * pitch + row / 4, pitch,
                             gl_CooperativeMatrixLayoutColumnMajor);
            }
        }
        barrier();

        const uint row = gl_LocalInvocationID.x % rows;
        const uint first_token = pass * kSide / 2;
        for (uint token = gl_LocalInvocationID.x / rows; token < kSide / 2; token += 256 / rows) {
            if (first_token + token < token_count && gl_WorkGroupID.y * rows + row < args.rows) {
                finish(first_token + token, gl_WorkGroupID.y * rows + row,
                       uintBitsToFloat(staged[token * pitch + row / 4][row % 4]),
                       uintBitsToFloat(staged[token * pitch + (row + rows) % kSide / 4][row % 4]));
            }
        }
    }
}

// Grid: blocks of tokens, then of rows. The operand is f16, padded with zeros to 64 columns.
void main() {
    const uint token_count = block_length();
    if (kBlocks == kSortedBlocks && token_count == 0) {
        return;
    }
    if (has_levels(kMainType) || has_levels(kGateType)) {
        share_levels();
    }
    const uint thread = gl_LocalInvocationID.x;
    const uint rows = IS_GIVEN(args.gate_strips) ? kSide / 2 : kSide;
    const bool is_gate = thread % kSide >= rows;
    const bool is_other_type = kGateType != kMainType && is_gate;
    Words strips = Words(is_gate ? uvec2(args.gate_strips) : uvec2(args.strips));
    const uint matrix_row = min(gl_WorkGroupID.y * rows + thread % rows, args.rows - 1);
    const uint row = matrix_row % kStripRows;
    const uint pass_count = divide_up(args.group_count, 2);
    const uint first_group = first_group_of(run_expert(0), matrix_row);
    uint operand_rows[4];
    [[unroll]] for (uint i = 0; i < 4; ++i) {
        operand_rows[i] = operand_of(32 * i + thread / 8);
    }

    [[unroll]] for (uint i = 0; i < kRowTiles * kTokenTiles; ++i) {
        sums[i] = MATRIX(float, gl_MatrixUseAccumulator)(0.0);
    }
    Group group;
    uint index;
    uvec4 octets[4];
    for (uint pass = 0; pass <= pass_count; ++pass) {
        if (pass > 0) {
            barrier();
            const uint to = thread % kSide * kPitch + thread / kSide * 4;
            if (is_other_type) {
                expand(kGateType, strips, group, index, row, to);
            } else {
                expand(kMainType, strips, group, index, row, to);
            }
            [[unroll]] for (uint i = 0; i < 4; ++i) {
                staged[kTokensStart + (32 * i + thread / 8) * kPitch + thread % 8] = octets[i];
            }
            barrier();
        }

        // A group past the last repeats it, and meets the operand's zeros.
        const uint next = min(pass, pass_count - 1);
        index = first_group + min(2 * next + thread / kSide, args.group_count - 1);
        if (is_other_type && !is_float(kGateType)) {
            group = load_group(kGateType, strips, index, row);
        } else if (!is_other_type && !is_float(kMainType)) {
            group = load_group(kMainType, strips, index, row);
        }
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            octets[i] = args.operand.at[(operand_rows[i] * pass_count + next) * 8 + thread % 8];
        }

        if (pass > 0) {
            multiply_staged(token_count);
        }
    }
    write_results(rows, token_count);
}
