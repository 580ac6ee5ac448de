// What the kernels for matmuls share.
#pragma once

#include "formats.cuh"
#include "routing.cuh"
#include "tensor_cores.cuh"
#include "updates.cuh"

namespace backplane::cuda {

// Blocks are numbered through all the matmuls of a launch. Leaves the number within the one found.
BP_DEVICE const Matmul &find_matmul(const LinearArguments &args, uint32_t &block) {
    uint32_t index = 0;
    while (block >= args.matmuls[index].block_count) {
        block -= args.matmuls[index++].block_count;
    }
    return args.matmuls[index];
}

// Past the matrix's end it gives the last tile again, whose results are then not written.
BP_DEVICE const std::byte *tile_at(const PackedMatrix &matrix, uint32_t rows, uint32_t expert,
                                   uint32_t index) {
    const uint32_t tile_count = divide_up(rows, kTileRows);
    return settled(matrix.tiles +
                   size_t{expert * tile_count + min(index, tile_count - 1)} * matrix.tile_bytes);
}

// Returns the sums of a matmul and of its gate. Each has `count` parts that lie `stride` apart,
// and those of the gate come after the others.
BP_DEVICE float2 add_up(const float *parts, uint32_t stride, uint32_t count, bool is_gated) {
    float2 both = {};
#pragma unroll 4
    for (uint32_t i = 0; i < count; ++i) {
        both.x += parts[i * stride];
        both.y += is_gated ? parts[(count + i) * stride] : 0;
    }
    return both;
}

// Bias and activation: all of plugin::Projection but its residual. `row_of(i)` counts through all
// experts.
template <int Count, class RowOf>
BP_DEVICE void finish(const Matmul &matmul, RowOf row_of, float (&sums)[Count],
                      float (&gates)[Count]) {
    const auto add_bias = [&](const float *bias, float(&all)[Count]) {
        if (bias) {
            BP_UNROLL
            for (int i = 0; i < Count; ++i) {
                all[i] += __ldg(bias + row_of(i));
            }
        }
    };
    const Activation &activation = matmul.activation;
    add_bias(matmul.main.bias, sums);
    if (!matmul.gate.tiles) {
        activate(activation.function, sums);
        return;
    }
    add_bias(matmul.gate.bias, gates);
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

BP_DEVICE float finish(const Matmul &matmul, uint32_t row, float sum, float gate) {
    float sums[] = {sum};
    float gates[] = {gate};
    finish(matmul, [=](int) { return row; }, sums, gates);
    return sums[0];
}

// The ranges of a matmul's matrix and of its gate, which is the same again where there is none.
struct Ranges {
    MatrixRange main;
    MatrixRange gate;

    static BP_DEVICE const MatrixRange *of_gate(const Matmul &matmul) {
        return matmul.gate.tiles ? matmul.gate.range : matmul.main.range;
    }

    // Fills this struct in shared memory, with no register to hold what is on its way.
    BP_DEVICE void start_loading(const Matmul &matmul) {
        if (threadIdx.x < 4) {
            const MatrixRange *from = threadIdx.x < 2 ? matmul.main.range : of_gate(matmul);
            start_copy(reinterpret_cast<float *>(this) + threadIdx.x,
                       reinterpret_cast<const float *>(from) + threadIdx.x % 2);
        }
    }

    // Returns the scale of a token's results as an operand. Its input has `scale`. Of the
    // activations that are allowed before an operand, only the square makes a number larger.
    BP_DEVICE float output_scale(const LinearArguments &args, const Matmul &matmul, uint32_t token,
                                 float scale) const {
        const float input_norm = scale * kScaledBound;
        const float2 added = update_bounds(args, matmul, token, scale);
        const float bound = main.row_norm * input_norm + matmul.main.bias_norm + added.x;
        const float gate_bound = gate.row_norm * input_norm + matmul.gate.bias_norm + added.y;
        const bool squares = matmul.activation.function == BP_ACTIVATION_SQUARED_RELU;
        return scale_for(bound * (matmul.gate.tiles ? gate_bound : squares ? bound : 1));
    }
};

// Apart from the rest, so that it can be asked for early.
BP_DEVICE float residual(const Matmul &matmul, uint32_t token, uint32_t row) {
    const size_t stride = max(matmul.factor_stride, matmul.out.width);
    return matmul.residual ? matmul.residual[token * stride + row] : 0;
}

BP_DEVICE float with_residual(const Matmul &matmul, float result, float residual) {
    return matmul.factor_stride != 0 ? result * residual : result + residual;
}

} // namespace backplane::cuda
