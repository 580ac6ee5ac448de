// The operations that work along one row.
#include "operand.cuh"

namespace backplane::cuda {
namespace {

BP_DEVICE float element(const RowArguments &args, uint32_t row, uint32_t column) {
    const bp_parameters &parameters = args.parameters;
    const size_t index = size_t{row} * args.x0_width + column;
    switch (args.op) {
    case BP_OP_SELECT_ROWS:
        return args.x0[size_t{args.step.selected[row]} * args.x0_width + column];
    case BP_OP_SLICE:
        return args.x0[index + parameters.slice.offset];
    case BP_OP_ADD:
        return args.x0[index] + args.x1[index];
    case BP_OP_MULTIPLY:
        return args.x0[index] * args.x1[index];
    case BP_OP_SCALE:
        return args.x0[index] * parameters.scale.factor;
    case BP_OP_SOFT_CAP:
        return parameters.soft_cap.limit * tanhf(args.x0[index] / parameters.soft_cap.limit);
    case BP_OP_ACTIVATION:
        return activate(parameters.activation.function, args.x0[index]);
    case BP_OP_GATED_ACTIVATION:
        return activate(parameters.activation.function, args.x0[index]) * args.x1[index];
    case BP_OP_SCALE_ROWS:
        return args.x0[index] * args.x1[row];
    case BP_OP_CLAMPED_GATED_ACTIVATION:
        return clamped_gated(args.x0[index], args.x1[index], parameters.clamped.limit,
                             parameters.clamped.slope);
    case BP_OP_ROPE: {
        const uint32_t in_head = column % parameters.rope.head_size;
        return rotated(args.rotation, row, args.x0 + index - in_head, in_head);
    }
    }
    return NAN; // launch_of sends no other operation here
}

// The pairs of a row that one thread works on. In the order of the large operand, four neighbouring
// threads write 16 contiguous bytes. The first few stay in registers between the passes of a norm.
class ThreadPairs {
public:
    BP_DEVICE ThreadPairs(const float *row, uint32_t size) : row_(row), size_(size) {
        BP_UNROLL
        for (int i = 0; i < kKept; ++i) {
            kept_[i] = load(column(i));
        }
    }

    // Calls body(pass, column) up to the end of the last slab. Passes that are not kept are all
    // kKept.
    template <class Body>
    BP_DEVICE void for_each(Body body) const {
        const uint32_t padded = divide_up(size_, kSlabColumns) * kSlabColumns;
        BP_UNROLL
        for (int pass = 0; pass < kKept; ++pass) {
            if (column(pass) < padded) {
                body(pass, column(pass));
            }
        }
        for (int pass = kKept; column(pass) < padded; ++pass) {
            body(kKept, column(pass));
        }
    }

    // Elements past the row are zero.
    BP_DEVICE float2 at(int pass, uint32_t column) const {
        return pass < kKept ? kept_[pass] : load(column);
    }

    // Less the mean, with the padding still zero.
    BP_DEVICE float2 centred(uint32_t at, float2 pair, float mean) const {
        return {at < size_ ? pair.x - mean : 0, at + 1 < size_ ? pair.y - mean : 0};
    }

private:
    static constexpr int kKept = 4;

    static BP_DEVICE uint32_t column(int pass) {
        const uint32_t index = pass * blockDim.x + threadIdx.x;
        return index / 64 * kSlabColumns + index % 4 * 32 + index % 64 / 4 * 2;
    }

    BP_DEVICE float2 load(uint32_t at) const {
        return {at < size_ ? row_[at] : 0, at + 1 < size_ ? row_[at + 1] : 0};
    }

    const float *row_;
    uint32_t size_;
    float2 kept_[kKept];
};

// Grid: rows, and the runs of each. An operand is written only for a row that is one run. Each load
// is asked for as early as it can be, since for a few tokens their latency is all of the time.
template <bool HasTail>
BP_DEVICE void normalize_run(const NormArguments &args) {
    release_next_kernel();
    const uint32_t size = args.size;
    const ThreadPairs gains(args.gain, args.gain ? size : 0);
    await_previous_kernel();

    const size_t first = size_t{blockIdx.x} * args.out.width + blockIdx.y * size;
    const ThreadPairs pairs(args.in + first, size);
    const bool has_residual = HasTail && args.residual;
    const ThreadPairs residuals(has_residual ? args.residual + first : nullptr,
                                has_residual ? size : 0);
    float mean = 0;
    if (args.centred) {
        pairs.for_each([&](int pass, uint32_t column) {
            const float2 pair = pairs.at(pass, column);
            mean += pair.x + pair.y;
        });
        mean = reduce_block(mean, Sum{}) / size;
    }
    float2 squares = {}; // without the gain and with it
    pairs.for_each([&](int pass, uint32_t column) {
        const float2 pair = pairs.centred(column, pairs.at(pass, column), mean);
        const float2 gain = args.gain ? gains.at(pass, column) : float2{1, 1};
        const float2 gained = {pair.x * gain.x, pair.y * gain.y};
        squares.x += pair.x * pair.x + pair.y * pair.y;
        squares.y += gained.x * gained.x + gained.y * gained.y;
    });
    squares = reduce_block(squares, Sum{});
    const float inverse = args.gain ? rsqrtf(squares.x / size + args.epsilon) : 1;
    const float scale = scale_for(inverse * root(squares.y) + args.bias_norm);
    if (args.out.operand && threadIdx.x == 0) {
        args.out.scales[blockIdx.x] = scale;
    }

    const auto finish = [&](uint32_t column, float x, float gain, float residual) {
        if (column >= size || !args.gain) {
            return x;
        }
        x = (x - mean) * inverse * gain + (args.bias ? __ldg(args.bias + column) : 0);
        x = HasTail ? (x + residual) * args.factor : x;
        if (args.out.floats) {
            args.out.floats[first + column] = x;
        }
        return x;
    };
    pairs.for_each([&](int pass, uint32_t column) {
        const float2 x = pairs.at(pass, column);
        const float2 gain = gains.at(pass, column);
        const float2 residual = residuals.at(pass, column);
        const float2 pair = {finish(column, x.x, gain.x, residual.x),
                             finish(column + 1, x.y, gain.y, residual.y)};
        if (args.out.operand) {
            const float factor = inverse_of_power(scale);
            write_operand_pair(args.out, blockIdx.x, column, {pair.x * factor, pair.y * factor});
        }
    });
}

} // namespace

// Grid: rows, and columns a thread each.
BP_KERNEL(elementwise, RowArguments, kRowThreads, 1) {
    begin_kernel();
    const uint32_t column = blockIdx.y * kRowThreads + threadIdx.x;
    if (column < args.out.width) {
        write(args.out, blockIdx.x, column, element(args, blockIdx.x, column));
    }
}

// Grid: rows. The first few of a thread's elements stay in registers, and the others are computed
// again.
BP_KERNEL(elementwise_operand, RowArguments, kMostNormThreads, 1) {
    constexpr int kKept = 4;
    begin_kernel();
    const auto column_of = [](uint32_t pass) { return pass * blockDim.x + threadIdx.x; };
    const auto element_of = [&](uint32_t pass) {
        return column_of(pass) < args.out.width ? element(args, blockIdx.x, column_of(pass)) : 0;
    };
    float kept[kKept];
    const auto for_each = [&](auto body) {
        BP_UNROLL
        for (int pass = 0; pass < kKept; ++pass) {
            if (column_of(pass) < args.out.width) {
                body(column_of(pass), kept[pass]);
            }
        }
        for (uint32_t pass = kKept; column_of(pass) < args.out.width; ++pass) {
            body(column_of(pass), element_of(pass));
        }
    };
    BP_UNROLL
    for (int pass = 0; pass < kKept; ++pass) {
        kept[pass] = element_of(pass);
    }
    float squares = 0;
    for_each([&](uint32_t /*column*/, float x) { squares += x * x; });
    const float scale = scale_for(root(reduce_block(squares, Sum{})));
    for_each([&](uint32_t column, float x) { write(args.out, blockIdx.x, column, x, scale); });
}

BP_KERNEL(normalize, NormArguments, kMostNormThreads, 1) {
    normalize_run<false>(args);
}
BP_KERNEL(normalize_with_tail, NormArguments, kMostNormThreads, 1) {
    normalize_run<true>(args);
}

// Grid: tokens.
BP_KERNEL(angles, AngleArguments, kRowThreads, 1) {
    begin_kernel();
    const auto position = static_cast<float>(args.step.positions[blockIdx.x]);
    float2 *out = reinterpret_cast<float2 *>(args.angles) + blockIdx.x * args.pair_count;
    for (uint32_t pair = threadIdx.x; pair < args.pair_count; pair += blockDim.x) {
        sincosf(position * args.frequencies[pair], &out[pair].y, &out[pair].x);
    }
}

} // namespace backplane::cuda
