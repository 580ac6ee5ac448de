#version 460
// The product mask * (A x) of low-rank updates; see backplane/updates.hpp. It reads the input as floats,
// and can do its RMS norm, so it runs beside whatever prepares the operand of the other matmuls.
#include "common.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint kSide = 1; // a workgroup has so many rows of A, and so many tokens

layout(push_constant) uniform Arguments {
    Words4 values;
    Words4 gain;
    Words2 matrix; // rows of f16
    Floats mask;
    Floats results;
    uint fours; // of columns
    uint rank;
    uint tokens;
    float epsilon;
} args;

// Each token has a sum for each row, and then that of its squares.
const uint kSums = kSide * (kSide + 1);
const uint kAtOnce = 4 / kSide; // the fours whose loads are in flight together
shared float shares[kSums * gl_WorkGroupSize.x];
shared float sixteenths[kSums * 16];

float sums[kSums];

void add_four(uint four) {
    const uint at = min(four, args.fours - 1);
    const vec4 gain = IS_GIVEN(args.gain) ? uintBitsToFloat(args.gain.at[at]) : vec4(1);
    vec4 weights[kSide];
    [[unroll]] for (uint row = 0; row < kSide; ++row) {
        const uvec2 halves = args.matrix.at[(gl_WorkGroupID.x * kSide + row) * args.fours + at];
        weights[row] = gain * vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y));
    }
    [[unroll]] for (uint member = 0; member < kSide; ++member) {
        const uint token = min(gl_WorkGroupID.y * kSide + member, args.tokens - 1);
        const vec4 loaded = uintBitsToFloat(args.values.at[token * args.fours + at]);
        const vec4 x = four < args.fours ? loaded : vec4(0);
        [[unroll]] for (uint row = 0; row < kSide; ++row) {
            sums[member * (kSide + 1) + row] += dot(x, weights[row]);
        }
        sums[member * (kSide + 1) + kSide] += dot(x, x);
    }
}

float total(uint index) {
    float sum = 0;
    [[unroll]] for (uint i = 0; i < 16; ++i) {
        sum += sixteenths[16 * index + i];
    }
    return sum;
}

// Grid: blocks of rows, then of tokens.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    [[unroll]] for (uint i = 0; i < kSums; ++i) {
        sums[i] = 0;
    }
    for (uint first = thread; first < args.fours; first += kAtOnce * gl_WorkGroupSize.x) {
        [[unroll]] for (uint i = 0; i < kAtOnce; ++i) {
            add_four(first + i * gl_WorkGroupSize.x);
        }
    }
    [[unroll]] for (uint i = 0; i < kSums; ++i) {
        shares[i * gl_WorkGroupSize.x + thread] = sums[i];
    }
    barrier();
    for (uint index = thread; index < 16 * kSums; index += gl_WorkGroupSize.x) {
        float sum = 0;
        [[unroll]] for (uint i = 0; i < gl_WorkGroupSize.x; i += 16) {
            sum += shares[index / 16 * gl_WorkGroupSize.x + i + index % 16];
        }
        sixteenths[index] = sum;
    }
    barrier();

    const uint token = gl_WorkGroupID.y * kSide + thread / kSide;
    if (thread < kSide * kSide && token < args.tokens) {
        const uint first = thread / kSide * (kSide + 1);
        const uint place = token * args.rank + gl_WorkGroupID.x * kSide + thread % kSide;
        const float norm = IS_GIVEN(args.gain) ? inversesqrt(total(first + kSide) / (4 * args.fours) + args.epsilon) : 1;
        args.results.at[place] = total(first + thread % kSide) * norm * (IS_GIVEN(args.mask) ? args.mask.at[place] : 1);
    }
}
