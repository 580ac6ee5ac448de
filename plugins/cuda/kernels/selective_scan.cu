// The selective scan of Mamba-2. A page of its state is [head][row][column].
//
// A token costs three instructions for each element of the state, which is little beside a layer's
// matmuls. So the state stays in registers, eight lanes for each row, while the tokens go by in
// turn.
#include "state.cuh"

namespace backplane::cuda {
namespace {

constexpr uint32_t kThreads = 8 * kScanRows;

// Grid: blocks of a head's rows; heads; sequences. A lane has `Fours` times four columns.
template <int Fours>
BP_DEVICE void selective_scan(const ScanArguments &args) {
    // So many tokens are brought into shared memory at once.
    constexpr uint32_t kTokens = 64 / Fours;
    constexpr uint32_t kRowFours = 8 * Fours;
    __shared__ float4 vectors[kTokens][2][kRowFours]; // B and C
    __shared__ float inputs[kTokens][kScanRows];
    __shared__ float2 steps_and_decays[kTokens];
    release_next_kernel();

    const uint32_t head = blockIdx.y;
    const uint32_t first_row = blockIdx.x * kScanRows;
    const uint32_t own_row = threadIdx.x / 8;
    const uint32_t row = min(first_row + own_row, args.head_rows - 1);
    const bool is_real = first_row + own_row < args.head_rows;
    const uint32_t fours = args.state_size / 4;
    const Sequence sequence(args.step, args.states, blockIdx.z);
    const uint32_t first_four = (head * args.head_rows + row) * fours;
    const auto *stored = reinterpret_cast<const float4 *>(sequence.state) + first_four;
    const auto four_of = [](int i) { return 8 * i + threadIdx.x % 8; };
    float4 state[Fours];
    BP_UNROLL
    for (int i = 0; i < Fours; ++i) {
        state[i] = !sequence.is_new && four_of(i) < fours ? stored[four_of(i)] : float4{};
    }
    const auto store = [&](float *page) {
        BP_UNROLL
        for (int i = 0; i < Fours; ++i) {
            if (is_real && four_of(i) < fours) {
                reinterpret_cast<float4 *>(page)[first_four + four_of(i)] = state[i];
            }
        }
    };
    const float rate = args.decay_rates[head];
    const float bias = args.step_biases[head];
    const float skip = args.skips[head];
    const uint32_t inner = gridDim.y * args.head_rows;
    const uint32_t width = inner + 2 * args.groups * args.state_size;
    const uint32_t group = head / (gridDim.y / args.groups);
    await_previous_kernel();

    const uint32_t stride = sequence.wants_history ? 1 : kTokens;
    for (uint32_t done = 0; done < sequence.count; done += stride) {
        if (sequence.wants_history && done != 0) {
            store(sequence.state_before(sequence.count - done));
        }
        const uint32_t count = min(stride, sequence.count - done);
        const size_t first = sequence.first + done;
        const float *in = args.in + first * width;
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < count * 2 * kRowFours; i += kThreads) {
            const uint32_t four = i % kRowFours;
            const float *from = in + i / (2 * kRowFours) * width + inner +
                                (i / kRowFours % 2 * args.groups + group) * args.state_size +
                                4 * four;
            float4 &to = vectors[i / (2 * kRowFours)][i / kRowFours % 2][four];
            if (four >= fours) {
                to = {};
            } else if (inner % 4 == 0) {
                start_copy(reinterpret_cast<uint4 *>(&to), reinterpret_cast<const uint4 *>(from));
            } else {
                to = {from[0], from[1], from[2], from[3]};
            }
        }
        for (uint32_t i = threadIdx.x; i < count * kScanRows; i += kThreads) {
            const uint32_t column =
                head * args.head_rows + min(first_row + i % kScanRows, args.head_rows - 1);
            start_copy(&inputs[i / kScanRows][i % kScanRows], in + i / kScanRows * width + column);
        }
        if (threadIdx.x < count) {
            const float step =
                fmaxf(softplus(args.steps[(first + threadIdx.x) * gridDim.y + head] + bias),
                      args.least_step);
            steps_and_decays[threadIdx.x] = {step, __expf(rate * step)};
        }
        await_copies();
        __syncthreads();

#pragma unroll 4
        for (uint32_t token = 0; token < count; ++token) {
            const float x = inputs[token][own_row];
            const auto [step, decay] = steps_and_decays[token];
            const float gain = x * step;
            float2 sums = {};
            BP_UNROLL
            for (int i = 0; i < Fours; ++i) {
                const float4 b = vectors[token][0][four_of(i)];
                const float4 c = vectors[token][1][four_of(i)];
                float4 &s = state[i];
                s = {s.x * decay + gain * b.x, s.y * decay + gain * b.y, s.z * decay + gain * b.z,
                     s.w * decay + gain * b.w};
                sums = {sums.x + s.x * c.x + s.z * c.z, sums.y + s.y * c.y + s.w * c.w};
            }
            const float y = reduce_lanes<8>(sums.x + sums.y, Sum{}) + skip * x;
            if (is_real && threadIdx.x % 8 == 0) {
                args.out[(first + token) * inner + head * args.head_rows + row] = y;
            }
        }
    }
    store(sequence.state);
}

} // namespace

// Named for their most columns.
BP_KERNEL(selective_scan_128, ScanArguments, kThreads, 1) {
    selective_scan<4>(args);
}
BP_KERNEL(selective_scan_256, ScanArguments, kThreads, 1) {
    selective_scan<8>(args);
}

} // namespace backplane::cuda
