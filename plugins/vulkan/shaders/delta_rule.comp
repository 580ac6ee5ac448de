#version 460
// The gated delta rule. A page of its state is [head][kKeySize][value_size].
//
// The columns of a head's state S never meet. A workgroup keeps 32 of them in registers for all
// the tokens of a sequence, a quarter of a column in each invocation. With u the token's update,
//
//     u = strength (v - decay k S)      y = decay q S + (q.k) u      S = decay S + outer(k, u)
//
// so both sums are over the old S, and a token takes one barrier. What does not depend on S is
// staged for several tokens at once.
#include "common.glsl"
#include "state.glsl"

layout(constant_id = 0) const uint kKeySize = 128;
layout(local_size_x = kRowThreads) in;

layout(push_constant) uniform Arguments {
    Words sequences;
    Words page_table;
    Floats inputs; // queries, keys and values
    Floats steps;
    Floats strengths;
    Floats decay_rates;
    Floats step_biases;
    Floats states;
    Floats results;
    uint key_heads;
    uint value_size;
    uint order;
    float epsilon;
} args;

const uint kHeadsTiled = 1; // of backplane/graph.h

const uint kColumns = 32;
const uint kParts = kRowThreads / kColumns;
const uint kPartQuads = (kKeySize + 4 * kParts - 1) / (4 * kParts);
const uint kQuads = kParts * kPartQuads; // padded with zeros

const uint kStagedTokens = 8;
const uint kStagers = kRowThreads / kStagedTokens; // of each token

struct Scalars {
    float query_scale;
    float key_scale;
    float overlap; // q.k, once they are scaled
    float decay;
    float strength;
};

shared vec4 queries[kStagedTokens * kQuads];
shared vec4 keys[kStagedTokens * kQuads];
shared float values[kStagedTokens * kColumns];
shared vec3 stagers_sums[kRowThreads]; // q.q, k.k and q.k
shared Scalars scalars[kStagedTokens];
shared vec2 parts_sums[2][kRowThreads]; // q S and k S, of even and odd tokens

// A GPU's logarithm is coarse near 1, which would spoil the slowest decays.
float softplus(float x) {
    const float small = exp(-abs(x));
    return max(x, 0) + (small < 0.03 ? small * (1 - small * (0.5 - small / 3)) : log(1 + small));
}

vec4 load_quad(uint first, uint quad) {
    vec4 four;
    [[unroll]] for (uint i = 0; i < 4; ++i) {
        four[i] = 4 * quad + i < kKeySize ? args.inputs.at[first + 4 * quad + i] : 0;
    }
    return four;
}

// Tokens past the last repeat it.
void stage(uint first_token, uint last_token) {
    const uint thread = gl_LocalInvocationID.x;
    const uint head = gl_WorkGroupID.y;
    const uint head_count = gl_NumWorkGroups.y;
    const uint key_head = args.order == kHeadsTiled ? head % args.key_heads : head / (head_count / args.key_heads);
    const uint keys_width = args.key_heads * kKeySize;
    const uint slot = thread / kStagers;
    const uint token = min(first_token + slot, last_token);
    const uint row = token * (2 * keys_width + head_count * args.value_size);

    vec3 sums = vec3(0);
    for (uint quad = thread % kStagers; quad < kQuads; quad += kStagers) {
        const vec4 query = load_quad(row + key_head * kKeySize, quad);
        const vec4 key = load_quad(row + keys_width + key_head * kKeySize, quad);
        queries[slot * kQuads + quad] = query;
        keys[slot * kQuads + quad] = key;
        sums += vec3(dot(query, query), dot(key, key), dot(query, key));
    }
    stagers_sums[thread] = sums;
    for (uint i = thread % kStagers; i < kColumns; i += kStagers) {
        const uint column = min(gl_WorkGroupID.x * kColumns + i, args.value_size - 1);
        values[slot * kColumns + i] = args.inputs.at[row + 2 * keys_width + head * args.value_size + column];
    }
    const float step = args.steps.at[token * head_count + head] + args.step_biases.at[head];
    const float decay = exp(args.decay_rates.at[head] * softplus(step));
    const float strength = sigmoid(args.strengths.at[token * head_count + head]);
    barrier();

    if (thread % kStagers == 0) {
        [[unroll]] for (uint i = 1; i < kStagers; ++i) {
            sums += stagers_sums[thread + i];
        }
        const vec2 scales = inversesqrt((sums.xy + args.epsilon) * vec2(kKeySize, 1));
        scalars[slot] = Scalars(scales.x, scales.y, sums.z * scales.x * scales.y, decay, strength);
    }
}

vec4 state[kPartQuads];

// Returns this column of y.
float advance(uint slot) {
    const uint thread = gl_LocalInvocationID.x;
    const uint first = slot * kQuads + thread / kColumns * kPartQuads;
    vec4 by_query = vec4(0);
    vec4 by_key = vec4(0);
    [[unroll]] for (uint quad = 0; quad < kPartQuads; ++quad) {
        by_query += queries[first + quad] * state[quad];
        by_key += keys[first + quad] * state[quad];
    }
    parts_sums[slot % 2][thread] = vec2(dot(by_query, vec4(1)), dot(by_key, vec4(1)));
    barrier();

    vec2 sums = vec2(0);
    [[unroll]] for (uint part = 0; part < kParts; ++part) {
        sums += parts_sums[slot % 2][part * kColumns + thread % kColumns];
    }
    const Scalars token = scalars[slot];
    const float update =
        token.strength * (values[slot * kColumns + thread % kColumns] - token.decay * token.key_scale * sums.y);
    [[unroll]] for (uint quad = 0; quad < kPartQuads; ++quad) {
        state[quad] = token.decay * state[quad] + keys[first + quad] * (token.key_scale * update);
    }
    return token.decay * token.query_scale * sums.x + token.overlap * update;
}

// Grid: slices of columns; heads; sequences.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    const Sequence sequence = sequence_of(args.sequences, args.page_table, gl_WorkGroupID.z);
    const uint column = gl_WorkGroupID.x * kColumns + thread % kColumns;
    const bool is_inside = column < args.value_size;
    const uint first_row = thread / kColumns * 4 * kPartQuads;
    const uint first_element =
        ((sequence.page * gl_NumWorkGroups.y + gl_WorkGroupID.y) * kKeySize + first_row) * args.value_size + column;

    [[unroll]] for (uint quad = 0; quad < kPartQuads; ++quad) {
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            const bool is_stored = is_inside && !sequence.is_new && first_row + 4 * quad + i < kKeySize;
            state[quad][i] = is_stored ? args.states.at[first_element + (4 * quad + i) * args.value_size] : 0;
        }
    }

    const uint end = sequence.first + sequence.count;
    for (uint first = sequence.first; first < end; first += kStagedTokens) {
        stage(first, end - 1);
        for (uint token = first; token < min(first + kStagedTokens, end); ++token) {
            const float result = advance(token - first);
            if (is_inside && thread < kColumns) {
                args.results.at[(token * gl_NumWorkGroups.y + gl_WorkGroupID.y) * args.value_size + column] = result;
            }
        }
        barrier();
    }

    [[unroll]] for (uint quad = 0; quad < kPartQuads; ++quad) {
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            if (is_inside && first_row + 4 * quad + i < kKeySize) {
                args.states.at[first_element + (4 * quad + i) * args.value_size] = state[quad][i];
            }
        }
    }
}
