// The causal convolution. A page of its state is [earlier position][channel], oldest first.
//
// A thread slides along a few tokens of one channel. Only the one with the first tokens of a
// sequence needs the old state, so it can also write the new one.
#include "state.cuh"

namespace backplane::cuda {

namespace {

BP_DEVICE int remembered_rows(const ConvolutionArguments &args) {
    return static_cast<int>((args.tap_count - 1) * args.dilation);
}

// Tokens before the step's first are in the state.
BP_DEVICE float input_at(const ConvolutionArguments &args, const Sequence &sequence, int token,
                         uint32_t channel) {
    const size_t width = args.out.width;
    const float *row = token >= 0 ? args.in + (sequence.first + token) * width
                                  : sequence.state + (remembered_rows(args) + token) * width;
    return token < 0 && sequence.is_new ? 0 : row[channel];
}

// It must come before the new state is written.
BP_DEVICE void write_history(const ConvolutionArguments &args, const Sequence &sequence,
                             uint32_t channel) {
    const int remembered = remembered_rows(args);
    const int count = static_cast<int>(sequence.count);
    for (int token = 1 - remembered; sequence.wants_history && token < count - 1; ++token) {
        const float x = input_at(args, sequence, token, channel);
        for (int done = max(token + 1, 1); done < count && done <= token + remembered; ++done) {
            sequence.state_before(count -
                                  done)[(token + remembered - done) * args.out.width + channel] = x;
        }
    }
}

} // namespace

// Grid: channels, a thread each; slides; sequences.
BP_KERNEL(convolve, ConvolutionArguments, kRowThreads, 1) {
    constexpr int kReach = BP_MAX_TAPS - 1;
    release_next_kernel();
    const uint32_t channel = blockIdx.x * kRowThreads + threadIdx.x;
    const size_t width = args.out.width;
    const Sequence sequence(args.step, args.states, blockIdx.z);
    const int count = static_cast<int>(sequence.count);
    const int begin = static_cast<int>(blockIdx.y * kSlideTokens);
    const int remembered = remembered_rows(args);
    if (channel >= width || begin >= count) {
        return;
    }
    float taps[BP_MAX_TAPS]; // by age
    BP_UNROLL
    for (int age = 0; age <= kReach; ++age) {
        taps[age] = age <= remembered ? args.taps[channel * args.tap_count + remembered - age] : 0;
    }
    const float bias = args.biases ? args.biases[channel] : 0;
    await_previous_kernel();

    const auto input = [&](int token) { return input_at(args, sequence, token, channel); };
    float window[kReach + kSlideTokens];
    BP_UNROLL
    for (int i = -kReach; i < int{kSlideTokens}; ++i) {
        window[kReach + i] = i >= -remembered && begin + i < count ? input(begin + i) : 0;
    }
    float next_state[kReach];
    BP_UNROLL
    for (int row = 0; row < kReach; ++row) {
        next_state[row] = begin == 0 && row < remembered ? input(count - remembered + row) : 0;
    }
    BP_UNROLL
    for (int i = 0; i < int{kSlideTokens} && begin + i < count; ++i) {
        float sum = bias;
        BP_UNROLL
        for (int age = 0; age <= kReach; ++age) {
            sum += taps[age] * window[kReach + i - age];
        }
        args.out.floats[(sequence.first + begin + i) * width + channel] =
            activate(args.activation, sum);
    }
    static_assert(BP_MAX_HISTORY < kSlideTokens); // So the window has all of a history.
    BP_UNROLL
    for (int done = 1; done <= BP_MAX_HISTORY && sequence.wants_history && done < count; ++done) {
        float *page = sequence.state_before(count - done) + channel;
        BP_UNROLL
        for (int age = 1; age <= kReach && age <= remembered; ++age) {
            page[(remembered - age) * width] = window[kReach + done - age];
        }
    }
    BP_UNROLL
    for (int row = 0; row < kReach; ++row) {
        if (begin == 0 && row < remembered) {
            sequence.state[row * width + channel] = next_state[row];
        }
    }
}

// Grid: channels, a thread each; slides, each at least as long as the state; sequences.
BP_KERNEL(convolve_dilated, ConvolutionArguments, kRowThreads, 1) {
    begin_kernel();
    const uint32_t channel = blockIdx.x * kRowThreads + threadIdx.x;
    const size_t width = args.out.width;
    const Sequence sequence(args.step, args.states, blockIdx.z);
    const int count = static_cast<int>(sequence.count);
    const int begin = static_cast<int>(blockIdx.y * kDilatedSlideTokens);
    const int remembered = remembered_rows(args);
    if (channel >= width) {
        return;
    }
    for (int token = begin; token < min(count, begin + int{kDilatedSlideTokens}); ++token) {
        float sum = args.biases ? args.biases[channel] : 0;
        for (uint32_t tap = 0; tap < args.tap_count; ++tap) {
            const int at = token - remembered + static_cast<int>(tap * args.dilation);
            sum +=
                args.taps[channel * args.tap_count + tap] * input_at(args, sequence, at, channel);
        }
        args.out.floats[(sequence.first + token) * width + channel] =
            activate(args.activation, sum);
    }
    if (begin == 0) {
        write_history(args, sequence, channel);
    }
    for (int row = 0; begin == 0 && row < remembered; ++row) {
        sequence.state[row * width + channel] =
            input_at(args, sequence, count - remembered + row, channel);
    }
}

} // namespace backplane::cuda
