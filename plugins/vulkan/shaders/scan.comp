#version 460
// The selective scan. A page of its state is [head][head_size][kStateSize].
//
// The rows of a head's state never meet. A workgroup keeps 16 of them in registers for all the tokens
// of a sequence, an eighth of a row in each invocation, and stages the tokens a chunk at a time.
#include "common.glsl"

layout(constant_id = 0) const uint kStateSize = 128;
layout(local_size_x = kRowThreads) in;

layout(push_constant) uniform Arguments {
    Words sequences;
    Words page_table;
    Floats inputs; // x, B and C
    Floats steps;
    Floats decay_rates;
    Floats step_biases;
    Floats skips;
    Words4 states;
    Floats results;
    uint groups;
    uint head_size;
    float least_step;
    uint longest_history;
} args;

const uint kRows = 16;
const uint kParts = kRowThreads / kRows;
const uint kPartQuads = (kStateSize + 4 * kParts - 1) / (4 * kParts);
const uint kQuads = kParts * kPartQuads; // padded with zeros

// As many tokens as stay within the 16 KiB of shared memory that every device has.
const uint kChunk = kStateSize <= 128 ? 8 : 4;
const uint kStagedQuads = 2 * kChunk * kQuads;
const uint kLoads = (kStagedQuads + kRowThreads - 1) / kRowThreads;

shared vec4 vectors[kStagedQuads];       // [token][B or C][quad]
shared vec2 updates[kChunk * kRows];     // [token][row]: the decay, and x times the step
shared float sums[kChunk * kRowThreads]; // [token][row][part]

// The next chunk, on its way. An invocation has x and the step of one token and row.
vec4 next_vectors[kLoads];
vec2 next_input;

vec4 state[kPartQuads];

uint inner_width() {
    return gl_NumWorkGroups.y * args.head_size;
}

uint column_of(uint row) {
    return gl_WorkGroupID.y * args.head_size + min(gl_WorkGroupID.x * kRows + row, args.head_size - 1);
}

// Tokens past the last repeat it.
void load_chunk(uint first, uint last) {
    const uint thread = gl_LocalInvocationID.x;
    const uint group = gl_WorkGroupID.y / (gl_NumWorkGroups.y / args.groups);
    const uint width = inner_width() + 2 * args.groups * kStateSize;
    [[unroll]] for (uint i = 0; i < kLoads; ++i) {
        const uint index = i * kRowThreads + thread;
        const uint quad = index % kQuads;
        const uint at = min(first + index / (2 * kQuads), last) * width + inner_width() +
                        (index / kQuads % 2 * args.groups + group) * kStateSize + min(4 * quad, kStateSize - 4);
        const vec4 four = vec4(args.inputs.at[at], args.inputs.at[at + 1], args.inputs.at[at + 2], args.inputs.at[at + 3]);
        next_vectors[i] = 4 * quad < kStateSize ? four : vec4(0);
    }
    const uint token = min(first + thread / kRows, last);
    next_input = vec2(args.inputs.at[token * width + column_of(thread % kRows)],
                      args.steps.at[token * gl_NumWorkGroups.y + gl_WorkGroupID.y]);
}

void store_state(uint page) {
    const uint row = gl_LocalInvocationID.x / kParts;
    const uint first_quad = (page * inner_width() + column_of(row)) * (kStateSize / 4);
    [[unroll]] for (uint i = 0; i < kPartQuads; ++i) {
        const uint quad = i * kParts + gl_LocalInvocationID.x % kParts;
        if (gl_WorkGroupID.x * kRows + row < args.head_size && 4 * quad < kStateSize) {
            args.states.at[first_quad + quad] = floatBitsToUint(state[i]);
        }
    }
}

// Grid: slices of rows; heads; sequences.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    const Sequence sequence = sequence_of(args.sequences, args.page_table, gl_WorkGroupID.z);
    const uint end = sequence.first + sequence.count;
    load_chunk(sequence.first, end - 1);
    const float decay_rate = args.decay_rates.at[gl_WorkGroupID.y];
    const float step_bias = args.step_biases.at[gl_WorkGroupID.y];
    const float skip = args.skips.at[gl_WorkGroupID.y];

    const uint row = thread / kParts;
    const uint part = thread % kParts;
    const bool keeps_history = wants_history(sequence, args.page_table, args.longest_history);
    const uint first_quad = (sequence.page * inner_width() + column_of(row)) * (kStateSize / 4);
    [[unroll]] for (uint i = 0; i < kPartQuads; ++i) {
        const uint quad = i * kParts + part;
        const bool is_stored = sequence.position != 0 && 4 * quad < kStateSize;
        state[i] = is_stored ? uintBitsToFloat(args.states.at[first_quad + quad]) : vec4(0);
    }

    for (uint first = sequence.first; first < end; first += kChunk) {
        [[unroll]] for (uint i = 0; i < kLoads; ++i) {
            if (i * kRowThreads + thread < kStagedQuads) {
                vectors[i * kRowThreads + thread] = next_vectors[i];
            }
        }
        const float x = next_input.x;
        const float step = max(softplus(next_input.y + step_bias), args.least_step);
        if (thread < kChunk * kRows) {
            updates[thread] = vec2(exp(decay_rate * step), x * step);
        }
        barrier();
        if (first + kChunk < end) {
            load_chunk(first + kChunk, end - 1);
        }

        const uint count = min(kChunk, end - first);
        for (uint token = 0; token < count; ++token) {
            if (keeps_history && first + token != sequence.first) {
                store_state(page_before(sequence, args.page_table, end - first - token));
            }
            const vec2 update = updates[token * kRows + row];
            vec4 sum = vec4(0);
            [[unroll]] for (uint i = 0; i < kPartQuads; ++i) {
                const uint at = 2 * token * kQuads + i * kParts + part;
                state[i] = state[i] * update.x + vectors[at] * update.y;
                sum += state[i] * vectors[at + kQuads];
            }
            sums[token * kRowThreads + thread] = dot(sum, vec4(1));
        }
        barrier();

        if (thread / kRows < count && gl_WorkGroupID.x * kRows + thread % kRows < args.head_size) {
            float result = skip * x;
            [[unroll]] for (uint i = 0; i < kParts; ++i) { // neighbours begin in different banks
                result += sums[thread * kParts + (i + thread / 4) % kParts];
            }
            args.results.at[(first + thread / kRows) * inner_width() + column_of(thread % kRows)] = result;
        }
    }

    store_state(sequence.page);
}
