// What the small and the large product share.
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
    return matrix.tiles +
           size_t{expert * tile_count + min(index, tile_count - 1)} * matrix.tile_bytes;
}

// Bias and activation: all of plugin::Projection but its residual. `row` counts through all
// experts.
BP_DEVICE float finish(const Product &product, uint32_t row, float sum, float gate) {
    if (product.main.bias) {
        sum += __ldg(product.main.bias + row);
    }
    if (product.gate.tiles) {
        sum *= activate(product.activation,
                        product.gate.bias ? gate + __ldg(product.gate.bias + row) : gate);
    } else {
        sum = activate(product.activation, sum);
    }
    return sum;
}

// Apart from the rest, so that it can be asked for early.
BP_DEVICE float residual(const Product &product, uint32_t token, uint32_t row) {
    return product.residual ? product.residual[size_t{token} * product.out.width + row] : 0;
}

} // namespace backplane::cuda
