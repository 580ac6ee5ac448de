// For a workgroup whose first kHandedResults invocations have a result each, which it hands over.

shared vec2 handed[kHandedResults]; // with the next gain, and without

vec4 unrounded_four(uint index) {
    return vec4(handed[4 * index].x, handed[4 * index + 1].x, handed[4 * index + 2].x, handed[4 * index + 3].x);
}

// The whole workgroup calls it. Each 32 invocations have one `group` of the operand, which the first
// two of them round.
void hand_over(uint group, bool is_real, float result, float gain) {
    const uint thread = gl_LocalInvocationID.x;
    if (is_real) {
        handed[thread] = vec2(result * gain, result);
    }
    barrier();
    if (is_real && thread % 32 < 2) {
        float sum = 0;
        [[unroll]] for (uint i = 0; i < 32; ++i) {
            const float plain = handed[thread / 32 * 32 + i].y;
            sum += plain * plain;
        }
        round_half_group(args.next_operand, group, thread % 32, thread / 32);
        if (thread % 32 == 0) {
            args.next_operand.at[group * kGroupWords + kSquaresWord] = floatBitsToUint(sum);
        }
    }
}
