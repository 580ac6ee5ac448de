// The causal convolution. A page of its state is [tap_count - 1][channel], oldest first.
//
// A thread slides along a few tokens of one channel. Only the one with the first tokens of a
// sequence needs the old state, so it can also write the new one.
#include "state.cuh"

namespace backplane::cuda {

// Grid: channels, a thread each; slides; sequences.
BP_KERNEL(convolve, ConvolutionArguments, kRowThreads, 1) {
    constexpr int kReach = BP_MAX_TAPS - 1;
    release_next_kernel();
    const uint32_t channel = blockIdx.x * kRowThreads + threadIdx.x;
    const size_t width = args.out.width;
    const Sequence sequence(args.step, args.states, blockIdx.z);
    const int count = static_cast<int>(sequence.count);
    const int begin = static_cast<int>(blockIdx.y * kSlideTokens);
    const int remembered = static_cast<int>(args.tap_count) - 1;
    if (channel >= width || begin >= count) {
        return;
    }
    float taps[BP_MAX_TAPS]; // by age
    BP_UNROLL
    for (int age = 0; age <= kReach; ++age) {
        taps[age] = age <= remembered ? args.taps[channel * args.tap_count + remembered - age] : 0;
    }
    await_previous_kernel();

    // Tokens before the step's first are in the state.
    const auto input = [&](int token) {
        const float *row = token >= 0 ? args.in + (sequence.first + token) * width
                                      : sequence.state + (remembered + token) * width;
        return token < 0 && sequence.is_new ? 0 : row[channel];
    };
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
        float sum = 0;
        BP_UNROLL
        for (int age = 0; age <= kReach; ++age) {
            sum += taps[age] * window[kReach + i - age];
        }
        args.out.floats[(sequence.first + begin + i) * width + channel] =
            activate(args.activation, sum);
    }
    BP_UNROLL
    for (int row = 0; row < kReach; ++row) {
        if (begin == 0 && row < remembered) {
            sequence.state[row * width + channel] = next_state[row];
        }
    }
}

} // namespace backplane::cuda
