#version 460
// The causal convolution. A page of its state is [kTaps - 1][channel], oldest first.
//
// An invocation slides along a few tokens of one channel. Only the one with the first tokens of a
// sequence needs the old state, so it can also write the new one.
#include "common.glsl"

const uint kSlideTokens = 8; // no fewer than the rows of any state
layout(constant_id = 0) const uint kTaps = 4;
layout(local_size_x = kRowThreads) in;

layout(push_constant) uniform Arguments {
    Words sequences;
    Words page_table;
    Floats values;
    Floats taps; // [channel][kTaps]
    Floats states;
    Floats results;
    uint channels;
    uint activation;
} args;

uint state_index(Sequence sequence, uint row) {
    return (sequence.page * (kTaps - 1) + row) * args.channels + gl_GlobalInvocationID.x;
}

// Of the rows of the old state, followed by those of the step.
float input_at(Sequence sequence, uint row) {
    if (row >= kTaps - 1) {
        return args.values.at[(sequence.first + row - (kTaps - 1)) * args.channels + gl_GlobalInvocationID.x];
    }
    return sequence.is_new ? 0 : args.states.at[state_index(sequence, row)];
}

// Grid: a channel an invocation; slides; sequences.
void main() {
    const uint channel = gl_GlobalInvocationID.x;
    const Sequence sequence = sequence_of(args.sequences, args.page_table, gl_WorkGroupID.z);
    const uint begin = gl_WorkGroupID.y * kSlideTokens;
    if (channel >= args.channels || begin >= sequence.count) {
        return;
    }

    float taps[kTaps];
    float window[kTaps];
    [[unroll]] for (uint tap = 0; tap < kTaps; ++tap) {
        taps[tap] = args.taps.at[channel * kTaps + tap];
        window[tap] = tap == 0 ? 0 : input_at(sequence, begin + tap - 1);
    }
    for (uint token = begin; token < min(begin + kSlideTokens, sequence.count); ++token) {
        float sum = 0;
        [[unroll]] for (uint tap = 0; tap < kTaps; ++tap) {
            window[tap] = tap + 1 < kTaps ? window[min(tap + 1, kTaps - 1)] : input_at(sequence, token + tap);
            sum += taps[tap] * window[tap];
        }
        args.results.at[(sequence.first + token) * args.channels + channel] = activate(args.activation, sum);
    }

    if (begin == 0) {
        [[unroll]] for (uint row = 0; row < kTaps - 1; ++row) {
            args.states.at[state_index(sequence, row)] = input_at(sequence, sequence.count + row);
        }
    }
}
