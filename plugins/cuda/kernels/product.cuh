// What the kernels for products share.
#pragma once

#include "formats.cuh"
#include "routing.cuh"
#include "tensor_cores.cuh"

namespace backplane::cuda {

// Blocks are numbered through all the products of a launch. Leaves the number within the one found.
BP_DEVICE const Product &find_product(const LinearArguments &args, uint32_t &block) {
    uint32_t index = 0;
    while (block >= args.products[index].block_count) {
        block -= args.products[index++].block_count;
    }
    return args.products[index];
}

// Past the matrix's end it gives the last tile again, whose results are then not written.
BP_DEVICE const std::byte *tile_at(const PackedMatrix &matrix, uint32_t rows, uint32_t expert,
                                   uint32_t index) {
    const uint32_t tile_count = divide_up(rows, kTileRows);
    return settled(matrix.tiles +
                   size_t{expert * tile_count + min(index, tile_count - 1)} * matrix.tile_bytes);
}

// Up to 32 tokens, a block's warps deal out the slabs of a matrix. In a gated product the second
// half of them are another team, which works on the gate.
struct Team {
    bool is_gated;
    uint32_t size;
    uint32_t member;
    const PackedMatrix &matrix;

    BP_DEVICE explicit Team(const Product &product, uint32_t warp = warp_index())
        : is_gated(product.gate.tiles), size(blockDim.x / kWarpSize / (is_gated ? 2 : 1)),
          member(warp < size ? warp : warp - size),
          matrix(warp < size ? product.main : product.gate) {}

    // Of the product and of its gate, from those of all warps.
    BP_DEVICE float2 sums(const float *by_warp, uint32_t stride) const {
        float2 both = {};
#pragma unroll 4
        for (uint32_t warp = 0; warp < size; ++warp) {
            both.x += by_warp[warp * stride];
            both.y += is_gated ? by_warp[(size + warp) * stride] : 0;
        }
        return both;
    }
};

// Past the last slab it loads nothing. A warp's first arrive while the kernel before ends. The many
// warps keep enough loads in flight: looking further ahead, or into the next product, slows them.
template <class Slab, int Tiles>
BP_DEVICE void load_slabs(Slab (&slabs)[Tiles], const std::byte *const (&tiles)[Tiles],
                          uint32_t index, uint32_t slab_count) {
    BP_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
        if (index < slab_count) {
            slabs[tile].load(tiles[tile], index, slab_count);
        }
    }
}

// Bias and activation: all of plugin::Projection but its residual. `row_of(i)` counts through all
// experts.
template <int Count, class RowOf>
BP_DEVICE void finish(const Product &product, RowOf row_of, float (&sums)[Count],
                      float (&gates)[Count]) {
    const auto add_bias = [&](const float *bias, float(&all)[Count]) {
        if (bias) {
            BP_UNROLL
            for (int i = 0; i < Count; ++i) {
                all[i] += __ldg(bias + row_of(i));
            }
        }
    };
    const Activation &activation = product.activation;
    add_bias(product.main.bias, sums);
    if (!product.gate.tiles) {
        activate(activation.function, sums);
        return;
    }
    add_bias(product.gate.bias, gates);
    if (activation.function == kClamped) {
        BP_UNROLL
        for (int i = 0; i < Count; ++i) {
            sums[i] = clamped_gated(gates[i], sums[i], activation.limit, activation.slope);
        }
        return;
    }
    activate(activation.function, gates);
    BP_UNROLL
    for (int i = 0; i < Count; ++i) {
        sums[i] *= gates[i];
    }
}

BP_DEVICE float finish(const Product &product, uint32_t row, float sum, float gate) {
    float sums[] = {sum};
    float gates[] = {gate};
    finish(product, [=](int) { return row; }, sums, gates);
    return sums[0];
}

// The ranges of a product's matrix and of its gate, which is the same again where there is none.
struct Ranges {
    MatrixRange main;
    MatrixRange gate;

    static BP_DEVICE const MatrixRange *of_gate(const Product &product) {
        return product.gate.tiles ? product.gate.range : product.main.range;
    }

    // Fills this struct in shared memory, with no register to hold what is on its way.
    BP_DEVICE void start_loading(const Product &product) {
        if (threadIdx.x < 4) {
            const MatrixRange *from = threadIdx.x < 2 ? product.main.range : of_gate(product);
            start_copy(reinterpret_cast<float *>(this) + threadIdx.x,
                       reinterpret_cast<const float *>(from) + threadIdx.x % 2);
        }
    }

    // Returns the scale of a token's results as an operand. No activation that is allowed before an
    // operand makes a number larger.
    BP_DEVICE float output_scale(const Product &product, float input_norm) const {
        const float bound = main.row_norm * input_norm + product.main.bias_norm;
        const float gate_bound = gate.row_norm * input_norm + product.gate.bias_norm;
        return scale_for(product.gate.tiles ? bound * gate_bound : bound);
    }
};

// Apart from the rest, so that it can be asked for early.
BP_DEVICE float residual(const Product &product, uint32_t token, uint32_t row) {
    return product.residual ? product.residual[size_t{token} * product.out.width + row] : 0;
}

} // namespace backplane::cuda
