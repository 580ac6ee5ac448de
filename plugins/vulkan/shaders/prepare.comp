#version 460
// Normalizes rows, if it is given a gain, and writes them in one of these forms:
//
//     floats   f32
//     halves   f16, each four in the order 0, 2, 1, 3, in which tiles.comp unpacks quants.
//              Each row is divided by a power of two that brings it into the range of f16
//     tiles    the same halves as [block of kTiledRows][group][16 rows][half of the group][row][column]
//     bytes    see byte_groups.glsl
//
// Rows are padded with zeros to `padded_size`. A norm that is a phase of its own writes floats without
// padding. It may also have a plugin::NormTail, and hand its results over.
#include "common.glsl"
#include "byte_groups.glsl"

const uint kFloats = 0, kHalves = 1, kBytes = 2;
layout(constant_id = 0) const uint kForm = kFloats;
layout(local_size_x_id = 1) in;
layout(constant_id = 2) const uint kTiledRows = 0; // turns halves into tiles, unless it is 0

layout(push_constant) uniform Arguments {
    Floats values;
    Floats gain;
    Floats bias;
    Floats residual;
    Words results;
    Words next_operand; // see Handover
    Floats next_gain;
    Floats scales; // of halves
    uint size;
    uint padded_size;
    float epsilon;
    uint centred;
    float factor;
    uint gain_stride; // from one run of a row to the next; 0 where they share the gain
} args;

#include "workgroup_sum.glsl"

vec4 load_four(Floats values, uint first, uint column, float filler) {
    if (args.size % 4 == 0) {
        return column < args.size ? uintBitsToFloat(Words4(values).at[(first + column) / 4]) : vec4(filler);
    }
    vec4 four;
    [[unroll]] for (uint i = 0; i < 4; ++i) {
        four[i] = column + i < args.size ? values.at[first + column + i] : filler;
    }
    return four;
}

// Every workgroup of a row goes through all of it, which costs less than one more dispatch.
float row_mean(uint first, float mean, bool squared) {
    vec4 sums = vec4(0);
    const uint stride = 4 * gl_WorkGroupSize.x;
    for (uint column = 4 * gl_LocalInvocationID.x; column < args.size; column += 4 * stride) {
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            const vec4 x = load_four(args.values, first, column + i * stride, mean) - mean;
            sums += squared ? x * x : x;
        }
    }
    return workgroup_sum(sums.x + sums.y + sums.z + sums.w) / args.size;
}

shared vec4 unrounded[gl_WorkGroupSize.x];

vec4 unrounded_four(uint index) {
    return unrounded[index];
}

// Eight neighbouring invocations have one group.
void write_bytes(Words operand, uint element, bool is_inside, vec4 x) {
    const uint thread = gl_LocalInvocationID.x;
    unrounded[thread] = x;
    barrier();
    if (is_inside && thread % 4 == 0) {
        round_half_group(operand, element / 32, thread / 4 % 2, thread / 8);
    }
}

shared float squares[kForm == kFloats ? gl_WorkGroupSize.x : 1];

void hand_over(uint element, bool is_inside, vec4 x, vec4 next_gain) {
    const uint thread = gl_LocalInvocationID.x;
    squares[thread] = dot(x, x);
    write_bytes(args.next_operand, element, is_inside, x * next_gain);
    if (is_inside && thread % 8 == 0) {
        const float sum = dot(FOUR_OF(squares, thread / 4) + FOUR_OF(squares, thread / 4 + 1), vec4(1));
        args.next_operand.at[element / 32 * kGroupWords + kSquaresWord] = floatBitsToUint(sum);
    }
}

// Returns the run's mean and what its norm multiplies by.
vec2 statistics(uint run) {
    const float mean = args.centred != 0 ? row_mean(run * args.size, 0, false) : 0;
    return vec2(mean, inversesqrt(row_mean(run * args.size, mean, true) + args.epsilon));
}

vec4 normalized(vec4 x, vec4 gain, uint column, vec2 statistics) {
    x = (x - statistics.x) * statistics.y * gain;
    return IS_GIVEN(args.bias) ? x + load_four(args.bias, 0, column, 0) : x;
}

shared uint highest_bits;

vec4 operand_four(uint run, uint pass, vec2 statistics) {
    const uint column = 4 * (pass * gl_WorkGroupSize.x + gl_LocalInvocationID.x);
    const vec4 x = load_four(args.values, run * args.size, column, 0);
    return IS_GIVEN(args.gain) ? normalized(x, load_four(args.gain, 0, column, 0), column, statistics) : x;
}

void store_halves(uint run, uint pass, vec4 x) {
    const uint four = pass * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
    const uint in_block = run % max(kTiledRows, 1);
    const uint in_tiles = four / 8 * 8 * kTiledRows + (in_block / 16 * 2 + four / 4 % 2) * 64 + in_block % 16 * 4 + four % 4;
    if (4 * four < args.padded_size) {
        Words2(args.results).at[(run - in_block) * (args.padded_size / 4) + (kTiledRows != 0 ? in_tiles : four)] =
            uvec2(packHalf2x16(x.xz), packHalf2x16(x.yw));
    }
}

// One workgroup takes the whole run. Its first few passes stay in registers, and the others are
// computed again.
void write_halves(uint run) {
    const uint kKept = 4;
    const uint passes = divide_up(args.padded_size, 4 * gl_WorkGroupSize.x);
    if (gl_LocalInvocationID.x == 0) {
        highest_bits = floatBitsToUint(1e-30);
    }
    barrier();
    const vec2 norm = IS_GIVEN(args.gain) ? statistics(run) : vec2(0);

    vec4 kept[kKept];
    vec4 highest = vec4(0);
    [[unroll]] for (uint pass = 0; pass < kKept; ++pass) {
        kept[pass] = operand_four(run, pass, norm);
        highest = max(highest, abs(kept[pass]));
    }
    for (uint pass = kKept; pass < passes; ++pass) {
        highest = max(highest, abs(operand_four(run, pass, norm)));
    }
    atomicMax(highest_bits, floatBitsToUint(max(max(highest.x, highest.y), max(highest.z, highest.w))));
    barrier();

    // The largest element becomes at least 2^14.
    const uint scale_bits = (highest_bits & 0x7f800000u) - (14u << 23);
    const float inverse = uintBitsToFloat((254u << 23) - scale_bits);
    if (gl_LocalInvocationID.x == 0) {
        args.scales.at[run] = uintBitsToFloat(scale_bits);
    }
    [[unroll]] for (uint pass = 0; pass < kKept; ++pass) {
        store_halves(run, pass, kept[pass] * inverse);
    }
    for (uint pass = kKept; pass < passes; ++pass) {
        store_halves(run, pass, operand_four(run, pass, norm) * inverse);
    }
}

// Grid: four columns an invocation, or one workgroup for halves; the runs of a row that are normalized
// apart; rows.
void main() {
    const uint run = gl_WorkGroupID.z * gl_NumWorkGroups.y + gl_WorkGroupID.y;
    if (kForm == kHalves) {
        write_halves(run);
        return;
    }
    const uint column = 4 * gl_GlobalInvocationID.x;
    const bool has_residual = kForm == kFloats && IS_GIVEN(args.residual);
    const bool hands_over = kForm == kFloats && IS_GIVEN(args.next_operand);
    vec4 x = load_four(args.values, run * args.size, column, 0);
    const vec4 residual = has_residual ? load_four(args.residual, run * args.size, column, 0) : vec4(0);
    const vec4 next_gain = hands_over && IS_GIVEN(args.next_gain)
                               ? load_four(args.next_gain, gl_WorkGroupID.y * args.size, column, 0)
                               : vec4(1);
    if (IS_GIVEN(args.gain)) {
        const vec4 gain = load_four(args.gain, gl_WorkGroupID.y * args.gain_stride, column, 0);
        x = normalized(x, gain, column, statistics(run));
    }

    const uint element = run * args.padded_size + column;
    if (kForm == kBytes) {
        write_bytes(args.results, element, column < args.padded_size, x);
    } else {
        x = (x + residual) * args.factor;
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            if (column + i < args.padded_size) {
                args.results.at[element + i] = floatBitsToUint(x[i]);
            }
        }
        if (hands_over) {
            hand_over(element, column < args.size, x, next_gain);
        }
    }
}
