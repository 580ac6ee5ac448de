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
    return inversesqrt((sum.x + sum.y + sum.z + sum.w) / (args.group_count * kGroupColumns) + kEpsilon);
}

// In the results and the residual.
uint place_of(uint token, uint row) {
    return result_of(token) * args.result_stride + row;
}

float residual_of(uint token, uint row) {
    return IS_GIVEN(args.residual) ? args.residual.at[place_of(token, row)] : 0;
}

const uint kHandedResults = kHandsOver ? kPassTokens * kRows : 1; // [token][row]
#include "handed_results.glsl"
