#version 460
// Normalizes rows, if it is given a gain, and writes them in one of these forms:
//
//     floats   f32
//     halves   f16
//     bytes    for each 32: as many signed bytes, their scale, the sum of each half, and 4 unused bytes
//
// Rows are padded with zeros to `padded_size`.
#include "common.glsl"

const uint kFloats = 0, kHalves = 1, kBytes = 2;
layout(constant_id = 0) const uint kForm = kFloats;
layout(local_size_x_id = 1) in;

layout(push_constant) uniform Arguments {
    Floats values;
    Floats gain;
    Floats bias;
    Words results;
    uint size;
    uint padded_size;
    float epsilon;
    uint centred;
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

shared float rounded_sums[gl_WorkGroupSize.x];

// Eight neighbouring invocations have one group.
void write_bytes(uint element, bool is_inside, vec4 x) {
    const uint thread = gl_LocalInvocationID.x;
    const vec2 magnitudes = max(abs(x.xy), abs(x.zw));
    shares[thread] = max(magnitudes.x, magnitudes.y);
    barrier();
    float largest = 1e-30;
    [[unroll]] for (uint i = 0; i < 8; ++i) {
        largest = max(largest, shares[thread / 8 * 8 + i]);
    }
    const vec4 quants = round(x * (127 / largest));
    rounded_sums[thread] = quants.x + quants.y + quants.z + quants.w;
    barrier();

    if (is_inside) {
        const uvec4 bytes = (uvec4(ivec4(quants)) & 0xffu) << uvec4(0, 8, 16, 24);
        const uint group = element / 32 * 12;
        args.results.at[group + thread % 8] = bytes.x | bytes.y | bytes.z | bytes.w;
        if (thread % 8 == 0) {
            vec3 totals = vec3(1, 0, 0);
            [[unroll]] for (uint i = 0; i < 8; ++i) {
                totals[1 + i / 4] += rounded_sums[thread + i];
            }
            Words4(args.results).at[group / 4 + 2] = uvec4(floatBitsToUint(totals * (largest / 127)), 0);
        }
    }
}

// Grid: four columns an invocation; the runs of a row that are normalized apart; rows.
void main() {
    const uint run = gl_WorkGroupID.z * gl_NumWorkGroups.y + gl_WorkGroupID.y;
    const uint column = 4 * gl_GlobalInvocationID.x;
    vec4 x = load_four(args.values, run * args.size, column, 0);
    if (IS_GIVEN(args.gain)) {
        const vec4 gain = load_four(args.gain, 0, column, 0);
        const float mean = args.centred != 0 ? row_mean(run * args.size, 0, false) : 0;
        x = (x - mean) * inversesqrt(row_mean(run * args.size, mean, true) + args.epsilon) * gain;
        if (IS_GIVEN(args.bias)) {
            x += load_four(args.bias, 0, column, 0);
        }
    }

    const uint element = run * args.padded_size + column;
    if (kForm == kBytes) {
        write_bytes(element, column < args.padded_size, x);
    } else if (kForm == kHalves && column < args.padded_size) {
        Words2(args.results).at[element / 4] = uvec2(to_halves(x.xy), to_halves(x.zw));
    } else if (kForm == kFloats) {
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            if (column + i < args.padded_size) {
                args.results.at[element + i] = floatBitsToUint(x[i]);
            }
        }
    }
}
