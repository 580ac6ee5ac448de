// How columns.comp joins the sums of its invocations, and hands the results to the next product.

const uint kRows = 4 * kLanes;
const uint kPassTokens = kTokens < 4 ? kTokens : 4;
shared float shares[kPassTokens * gl_WorkGroupSize.x * 4]; // [token][slice][row]

float team_sum(uint token, uint row, uint first_slice) {
    const uint first = token * gl_WorkGroupSize.x * 4 + first_slice * kRows + row;
    vec4 sum = vec4(0);
    for (uint at = first; at < first + kTeamSize * kRows; at += 4 * kRows) {
        sum += vec4(shares[at], shares[at + kRows], shares[at + 2 * kRows], shares[at + 3 * kRows]);
    }
    return sum.x + sum.y + sum.z + sum.w;
}

shared float square_shares[kNormalizes ? kPassTokens * gl_WorkGroupSize.x / kLanes : 1]; // [token][slice]

// What an RMS norm multiplies the token by.
float norm_factor(uint token) {
    const uint first = token * gl_WorkGroupSize.x / kLanes;
    vec4 sum = vec4(0);
    for (uint at = first; at < first + kTeamSize; at += 4) {
        sum += vec4(square_shares[at], square_shares[at + 1], square_shares[at + 2], square_shares[at + 3]);
    }
    return inversesqrt((sum.x + sum.y + sum.z + sum.w) / (args.group_count * kGroupColumns) + args.epsilon);
}

// In the results and the residual.
uint place_of(uint token, uint row) {
    return result_of(token) * args.result_stride + row;
}

float residual_of(uint token, uint row) {
    return IS_GIVEN(args.residual) ? args.residual.at[place_of(token, row)] : 0;
}

shared vec2 handed[kHandsOver ? kPassTokens * kRows : 1]; // [token][row]: with the gain, and without

vec4 unrounded_four(uint index) {
    return vec4(handed[4 * index].x, handed[4 * index + 1].x, handed[4 * index + 2].x, handed[4 * index + 3].x);
}

// Two invocations of each token round its group.
void hand_over(uint token, bool is_real, float result, float gain) {
    const uint thread = gl_LocalInvocationID.x;
    if (is_real) {
        handed[thread] = vec2(result * gain, result);
    }
    barrier();
    if (is_real && thread % kRows < 2) {
        float sum = 0;
        [[unroll]] for (uint i = 0; i < kGroupColumns; ++i) {
            const float plain = handed[thread / kRows * kRows + i].y;
            sum += plain * plain;
        }
        const uint group = result_of(token) * (args.result_stride / kGroupColumns) + gl_WorkGroupID.y;
        round_half_group(args.next_operand, group, thread % kRows, thread / kRows);
        if (thread % kRows == 0) {
            args.next_operand.at[group * kGroupWords + kSquaresWord] = floatBitsToUint(sum);
        }
    }
}
