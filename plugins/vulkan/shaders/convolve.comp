#version 460
// The causal convolution. A page of its state is [row][channel], and position p lies in row p % kRows.
//
// Positions that are kDilation apart form a strand, which has its own rows of the state. An invocation
// slides along a few tokens of one strand of one channel. Only the one with the strand's first tokens
// needs the old state, so it can also write the new one.
#include "common.glsl"

const uint kSlideTokens = 8; // no fewer than the rows of any strand
layout(constant_id = 0) const uint kTaps = 4;
layout(constant_id = 1) const uint kDilation = 1;
layout(local_size_x = kRowThreads) in;

layout(push_constant) uniform Arguments {
    Words sequences;
    Words page_table;
    Floats values;
    Floats taps; // [channel][kTaps]
    Floats biases; // may be null
    Floats states;
    Floats results;
    uint channels;
    uint activation;
    uint longest_history;
} args;

const uint kRows = (kTaps - 1) * kDilation;

uint state_index(uint page, uint position) {
    return (page * kRows + position % kRows) * args.channels + gl_GlobalInvocationID.x;
}

// Returns the input that lies `back` positions before a token of the step.
float input_at(Sequence sequence, uint token, uint back) {
    if (token >= back) {
        return args.values.at[(sequence.first + token - back) * args.channels + gl_GlobalInvocationID.x];
    }
    const uint position = sequence.position + token;
    return position < back ? 0 : args.states.at[state_index(sequence.page, position - back)];
}

// Writes one strand's rows, while the old state is still there.
void write_history(Sequence sequence, uint strand) {
    for (uint done = 1; done < sequence.count; ++done) {
        const uint page = page_before(sequence, args.page_table, sequence.count - done);
        const uint end = sequence.position + done;
        for (uint back = (done + kDilation - 1 - strand) % kDilation + 1; back <= min(kRows, end); back += kDilation) {
            args.states.at[state_index(page, end - back)] = input_at(sequence, done, back);
        }
    }
}

// Grid: a channel an invocation; slides, again for every strand; sequences.
void main() {
    const uint channel = gl_GlobalInvocationID.x;
    const Sequence sequence = sequence_of(args.sequences, args.page_table, gl_WorkGroupID.z);
    const uint begin = gl_WorkGroupID.y / kDilation * kSlideTokens * kDilation + gl_WorkGroupID.y % kDilation;
    if (channel < args.channels && begin < kDilation && wants_history(sequence, args.page_table, args.longest_history)) {
        write_history(sequence, begin);
    }
    if (channel >= args.channels || begin >= sequence.count) {
        return;
    }

    const float bias = IS_GIVEN(args.biases) ? args.biases.at[channel] : 0;
    float taps[kTaps];
    float window[kTaps];
    [[unroll]] for (uint tap = 0; tap < kTaps; ++tap) {
        taps[tap] = args.taps.at[channel * kTaps + tap];
        window[tap] = tap == 0 ? 0 : input_at(sequence, begin, (kTaps - tap) * kDilation);
    }
    for (uint token = begin; token < min(begin + kSlideTokens * kDilation, sequence.count); token += kDilation) {
        float sum = bias;
        [[unroll]] for (uint tap = 0; tap < kTaps; ++tap) {
            window[tap] = tap + 1 < kTaps ? window[min(tap + 1, kTaps - 1)] : input_at(sequence, token, 0);
            sum += taps[tap] * window[tap];
        }
        args.results.at[(sequence.first + token) * args.channels + channel] = activate(args.activation, sum);
    }

    if (begin < kDilation) {
        const uint last = begin + (sequence.count - 1 - begin) / kDilation * kDilation;
        [[unroll]] for (uint back = 0; back < kRows; back += kDilation) {
            if (back <= last) {
                args.states.at[state_index(sequence.page, sequence.position + last - back)] = input_at(sequence, last, back);
            }
        }
    }
}
