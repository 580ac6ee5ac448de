#version 460
// The operations in which an invocation can compute one element alone.
#include "common.glsl"
#include "byte_groups.glsl"

// The numbers of backplane/graph.h.
const uint kSelectRows = 2, kSlice = 3, kAdd = 4, kMultiply = 5, kScale = 6, kSoftCap = 7;
const uint kActivation = 11, kGatedActivation = 12, kRope = 13, kScaleRows = 16, kClampedGatedActivation = 17;
const uint kPoolRows = 25, kClamp = 26, kMixStreams = 32, kSpreadStreams = 33;
const uint kPoolJoin = 1;

layout(local_size_x = kRowThreads) in;

layout(push_constant) uniform Arguments {
    Floats x0;
    Floats x1;
    Floats x2;     // or the axes of RoPE by coordinates
    Floats results;
    Words selected; // and then, for each, how many tokens its sequence has from there on
    Floats angles;  // or the frequencies of RoPE by coordinates
    Words next_operand; // see Handover
    Floats next_gain;
    uint op;
    uint parameter; // the first two words of bp_parameters
    uint second_parameter;
    uint x0_width;
    uint x1_width;
    uint width;
    Rotation rotation;
} args;

float mean_of_rows(uint row, uint column) {
    const uint count = args.second_parameter != 0 ? args.second_parameter : args.selected.at[gl_NumWorkGroups.y + row];
    const uint first = args.selected.at[row] * args.width + column;
    float sum = 0;
    for (uint batch = 0; batch < count; batch += 8) {
        [[unroll]] for (uint i = 0; i < 8; ++i) { // so that all these loads are in flight
            const float x = args.x0.at[first + min(batch + i, count - 1) * args.width];
            sum += batch + i < count ? x : 0;
        }
    }
    return sum / count;
}

float mixed(uint index) {
    const uint count = args.x0_width / args.width;
    float sum = 0;
    for (uint stream = 0; stream < count; ++stream) {
        sum += args.x0.at[index + stream * args.width] * args.x1.at[index + stream * args.width];
    }
    return sum / count;
}

// Sines are accurate only up to pi. The whole turns go off in three parts, of which the first two have
// so few bits that their products are exact for any angle below three million.
vec2 turn_by_coordinates(uint row, uint pair) {
    precise float angle = args.x1.at[row * args.x1_width + uint(args.x2.at[pair])] * args.angles.at[pair];
    const float turns = round(angle * 0.159154943);
    angle = angle - turns * 6.25 - turns * 0.033203125 + turns * 1.78178204e-5;
    return vec2(cos(angle), sin(angle));
}

float element(uint row, uint column) {
    const uint index = row * args.x0_width + column;
    switch (args.op) {
    case kSelectRows:
        return args.x0.at[args.selected.at[row] * args.x0_width + column];
    case kSlice:
        return args.x0.at[index + args.parameter];
    case kAdd:
        return args.x0.at[index] + args.x1.at[index];
    case kMultiply:
        return args.x0.at[index] * args.x1.at[index];
    case kScale:
        return args.x0.at[index] * uintBitsToFloat(args.parameter);
    case kSoftCap:
        return soft_cap(args.x0.at[index], uintBitsToFloat(args.parameter));
    case kActivation:
        return activate(args.parameter, args.x0.at[index]);
    case kGatedActivation:
        return activate(args.parameter, args.x0.at[index]) * args.x1.at[index];
    case kScaleRows:
        return args.x0.at[index] * args.x1.at[row];
    case kClampedGatedActivation:
        return clamped_gated(args.x0.at[index], args.x1.at[index], uintBitsToFloat(args.parameter),
                             uintBitsToFloat(args.second_parameter));
    case kPoolRows:
        return args.parameter == kPoolJoin ? args.x0.at[args.selected.at[row] * args.x0_width + column]
                                           : mean_of_rows(row, column);
    case kClamp:
        return clamp(args.x0.at[index], uintBitsToFloat(args.parameter), uintBitsToFloat(args.second_parameter));
    case kMixStreams:
        return mixed(index);
    case kSpreadStreams:
        return args.x0.at[row * args.x0_width + column % args.x0_width] *
                   args.x1.at[row * args.x1_width + column / args.x0_width] +
               (IS_GIVEN(args.x2) ? args.x2.at[row * args.width + column] : 0);
    case kRope:
        const uint in_head = column % args.parameter;
        if (IS_GIVEN(args.x1)) {
            const Paired place = paired(args.rotation, in_head);
            const vec2 turn = turn_by_coordinates(row, place.turns ? place.pair : 0);
            return turned(args.rotation, turn, args.x0, index - in_head, in_head);
        }
        return rotated(args.rotation, args.angles, row, args.x0, index - in_head, in_head);
    }
    return uintBitsToFloat(0x7fc00000u); // NaN; make_recorder sends no other operation here
}

const uint kHandedResults = kRowThreads;
#include "handed_results.glsl"

// Grid: a column an invocation; rows.
void main() {
    const uint column = min(gl_GlobalInvocationID.x, args.width - 1);
    const bool is_real = column == gl_GlobalInvocationID.x;
    const uint place = gl_WorkGroupID.y * args.width + column;
    const float gain = IS_GIVEN(args.next_gain) ? args.next_gain.at[column] : 1;
    const float result = element(gl_WorkGroupID.y, column);
    if (is_real) {
        args.results.at[place] = result;
    }
    if (IS_GIVEN(args.next_operand)) {
        hand_over(place / 32, is_real, result, gain);
    }
}
