// The operations that work along one row.
#include "four_pairs.cuh"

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
    case BP_OP_CLAMP: {
        const float x = args.x0[index];
        return x < parameters.clamp.low    ? parameters.clamp.low
               : x > parameters.clamp.high ? parameters.clamp.high
                                           : x;
    }
    case BP_OP_ROPE: {
        const uint32_t in_head = column % parameters.rope.head_size;
        return ElementRotation(args.rotation, row, in_head)(args.x0 + index - in_head);
    }
    }
    return NAN; // launch_of sends no other operation here
}

// The operations whose input and output have different rows or streams.
BP_DEVICE float regrouped_element(const RowArguments &args, size_t row, uint32_t column) {
    const uint32_t width = args.x0_width;
    float sum = 0;
    switch (args.op) {
    case BP_OP_POOL_ROWS: {
        const uint32_t first = args.step.selected[row];
        const float *in = args.x0 + size_t{first} * width + column;
        if (args.parameters.pool.kind == BP_POOL_JOIN) {
            return *in;
        }
        const uint32_t count =
            args.parameters.pool.count != 0
                ? args.parameters.pool.count
                : args.step.sequence_starts[args.step.sequences[first] + 1] - first;
#pragma unroll 16
        for (size_t i = 0; i < count; ++i) {
            sum += in[i * width];
        }
        return sum / count;
    }
    case BP_OP_MIX_STREAMS:
#pragma unroll 4
        for (uint32_t at = column; at < width; at += args.out.width) {
            sum += args.x0[row * width + at] * args.x1[row * width + at];
        }
        return sum / (width / args.out.width);
    case BP_OP_SPREAD_STREAMS:
        return args.x0[row * width + column % width] *
                   args.x1[row * (args.out.width / width) + column / width] +
               (args.x2 ? args.x2[row * args.out.width + column] : 0);
    }
    return NAN; // launch_of sends no other operation here
}

// Grid: rows, and the runs of each. An operand is written only for a row that is one run.
//
// For a few tokens, the length of one thread's way through the code is all of the time. So the
// plain form leaves out what few models need: a mean, a bias, an odd size, and more than eight
// elements for a thread. The other form reads all but its first eight again for each pass.
template <bool IsPlain, bool AddsTerms = false>
BP_DEVICE void normalize_run(const NormArguments &args) {
    using Pairs = FourPairs<IsPlain>;
    release_next_kernel();
    const uint32_t size = args.size;
    const uint32_t padded = divide_up(size, kSlabColumns) * kSlabColumns;
    const auto place_of = [&](uint32_t index) { return Place::at(index, size, args.out.is_small); };
    const Place own = place_of(threadIdx.x);
    const float *gain = args.gain + blockIdx.y * args.gain_stride;
    const Pairs own_gains(gain, own);
    const size_t first = size_t{blockIdx.x} * args.out.width + blockIdx.y * size;
    const float *residual = args.residual ? args.residual + first : nullptr;
    await_previous_kernel();

    const Pairs own_pairs =
        AddsTerms ? add_terms<IsPlain>(args.terms, blockIdx.x, own) : Pairs(args.in + first, own);
    const Pairs own_residuals(residual, own);
    const auto for_each = [&](auto body) {
        body(own, own_pairs, own_gains, own_residuals);
        for (uint32_t index = threadIdx.x + blockDim.x; !IsPlain && 8 * index < padded;
             index += blockDim.x) {
            const Place place = place_of(index);
            body(place, Pairs(args.in + first, place), Pairs(gain, place), Pairs(residual, place));
        }
    };

    float mean = 0;
    if (!IsPlain && args.centred) {
        for_each([&](Place, const Pairs &pairs, const Pairs &, const Pairs &) {
            BP_UNROLL
            for (const float x : pairs.x) {
                mean += x;
            }
        });
        mean = reduce_block(mean, Sum{}) / size;
    }
    const auto centred = [&](const Place &place, const Pairs &pairs, int i) {
        return IsPlain ? pairs.x[i] : place.column(i) < size ? pairs.x[i] - mean : 0;
    };
    const auto gain_of = [&](const Pairs &gains, int i) { return args.gain ? gains.x[i] : 1; };

    float2 squares = {}; // without the gain and with it
    for_each([&](Place place, const Pairs &pairs, const Pairs &gains, const Pairs &) {
        BP_UNROLL
        for (int i = 0; i < 8; ++i) {
            const float x = centred(place, pairs, i);
            const float gained = x * gain_of(gains, i);
            squares = {squares.x + x * x, squares.y + gained * gained};
        }
    });
    squares = reduce_block(squares, Sum{});
    const float inverse = args.gain ? rsqrtf(__fdividef(squares.x, size) + args.epsilon) : 1;
    const float scale = scale_for(inverse * root(squares.y) + args.bias_norm);

    for_each([&](Place place, Pairs y, const Pairs &gains, const Pairs &residuals) {
        const Pairs biases(IsPlain ? nullptr : args.bias, place);
        BP_UNROLL
        for (int i = 0; i < 8; ++i) {
            y.x[i] = (centred(place, y, i) * gain_of(gains, i) * inverse + biases.x[i] +
                      residuals.x[i]) *
                     args.factor;
        }
        if (args.out.floats) {
            y.store(args.out.floats + first, place);
        }
        if (IsPlain && args.is_fp8) {
            y.store_fp8(args.out, blockIdx.x, place, scale);
        } else if (args.out.operand && place.first < padded) {
            y.store_operand(args.out, blockIdx.x, place, scale);
        }
    });
    if (args.out.operand && threadIdx.x == 0) { // FP8 has no infinity to pass a failure on.
        args.out.scales[blockIdx.x] = args.is_fp8 && !(squares.y < INFINITY) ? NAN : scale;
    }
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

// Likewise.
BP_KERNEL(regroup, RowArguments, kRowThreads, 1) {
    begin_kernel();
    const uint32_t column = blockIdx.y * kRowThreads + threadIdx.x;
    if (column < args.out.width) {
        write(args.out, blockIdx.x, column, regrouped_element(args, blockIdx.x, column));
    }
}

// Grid: rows, which are whole slabs.
BP_KERNEL(elementwise_operand, RowArguments, kMaxNormThreads, 1) {
    begin_kernel();
    write_operand_row(args.out, blockIdx.x, [&](const Place &place) {
        FourPairs<true> pairs(nullptr, place);
        BP_UNROLL
        for (int i = 0; i < 8; ++i) {
            pairs.x[i] = element(args, blockIdx.x, place.column(i));
        }
        return pairs;
    });
}

// The same for the usual operation. Here no load waits for the arithmetic of the one before.
BP_KERNEL(gated_operand, RowArguments, kMaxNormThreads, 1) {
    begin_kernel();
    const size_t first = size_t{blockIdx.x} * args.out.width;
    write_operand_row(args.out, blockIdx.x, [&](const Place &place) {
        FourPairs<true> pairs(args.x0 + first, place);
        const FourPairs<true> factors(args.x1 + first, place);
        activate(args.parameters.activation.function, pairs.x);
        BP_UNROLL
        for (int i = 0; i < 8; ++i) {
            pairs.x[i] *= factors.x[i];
        }
        return pairs;
    });
}

// The norm of whole rows of whole slabs, into a large operand. Grid: four tokens, whose pieces of
// the operand fill whole sectors. Eight lanes have a slab of a token: each has four columns of
// every 32.
BP_KERNEL(normalize_operand, NormArguments, kMaxNormThreads, 1) {
    release_next_kernel();
    const ValueForms &out = args.out;
    const uint32_t member = lane_index() / 8;
    const uint32_t token = kOperandNormTokens * blockIdx.x + member;
    const uint32_t first_column =
        2 * kSlabColumns * (threadIdx.x / kWarpSize) + lane_index() % 8 * 4;
    const int runs = first_column + kSlabColumns < out.width ? 8 : 4;
    const auto load = [&](const float *row, int run, float absent) {
        return row && run < runs ? *reinterpret_cast<const float4 *>(row + first_column + 32 * run)
                                 : float4{absent, absent, absent, absent};
    };
    __shared__ float2 by_warp[2][kWarpSize][kOperandNormTokens];
    const auto over_row = [&](int turn, float2 x) {
        by_warp[turn][threadIdx.x / kWarpSize][member] = reduce_lanes<8>(x, Sum{});
        __syncthreads();
        x = {};
        for (uint32_t warp = lane_index() % 8; warp < blockDim.x / kWarpSize; warp += 8) {
            x = Sum{}(x, by_warp[turn][warp][member]);
        }
        return reduce_lanes<8>(x, Sum{});
    };
    await_previous_kernel();

    float4 x[8];
    float mean = 0;
    BP_UNROLL
    for (int run = 0; run < 8; ++run) {
        x[run] = load(args.in + size_t{min(token, out.rows - 1)} * out.width, run, 0);
        mean += x[run].x + x[run].y + x[run].z + x[run].w;
    }
    mean = args.centred ? over_row(0, {mean, 0}).x / out.width : 0;
    float2 squares = {}; // without the gain and with it
    BP_UNROLL
    for (int run = 0; run < 8; ++run) {
        const auto take = [&](float &element, float gain) {
            element = run < runs ? element - mean : 0;
            squares.x += element * element;
            element *= gain;
            squares.y += element * element;
        };
        const float4 gains = load(args.gain, run, 1);
        take(x[run].x, gains.x);
        take(x[run].y, gains.y);
        take(x[run].z, gains.z);
        take(x[run].w, gains.w);
    }
    squares = over_row(1, squares);
    const float inverse = args.gain ? rsqrtf(__fdividef(squares.x, out.width) + args.epsilon) : 1;
    const float norm = inverse * root(squares.y) + args.bias_norm;
    const float scale = scale_for(norm);
    const float shrink = inverse_of_power(args.is_fp8 ? scale * kFp8Divisor : scale);
    if (first_column == 0) { // FP8 has no infinity to pass a failure on
        out.scales[token] = norm < INFINITY ? scale : NAN;
    }

    BP_UNROLL
    for (int first = 0; first < 8 && first < runs; first += 4) {
        uint32_t pairs[2][4];
        BP_UNROLL
        for (int i = 0; i < 4; ++i) {
            const float4 y = x[first + i];
            const float4 bias = load(args.bias, first + i, 0);
            pairs[0][i] =
                to_halves((y.x * inverse + bias.x) * shrink, (y.y * inverse + bias.y) * shrink);
            pairs[1][i] =
                to_halves((y.z * inverse + bias.z) * shrink, (y.w * inverse + bias.w) * shrink);
        }
        auto *fours = reinterpret_cast<uint4 *>(out.operand);
        const uint32_t column = first_column + 32 * first;
        if (args.is_fp8) {
            fours[fp8_operand_word(out.width / kSlabColumns, token, column) / 4] = {
                to_fp8(pairs[0][0], pairs[1][0]), to_fp8(pairs[0][1], pairs[1][1]),
                to_fp8(pairs[0][2], pairs[1][2]), to_fp8(pairs[0][3], pairs[1][3])};
        } else {
            const size_t at = operand_word(out, token, column) / 4;
            fours[at] = {pairs[0][0], pairs[0][1], pairs[0][2], pairs[0][3]};
            fours[at + 8] = {pairs[1][0], pairs[1][1], pairs[1][2], pairs[1][3]};
        }
    }
}

BP_KERNEL(normalize, NormArguments, kMaxNormThreads, 1) {
    normalize_run<false>(args);
}
BP_KERNEL(normalize_plain, NormArguments, kMaxNormThreads, 1) {
    normalize_run<true>(args);
}
BP_KERNEL(normalize_sum, NormArguments, kMaxNormThreads, 1) {
    normalize_run<true, true>(args);
}

// Of the cards with FP8, only these hold two such blocks on a multiprocessor.
constexpr int kNarrowBlocks = __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1100 ? 2 : 1;

// Makes an operand of FP8 from one of f16, whose scales may be loose bounds or absent. Grid: eight
// tokens. A thread takes two pairs of each lane of one token's quad, in every few slabs.
BP_KERNEL(narrow_operand, NarrowArguments, kNarrowThreads, kNarrowBlocks) {
    constexpr uint32_t kSlabThreads = 8 * kLanePairs / 2;
    begin_kernel();
    const uint32_t token = 8 * blockIdx.x + threadIdx.x % 8;
    const uint32_t slab_count = divide_up(args.in.width, kSlabColumns);
    const size_t first_word = operand_word(false, slab_count, 8 * blockIdx.x, 0);
    const auto for_each = [&](auto body) {
        const uint4 *in = reinterpret_cast<const uint4 *>(args.in.operand) + first_word / 4 +
                          threadIdx.x % kSlabThreads / 8 * 16 + threadIdx.x % 8;
#pragma unroll 2
        for (uint32_t slab = threadIdx.x / kSlabThreads; slab < slab_count;
             slab += kNarrowThreads / kSlabThreads) {
            const uint4 fours[] = {in[slab * (kSlabWords / 4)], in[slab * (kSlabWords / 4) + 8]};
            uint32_t words[8];
            memcpy(words, fours, sizeof words);
            body(slab, words);
        }
    };

    float squares = 0;
    for_each([&](uint32_t /*slab*/, const uint32_t(&words)[8]) {
        BP_UNROLL
        for (const uint32_t word : words) {
            const float2 pair = __half22float2(as_half2(word));
            squares += pair.x * pair.x + pair.y * pair.y;
        }
    });
    __shared__ float by_warp[kNarrowThreads / kWarpSize][8];
    const auto over_same_token = [](float x) {
        x += exchange_lanes(x, 8);
        return x + exchange_lanes(x, 16);
    };
    by_warp[threadIdx.x / kWarpSize][threadIdx.x % 8] = over_same_token(squares);
    __syncthreads();
    squares = 0;
    BP_UNROLL
    for (uint32_t warp = 0; warp < kNarrowThreads / kWarpSize; warp += 4) {
        squares += by_warp[warp + lane_index() / 8][threadIdx.x % 8];
    }
    squares = over_same_token(squares);

    // The factor must fit f16, and FP8 has no infinity to pass a failure on.
    const float scale = fmaxf(scale_for(root(squares)), 0x1p-22f);
    const half2 factor = __float2half2_rn(inverse_of_power(scale * kFp8Divisor));
    if (threadIdx.x < 8 && token < args.in.rows) {
        args.scales[token] =
            squares < INFINITY ? scale * (args.in.scales ? args.in.scales[token] : 1) : NAN;
    }
    uint4 *out =
        reinterpret_cast<uint4 *>(args.operand) + first_word / 8 + threadIdx.x % kSlabThreads;
    for_each([&](uint32_t slab, const uint32_t(&words)[8]) {
        const auto four = [&](int lane) {
            return to_fp8(as_word(__hmul2(as_half2(words[lane]), factor)),
                          as_word(__hmul2(as_half2(words[4 + lane]), factor)));
        };
        out[slab * (kSlabWords / 8)] = {four(0), four(1), four(2), four(3)};
    });
}

// Grid: rows; pieces of a row, each of whole runs. A thread has four elements, a block apart. The
// butterflies of the five lowest bits stay within a warp, and the others go through shared memory.
BP_KERNEL(hadamard, HadamardArguments, kLargestHadamard / 4, 1) {
    __shared__ float piece[kLargestHadamard];
    release_next_kernel();
    const size_t row = size_t{blockIdx.x} * args.width;
    const auto place_of = [](int i) { return i * blockDim.x + threadIdx.x; };
    const auto column_of = [&](int i) { return 4 * blockIdx.y * blockDim.x + place_of(i); };
    float signs[4];
    BP_UNROLL
    for (int i = 0; i < 4; ++i) {
        signs[i] = args.signs && column_of(i) < args.width ? args.signs[column_of(i)] : 1;
    }
    await_previous_kernel();
    float x[4];
    BP_UNROLL
    for (int i = 0; i < 4; ++i) {
        x[i] = column_of(i) < args.width
                   ? args.in[row + column_of(i)] * (args.is_inverse ? 1 : signs[i])
                   : 0;
    }
    for (uint32_t distance = 1; distance < args.size; distance *= 2) {
        if (distance >= kWarpSize) {
            __syncthreads();
            BP_UNROLL
            for (int i = 0; i < 4; ++i) {
                piece[place_of(i)] = x[i];
            }
            __syncthreads();
        }
        BP_UNROLL
        for (int i = 0; i < 4; ++i) {
            const float other = distance < kWarpSize ? exchange_lanes(x[i], distance)
                                                     : piece[place_of(i) ^ distance];
            x[i] = place_of(i) & distance ? other - x[i] : other + x[i];
        }
    }
    BP_UNROLL
    for (int i = 0; i < 4; ++i) {
        if (column_of(i) < args.width) {
            args.out[row + column_of(i)] =
                x[i] * rsqrtf(args.size) * (args.is_inverse ? signs[i] : 1);
        }
    }
}

// Grid: tokens.
BP_KERNEL(angles, AngleArguments, kRowThreads, 1) {
    begin_kernel();
    const auto position = static_cast<float>(args.step.positions[blockIdx.x]);
    float2 *out = reinterpret_cast<float2 *>(args.angles) + blockIdx.x * args.pair_count;
    for (uint32_t pair = threadIdx.x; pair < args.pair_count; pair += blockDim.x) {
        const float coordinate = args.coordinates
                                     ? args.coordinates[blockIdx.x * args.coordinate_count +
                                                        static_cast<uint32_t>(args.axes[pair])]
                                     : position;
        sincosf(coordinate * args.frequencies[pair], &out[pair].y, &out[pair].x);
    }
}

} // namespace backplane::cuda
