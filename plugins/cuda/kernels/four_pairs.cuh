// For the kernels in which a block has one row, and a thread has eight of its elements at a time.
#pragma once

#include "operand.cuh"

namespace backplane::cuda {

// Where a row has four pairs. Pair i begins at first + i * stride.
struct Place {
    uint32_t first;
    uint32_t stride;
    uint32_t size; // of the row

    // Returns a row's place of that number, for either form of an operand.
    static BP_DEVICE Place at(uint32_t index, uint32_t size, bool is_small) {
        return is_small ? Place{8 * index, 2, size}
                        : Place{index / 16 * kSlabColumns + index % 16 * 2, 32, size};
    }

    BP_DEVICE uint32_t column(int i) const { return first + i / 2 * stride + i % 2; }
};

// The four pairs of a row that are 16 contiguous bytes of an operand. With `IsEven`, the row's size
// is even, and so no pair is cut or misaligned. Elements past the row are zero.
template <bool IsEven>
struct FourPairs {
    float x[8] = {};

    BP_DEVICE FourPairs(const float *row, const Place &place) {
        BP_UNROLL
        for (int i = 0; i < 8; i += IsEven ? 2 : 1) {
            if (row && place.column(i) < place.size) {
                if constexpr (IsEven) {
                    const float2 pair = *reinterpret_cast<const float2 *>(row + place.column(i));
                    x[i] = pair.x;
                    x[i + 1] = pair.y;
                } else {
                    x[i] = row[place.column(i)];
                }
            }
        }
    }

    BP_DEVICE void store(float *row, const Place &place) const {
        BP_UNROLL
        for (int i = 0; i < 8; i += IsEven ? 2 : 1) {
            if (place.column(i) < place.size) {
                if constexpr (IsEven) {
                    *reinterpret_cast<float2 *>(row + place.column(i)) = {x[i], x[i + 1]};
                } else {
                    row[place.column(i)] = x[i];
                }
            }
        }
    }

    // The pairs may lie in the operand's padding.
    BP_DEVICE void store_operand(const ValueForms &out, uint32_t token, const Place &place,
                                 float scale) const {
        const float inverse = inverse_of_power(scale);
        const auto word = [&](int i) {
            return to_halves(x[2 * i] * inverse, x[2 * i + 1] * inverse);
        };
        reinterpret_cast<uint4 *>(out.operand)[operand_word(out, token, place.first) / 4] = {
            word(0), word(1), word(2), word(3)};
    }

    // The same for FP8, where a word also has the next lane's pair. The whole warp calls it.
    BP_DEVICE void store_fp8(const ValueForms &out, uint32_t token, const Place &place,
                             float scale) const {
        const float inverse = inverse_of_power(scale * kFp8Divisor);
        const auto word = [&](int i) {
            const uint32_t own = to_halves(x[2 * i] * inverse, x[2 * i + 1] * inverse);
            return to_fp8(own, exchange_lanes(own, 1));
        };
        const uint4 words{word(0), word(1), word(2), word(3)};
        const uint32_t slab_count = divide_up(out.width, kSlabColumns);
        if (place.first % 4 == 0 && place.first < slab_count * kSlabColumns) {
            reinterpret_cast<uint4 *>(
                out.operand)[fp8_operand_word(slab_count, token, place.first) / 4] = words;
        }
    }
};

// The whole block writes one row of an operand, whose FourPairs `compute` makes from a Place. A
// thread keeps its first, and computes any others twice.
BP_DEVICE void write_operand_row(const ValueForms &out, uint32_t token, auto compute) {
    const uint32_t count = divide_up(out.width, kSlabColumns) * kSlabColumns / 8;
    const auto place_of = [&](uint32_t index) { return Place::at(index, out.width, out.is_small); };
    const auto own = compute(place_of(min(threadIdx.x, count - 1)));
    const auto for_each = [&](auto body) {
        if (threadIdx.x < count) {
            body(place_of(threadIdx.x), own);
        }
#pragma unroll 1
        for (uint32_t index = threadIdx.x + blockDim.x; index < count; index += blockDim.x) {
            body(place_of(index), compute(place_of(index)));
        }
    };
    float squares = 0;
    for_each([&](const Place &, const auto &pairs) {
        BP_UNROLL
        for (const float x : pairs.x) {
            squares += x * x;
        }
    });
    const float scale = scale_for(root(reduce_block(squares, Sum{})));
    for_each([&](const Place &place, const auto &pairs) {
        pairs.store_operand(out, token, place, scale);
    });
    if (threadIdx.x == 0) {
        out.scales[token] = scale;
    }
}

// Adds up a token's terms at one place, and stores the sums.
template <bool IsEven>
BP_DEVICE FourPairs<IsEven> add_terms(const Terms &terms, size_t token, const Place &place) {
    const size_t first = token * terms.sums.width;
    FourPairs<IsEven> sums(terms.residual ? terms.residual + first : nullptr, place);
    const auto add = [&](const FourPairs<IsEven> &term, float share) {
        BP_UNROLL
        for (int i = 0; i < 8; ++i) {
            sums.x[i] += share * term.x[i];
        }
    };
    const auto part = [&](uint32_t index) {
        const float *row = terms.parts + (token * terms.count + index) * terms.pitch;
        return FourPairs<IsEven>(index < terms.count ? row : nullptr, place);
    };
#pragma unroll 1
    for (uint32_t index = 0; index < terms.count; index += 4) {
        const FourPairs<IsEven> parts[] = {part(index), part(index + 1), part(index + 2),
                                           part(index + 3)};
        BP_UNROLL
        for (int i = 0; i < 4; ++i) {
            const size_t share = (2 * token + 1) * terms.count + min(index + i, terms.count - 1);
            add(parts[i], terms.routes ? terms.routes[share] : 1);
        }
    }
    add({terms.bias, place}, 1);
    sums.store(terms.sums.floats + first, place);
    return sums;
}

} // namespace backplane::cuda
