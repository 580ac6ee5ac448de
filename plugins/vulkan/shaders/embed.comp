#version 460
// Looks up the rows of a table, or of the piece of it that starts at `first_row`.
#include "common.glsl"
#include "strips.glsl"

layout(constant_id = 0) const uint kType = 0;
const uint kFormat = FORMAT_OF(kType);
layout(local_size_x = kRowThreads) in;

layout(push_constant) uniform Arguments {
    Words strips;
    Words ids; // tokens, positions, or the floats of an input
    Words choices;
    Floats results;
    Words codebooks;
    uint first_row;
    uint rows;
    uint columns;
    uint has_floats;
} args;

uint codebook_entry(uint format, uint index) {
    return args.codebooks.at[codebook_start(format) + index];
}

// Grid: a group an invocation; tokens.
void main() {
    if (shares_levels(kFormat)) {
        share_levels();
    }
    const uint token = gl_WorkGroupID.y;
    const int id = args.has_floats != 0 ? int(uintBitsToFloat(args.ids.at[token])) : int(args.ids.at[token]);
    const uint table_row = (id >= 0 ? id : args.choices.at[-1 - id]) - args.first_row;
    const uint group_count = divide_up(args.columns, kGroupColumns);
    if (table_row >= args.rows || gl_GlobalInvocationID.x >= group_count) {
        return;
    }

    const uint index = table_row / kStripRows * group_count + gl_GlobalInvocationID.x;
    const uint row = table_row % kStripRows;
    Group group;
    if (!is_float(kFormat)) {
        group = load_group(kFormat, args.strips, index, row);
        unpack_steps(kFormat, group, row);
    }
    [[unroll]] for (uint step = 0; step < 8; ++step) {
        const vec4 weights = step_weights(kFormat, args.strips, group, index, step, row);
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            const uint column = gl_GlobalInvocationID.x * kGroupColumns + 4 * step + i;
            if (column < args.columns) {
                args.results.at[token * args.columns + column] = weights[i];
            }
        }
    }
}
