#version 460
// The gated delta rule in its chunked form. A page of its state is [head][kKeySize][value_size].
//
// The columns of a head's state S never meet. A workgroup keeps 32 of them in registers for all
// the tokens of a sequence, a quarter of a column in each invocation. Within a chunk, let g[t] be
// the logarithm of the decay up to token t, and D[t][s] = exp(g[t] - g[s]). Then
//
//     u[t] = strength[t] (v[t] - exp(g[t]) k[t] S - sum over s < t of D[t][s] (k[t].k[s]) u[s])
//     y[t] = exp(g[t]) q[t] S + sum over s <= t of D[t][s] (q[t].k[s]) u[s]
//     S    = exp(g[last]) S + sum over s of D[last][s] outer(k[s], u[s])
//
// so all products with S are with the one that the chunk began with.
#include "common.glsl"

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
    uint longest_history;
} args;

const uint kHeadsTiled = 1; // of backplane/graph.h

const uint kColumns = 32;
const uint kParts = kRowThreads / kColumns;
const uint kPartQuads = (kKeySize + 4 * kParts - 1) / (4 * kParts);
const uint kQuads = kParts * kPartQuads; // padded with zeros

// As many tokens as leave the rest within the 16 KiB of shared memory that every device has.
const uint kChunk = 8;
const uint kStagers = kRowThreads / kChunk; // of each token

const uint kKeys = 0;
const uint kQueries = 1;

shared vec4 vectors[2 * kChunk * kQuads]; // [kKeys or kQueries][token], not yet of length 1
shared float values[kChunk * kColumns];
shared vec2 gates[kChunk];                // the logarithm of a token's own decay, and its strength
shared float overlaps[2][kChunk][kChunk]; // of each key or query with each key
shared float unit_factors[2][kChunk];
shared float parts_sums[kChunk * kRowThreads];

uint token_count; // of the chunk
vec4 state[kPartQuads];

#define EACH_TOKEN(t) [[unroll]] for (uint t = 0; t < kChunk; ++t) if (t < token_count)

vec4 load_quad(uint first, uint quad) {
    vec4 four;
    [[unroll]] for (uint i = 0; i < 4; ++i) {
        four[i] = 4 * quad + i < kKeySize ? args.inputs.at[first + 4 * quad + i] : 0;
    }
    return four;
}

uint vector_start(uint kind, uint token) {
    return (kind * kChunk + token) * kQuads;
}

// Tokens past the last repeat it.
void stage(uint first_token) {
    const uint stager = gl_LocalInvocationID.x % kStagers;
    const uint head = gl_WorkGroupID.y;
    const uint head_count = gl_NumWorkGroups.y;
    const uint key_head = args.order == kHeadsTiled ? head % args.key_heads : head / (head_count / args.key_heads);
    const uint keys_width = args.key_heads * kKeySize;
    const uint slot = gl_LocalInvocationID.x / kStagers;
    const uint token = first_token + min(slot, token_count - 1);
    const uint row = token * (2 * keys_width + head_count * args.value_size);

    for (uint quad = stager; quad < kQuads; quad += kStagers) {
        vectors[vector_start(kQueries, slot) + quad] = load_quad(row + key_head * kKeySize, quad);
        vectors[vector_start(kKeys, slot) + quad] = load_quad(row + keys_width + key_head * kKeySize, quad);
    }
    for (uint i = stager; i < kColumns; i += kStagers) {
        const uint column = min(gl_WorkGroupID.x * kColumns + i, args.value_size - 1);
        values[slot * kColumns + i] = args.inputs.at[row + 2 * keys_width + head * args.value_size + column];
    }
    if (stager == 0) {
        const float step = args.steps.at[token * head_count + head] + args.step_biases.at[head];
        gates[slot] = vec2(args.decay_rates.at[head] * softplus(step),
                           sigmoid(args.strengths.at[token * head_count + head]));
    }
}

// An invocation for each. Neighbours begin at different quads, which lie in different banks.
void find_overlaps() {
    const uint kind = gl_LocalInvocationID.x / (kChunk * kChunk);
    const uint later = gl_LocalInvocationID.x / kChunk % kChunk;
    const uint earlier = gl_LocalInvocationID.x % kChunk;
    vec4 overlap = vec4(0);
    vec4 square = vec4(0);
    for (uint i = 0; i < kQuads; ++i) {
        const uint quad = (i + earlier) % kQuads;
        const vec4 own = vectors[vector_start(kind, later) + quad];
        overlap += own * vectors[vector_start(kKeys, earlier) + quad];
        square += own * own;
    }
    overlaps[kind][later][earlier] = dot(overlap, vec4(1));
    if (earlier == 0) {
        unit_factors[kind][later] = inversesqrt(dot(square, vec4(1)) + args.epsilon);
    }
}

uint first_own_quad() {
    return gl_LocalInvocationID.x / kColumns * kPartQuads;
}

// This column of each key's or query's product with S.
void recall(uint kind, out float sums[kChunk]) {
    const uint thread = gl_LocalInvocationID.x;
    EACH_TOKEN(t) {
        vec4 sum = vec4(0);
        [[unroll]] for (uint quad = 0; quad < kPartQuads; ++quad) {
            sum += vectors[vector_start(kind, t) + first_own_quad() + quad] * state[quad];
        }
        parts_sums[t * kRowThreads + thread] = dot(sum, vec4(1));
    }
    barrier();
    EACH_TOKEN(t) {
        sums[t] = 0;
        [[unroll]] for (uint part = 0; part < kParts; ++part) {
            sums[t] += parts_sums[t * kRowThreads + part * kColumns + thread % kColumns];
        }
    }
}

// Takes S through the staged chunk, and gives this column of y.
void advance(out float results[kChunk]) {
    float recalled[kChunk];
    find_overlaps();
    recall(kKeys, recalled);
    barrier();
    recall(kQueries, results);

    // As t grows, these hold D[t][s] u[s], with the factor that gives key s its length of 1.
    float updates[kChunk];
    float log_decay = 0;
    EACH_TOKEN(t) {
        log_decay += gates[t].x;
        const float own_decay = exp(gates[t].x);
        vec2 sums = exp(log_decay) * vec2(recalled[t], results[t]);
        [[unroll]] for (uint s = 0; s < t; ++s) {
            updates[s] *= own_decay;
            sums += updates[s] * vec2(overlaps[kKeys][t][s], overlaps[kQueries][t][s]);
        }
        const float unit = unit_factors[kKeys][t];
        updates[t] = unit * gates[t].y * (values[t * kColumns + gl_LocalInvocationID.x % kColumns] - unit * sums.x);
        results[t] = (sums.y + overlaps[kQueries][t][t] * updates[t]) * unit_factors[kQueries][t] * inversesqrt(kKeySize);
    }

    [[unroll]] for (uint quad = 0; quad < kPartQuads; ++quad) {
        state[quad] *= exp(log_decay);
    }
    EACH_TOKEN(t) {
        [[unroll]] for (uint quad = 0; quad < kPartQuads; ++quad) {
            state[quad] += updates[t] * vectors[vector_start(kKeys, t) + first_own_quad() + quad];
        }
    }
}

void store_state(uint first_element) {
    [[unroll]] for (uint quad = 0; quad < kPartQuads; ++quad) {
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            if (4 * (first_own_quad() + quad) + i < kKeySize) {
                args.states.at[first_element + (4 * quad + i) * args.value_size] = state[quad][i];
            }
        }
    }
}

// Grid: slices of columns; heads; sequences.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    const Sequence sequence = sequence_of(args.sequences, args.page_table, gl_WorkGroupID.z);
    const uint column = gl_WorkGroupID.x * kColumns + thread % kColumns;
    const bool is_inside = column < args.value_size;
    const uint first_row = 4 * first_own_quad();
    const uint page_floats = gl_NumWorkGroups.y * kKeySize * args.value_size;
    const uint in_page = (gl_WorkGroupID.y * kKeySize + first_row) * args.value_size + column;
    const uint first_element = sequence.page * page_floats + in_page;

    [[unroll]] for (uint quad = 0; quad < kPartQuads; ++quad) {
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            const bool is_stored = is_inside && sequence.position != 0 && first_row + 4 * quad + i < kKeySize;
            state[quad][i] = is_stored ? args.states.at[first_element + (4 * quad + i) * args.value_size] : 0;
        }
    }

    const uint end = sequence.first + sequence.count;
    const bool keeps_history = wants_history(sequence, args.page_table, args.longest_history);
    for (uint first = sequence.first; first < end; first += token_count) {
        if (keeps_history && first != sequence.first && is_inside) {
            store_state(page_before(sequence, args.page_table, end - first) * page_floats + in_page);
        }
        token_count = keeps_history ? 1 : min(kChunk, end - first);
        stage(first);
        barrier();
        float results[kChunk];
        advance(results);
        EACH_TOKEN(t) {
            if (is_inside && t % kParts == thread / kColumns) {
                args.results.at[((first + t) * gl_NumWorkGroups.y + gl_WorkGroupID.y) * args.value_size + column] = results[t];
            }
        }
        barrier();
    }

    if (is_inside) {
        store_state(first_element);
    }
}
