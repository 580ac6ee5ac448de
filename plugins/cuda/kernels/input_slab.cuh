// Multiplies a slab of weights by the input of one token.
//
// One token needs few of the right operand's eight columns. Each lane of a quad has 32 weights that
// share their scales, and gets columns of its own, which are zero for the other lanes. So quants
// are multiplied as they come, and the few sums are scaled instead. They are multiplied as bytes,
// which takes half the instructions of f16, by inputs of 16 bits: a column for each of the two
// bytes.
#pragma once

#include "matmul.cuh"

namespace backplane::cuda {

BP_DEVICE uint32_t warp_count() {
    return blockDim.x / kWarpSize;
}

// A slab of the input, in shared memory.
struct InputSlab {
    // For quants, [half][lane of a quad][high bytes, low bytes]. For floats, [pair / 4][lane] of
    // f16.
    uint4 fours[kLanePairs];

    struct alignas(16) Run {
        float scale;
        float sums[2]; // of each half, unscaled
    } runs[4];
};
static_assert(sizeof(InputSlab) == kInputSlabBytes);

// Each lane brings four columns.
template <bool ForQuants>
BP_DEVICE void convert(float4 x, InputSlab &input) {
    const uint32_t run = lane_index() / 8;
    const float highest = reduce_lanes<8>(
        fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))), Highest{});
    if constexpr (ForQuants) {
        // Adding 1.5 * 2^23 rounds a number and leaves it in the low bits. With 128 more, the
        // second byte is the signed high digit, and the first is 128 more than the signed low one.
        constexpr float kLargest = 127 * 256;
        const float scale = fmaxf(highest, 0x1p-100f) * (1 / kLargest);
        const float inverse = __fdividef(1, scale);
        const auto digits = [&](float own) {
            return __float_as_uint(fmaf(own, inverse, 0x1.8p23f + 128));
        };
        const uint32_t pairs[] = {__byte_perm(digits(x.x), digits(x.y), 0x4051),
                                  __byte_perm(digits(x.z), digits(x.w), 0x4051)};

        // A neighbour has the other four of eight columns. The even lane interleaves the high bytes
        // of both as Slab::bytes has them, and the odd lane the low bytes.
        const bool is_odd = lane_index() % 2 != 0;
        const uint32_t highs = __byte_perm(pairs[0], pairs[1], 0x5410);
        const uint32_t lows = __byte_perm(pairs[0], pairs[1], 0x7632) ^ 0x80808080;
        const uint32_t other = exchange_lanes(is_odd ? highs : lows, 1);
        const uint32_t first = is_odd ? other : highs;
        const uint32_t second = is_odd ? lows : other;
        const uint32_t eight = lane_index() % 8 / 2;
        auto *words = reinterpret_cast<uint32_t *>(input.fours + eight / 2 * 8 + 2 * run + is_odd) +
                      eight % 2;
        words[0] = __byte_perm(first, second, 0x5140);
        words[2] = __byte_perm(first, second, 0x7362);

        // An input that is not finite reaches the results through this sum.
        const float sum = reduce_lanes<4>(x.x + x.y + x.z + x.w, Sum{});
        if (quad_lane() == 0) {
            input.runs[run].sums[quad_index() % 2] = sum;
        }
        if (lane_index() % 8 == 0) {
            input.runs[run].scale = scale;
        }
    } else {
        const float scale = scale_for(highest);
        const float inverse = inverse_of_power(scale);
        reinterpret_cast<uint2 *>(input.fours + lane_index() % 8 / 2 * 4 +
                                  run)[lane_index() % 2] = {
            to_halves(x.x * inverse, x.y * inverse), to_halves(x.z * inverse, x.w * inverse)};
        if (lane_index() % 8 == 0) {
            input.runs[run].scale = scale;
        }
    }
}

// `sums` has a lane's part of its upper and lower row.
template <class Slab, int Tiles>
BP_DEVICE void add_floats(const InputSlab &input, const Slab (&slabs)[Tiles],
                          float (&sums)[Tiles][2]) {
    float unscaled[Tiles][4] = {};
    BP_UNROLL
    for (int step = 0; step < kSlabSteps; step += 2) {
        const uint4 right =
            quad_index() == 2 * quad_lane() ? input.fours[2 * step + quad_lane()] : uint4{};
        BP_UNROLL
        for (int tile = 0; tile < Tiles; ++tile) {
            multiply_add(unscaled[tile], fragment(slabs[tile], step), right.x, right.y);
            multiply_add(unscaled[tile], fragment(slabs[tile], step + 1), right.z, right.w);
        }
    }
    BP_UNROLL
    for (int i = 0; i < Tiles * 2; ++i) {
        sums[i / 2][i % 2] += input.runs[quad_lane()].scale * unscaled[i / 2][i % 2 * 2];
    }
}

template <class Slab, int Tiles>
BP_DEVICE void add_quants(const InputSlab &input, const Slab (&slabs)[Tiles],
                          float (&sums)[Tiles][2]) {
    constexpr int kScales = kLanePairs / Slab::kScaledPairs;
    const bool is_own = quad_index() / 2 == quad_lane();
    const uint4 right[] = {is_own ? input.fours[quad_index()] : uint4{},
                           is_own ? input.fours[8 + quad_index()] : uint4{}};
    const InputSlab::Run run = input.runs[quad_lane()];

    BP_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
        // Two sums take the halves of the run or, where the odd words are left as upper nibbles,
        // the even words and the odd.
        const Slab &slab = slabs[tile];
        int32_t digits[2][4] = {};
        BP_UNROLL
        for (int i = 0; i < 4; ++i) {
            const int half = i / 2;
            const int first = 4 * half + i % 2;
            multiply_add(digits[Slab::kOddFactor != 1 ? i % 2
                                : kScales == 2        ? half
                                                      : 0],
                         {slab.bytes(0, first), slab.bytes(1, first), slab.bytes(0, first + 2),
                          slab.bytes(1, first + 2)},
                         i % 2 == 0 ? right[half].x : right[half].z,
                         i % 2 == 0 ? right[half].y : right[half].w);
        }
        BP_UNROLL
        for (int row = 0; row < 2; ++row) {
            const auto whole = [&](int i) {
                return 256 * digits[i][2 * row] + digits[i][2 * row + 1];
            };
            BP_UNROLL
            for (int part = 0; part < kScales; ++part) {
                const int32_t dot =
                    Slab::kOddFactor != 1 ? Slab::kOddFactor * whole(0) + whole(1) : whole(part);
                const float input_sum = kScales == 2 ? run.sums[part] : run.sums[0] + run.sums[1];
                const auto [scale, offset] = slab.scaling(row, part * Slab::kScaledPairs);
                const float quants =
                    static_cast<float>(dot) * (run.scale * (1.0f / Slab::kOddFactor));
                sums[tile][row] =
                    Slab::kExcess != 0
                        ? fmaf(scale, quants - Slab::kExcess * input_sum, sums[tile][row])
                        : fmaf(scale, quants, fmaf(offset, input_sum, sums[tile][row]));
            }
        }
    }
}

} // namespace backplane::cuda
