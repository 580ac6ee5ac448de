#version 460
// The operations in which an invocation can compute one element alone.
#include "common.glsl"
#include "byte_groups.glsl"

// The numbers of backplane/graph.h.
const uint kSelectRows = 2, kSlice = 3, kAdd = 4, kMultiply = 5, kScale = 6, kSoftCap = 7;
const uint kActivation = 11, kGatedActivation = 12, kRope = 13, kScaleRows = 16, kClampedGatedActivation = 17;

layout(local_size_x = kRowThreads) in;

layout(push_constant) uniform Arguments {
    Floats x0;
    Floats x1;
    Floats results;
    Words selected;
    Floats angles;
    Words next_operand; // see Handover
    Floats next_gain;
    uint op;
    uint parameter; // the first two words of bp_parameters
    uint second_parameter;
    uint x0_width;
    uint width;
    Rotation rotation;
} args;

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
    case kRope:
        const uint in_head = column % args.parameter;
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
