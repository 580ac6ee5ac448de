#version 460
// Adds up the products of each token's choices by their shares, or the splits of one product.
#include "common.glsl"

layout(local_size_x = kRowThreads) in;

layout(push_constant) uniform Arguments {
    Floats routing;  // null for splits
    Floats products; // [choice][width]
    Floats residual; // may be null
    Floats results;
    uint count; // of each token's choices
    uint width;
} args;

// Grid: a column an invocation; rows.
void main() {
    const uint column = gl_GlobalInvocationID.x;
    const uint token = gl_WorkGroupID.y;
    if (column >= args.width) {
        return;
    }
    float sum = 0;
    for (uint choice = token * args.count; choice < (token + 1) * args.count; ++choice) {
        const float share = IS_GIVEN(args.routing) ? share_of(args.routing, args.count, choice) : 1;
        sum += share * args.products.at[choice * args.width + column];
    }
    const uint index = token * args.width + column;
    args.results.at[index] = IS_GIVEN(args.residual) ? sum + args.residual.at[index] : sum;
}
