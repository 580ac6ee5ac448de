// The gated delta rule in its chunked form, on tensor cores.
//
// In a chunk of 16 tokens that begins with the state S, let g[t] be the logarithm of the decay up
// to token t, and D[t][s] = exp(g[t] - g[s]). With a row for each token in K, Q and V,
//
//     U = T (V - exp(g) K S)           T = (I + strength D K K' below the diagonal)^-1 strength
//     Y = exp(g) Q S + A U             A = D Q K' up to the diagonal
//     S = exp(g[15]) S + K' D[15] U
//
// T and A do not depend on S, so prepare_chunks makes them for all chunks at once. The columns of S
// never meet, so in scan_chunks a warp takes 16 of them through the chunks. It works on transposes,
// which makes the sums of each product the left operand of the next. A page of the state is S'.
//
// For a sequence with few tokens, delta_step follows the definition in f32 instead.
#include "state.cuh"
#include "tensor_cores.cuh"

namespace backplane::cuda {
namespace {

constexpr int kKeySteps = kLargestKey / 16;

// 16x16 sums. A lane's element i is in piece i / 4.
struct Square {
    float pieces[2][4] = {};

    BP_DEVICE float &operator[](int i) { return pieces[i / 4][i % 4]; }
    static BP_DEVICE uint32_t row(int i) { return i % 4 / 2 * 8 + quad_index(); }
    static BP_DEVICE uint32_t column(int i) { return i / 4 * 8 + 2 * quad_lane() + i % 2; }

    BP_DEVICE uint4 halves() const {
        const auto pair = [&](int piece, int first) {
            return to_halves(pieces[piece][first], pieces[piece][first + 1]);
        };
        return {pair(0, 0), pair(0, 2), pair(1, 0), pair(1, 2)};
    }

    // Adds left * right'.
    BP_DEVICE void add_product(uint4 left, uint4 right) {
        multiply_add(pieces[0], left, right.x, right.z);
        multiply_add(pieces[1], left, right.y, right.w);
    }
};

#define BP_EACH_ELEMENT(i) BP_UNROLL for (int i = 0; i < 8; ++i)

BP_DEVICE uint4 transposed(uint4 square) {
    return {transpose_matrix(square.x), transpose_matrix(square.z), transpose_matrix(square.y),
            transpose_matrix(square.w)};
}

BP_DEVICE uint4 &own_words(DeltaChunk::Square &square) {
    return *reinterpret_cast<uint4 *>(square[lane_index()]);
}

// In both kernels the grid's y is the head, and its z the sequence.
struct Chunk {
    uint32_t first_token;
    uint32_t count;
    DeltaChunk &prepared;
    const float *rows; // of the input
    uint32_t width;

    // A sequence adds at most one chunk that is not full, so no two get the same place.
    BP_DEVICE Chunk(const DeltaRuleArguments &args, const Sequence &sequence, uint32_t index)
        : first_token(sequence.first + index * kChunkTokens),
          count(min(kChunkTokens, sequence.count - index * kChunkTokens)),
          prepared(args.chunks[(first_token / kChunkTokens + blockIdx.z) * args.head_count +
                               blockIdx.y]),
          width(2 * args.key_heads * args.key_size + args.out.width) {
        rows = args.in + size_t{first_token} * width;
    }

    BP_DEVICE float input(uint32_t token, uint32_t column, bool is_inside) const {
        return is_inside && token < count ? rows[token * width + column] : 0;
    }
};

// Returns what makes a query or a key a unit vector.
BP_DEVICE float inverse_length(const DeltaRuleArguments &args, float squares) {
    return squares + args.epsilon > 0 ? rsqrtf(squares + args.epsilon) : 0;
}

// The chunk's queries or keys, each of length 1.
BP_DEVICE void load_units(const DeltaRuleArguments &args, const Chunk &chunk, uint32_t first_column,
                          uint4 (&units)[kKeySteps]) {
    Square squares[kKeySteps];
    float lengths[2] = {};
    BP_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
        BP_EACH_ELEMENT(i) {
            const uint32_t element = 16 * step + Square::column(i);
            const float x =
                chunk.input(Square::row(i), first_column + element, element < args.key_size);
            squares[step][i] = x;
            lengths[i % 4 / 2] += x * x;
        }
    }
    const auto inverse = [&](float sum) {
        return inverse_length(args, reduce_lanes<4>(sum, Sum{}));
    };
    const float factors[] = {inverse(lengths[0]), inverse(lengths[1])};
    BP_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
        BP_EACH_ELEMENT(i) {
            squares[step][i] *= factors[i % 4 / 2];
        }
        units[step] = squares[step].halves();
    }
}

struct Gates {
    float log_decay = 0;
    float strength = 0;
};

BP_DEVICE Gates token_gates(const DeltaRuleArguments &args, uint32_t token) {
    const uint32_t head = blockIdx.y;
    const size_t index = size_t{token} * args.head_count + head;
    const float step = args.steps[index] + args.step_biases[head];
    return {args.decay_rates[head] * softplus(step), sigmoid(args.strengths[index])};
}

// Those of token `lane`. Tokens past the last leave the state as it is.
BP_DEVICE Gates load_gates(const DeltaRuleArguments &args, const Chunk &chunk) {
    // Any stronger decay also leaves nothing, but would drown its neighbours in the sum.
    constexpr float kLowestLogDecay = -30;
    const Gates gates =
        lane_index() < chunk.count ? token_gates(args, chunk.first_token + lane_index()) : Gates{};
    return {running_sum(fmaxf(gates.log_decay, kLowestLogDecay)), gates.strength};
}

BP_DEVICE uint32_t key_head(const DeltaRuleArguments &args) {
    return args.order == BP_HEADS_TILED ? blockIdx.y % args.key_heads
                                        : blockIdx.y / (args.head_count / args.key_heads);
}

// (I + lower)^-1 times the strengths. Each lane finds one column, by forward substitution.
BP_DEVICE Square solve(Square lower, float strength) {
    __shared__ float matrix[kChunkTokens][kChunkTokens];
    BP_EACH_ELEMENT(i) {
        matrix[Square::row(i)][Square::column(i)] = lower[i];
    }
    __syncwarp();
    float column[kChunkTokens];
    BP_UNROLL
    for (uint32_t row = 0; row < kChunkTokens; ++row) {
        column[row] = row == lane_index() ? strength : 0;
        BP_UNROLL
        for (uint32_t earlier = 0; earlier < row; ++earlier) {
            column[row] -= matrix[row][earlier] * column[earlier];
        }
    }
    __syncwarp();
    BP_UNROLL
    for (uint32_t row = 0; row < kChunkTokens; ++row) {
        if (lane_index() < kChunkTokens) {
            matrix[row][lane_index()] = column[row];
        }
    }
    __syncwarp();
    Square solution;
    BP_EACH_ELEMENT(i) {
        solution[i] = matrix[Square::row(i)][Square::column(i)];
    }
    return solution;
}

// Calls body with each of a warp's sums of S', and its place in the page.
template <class Body>
BP_DEVICE void for_stored(const DeltaRuleArguments &args, const Sequence &sequence,
                          Square (&state)[kKeySteps], Body body) {
    float *head = sequence.state + blockIdx.y * args.value_size * args.key_size;
    BP_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
        BP_EACH_ELEMENT(i) {
            const uint32_t value = 16 * blockIdx.x + Square::row(i);
            const uint32_t key = 16 * step + Square::column(i);
            if (value < args.value_size && key < args.key_size) {
                body(state[step][i], head[value * args.key_size + key]);
            }
        }
    }
}

BP_DEVICE float highest_of(Square &square, float highest = 0) {
    BP_EACH_ELEMENT(i) {
        highest = fmaxf(highest, fabsf(square[i]));
    }
    return highest;
}

// The state and the values are divided by `unit`, a power of two, so that they fit f16. Makes that
// large enough for the warp's numbers up to `highest`, with room for all that a step's tokens can
// add up to.
BP_DEVICE void make_room(float highest, Square (&state)[kKeySteps], float &unit, bool may_shrink) {
    constexpr float kHeadroom = 1024;
    const float needed = scale_for(kHeadroom * warp_highest(highest));
    if (may_shrink || needed > unit) {
        const float factor = unit * inverse_of_power(needed);
        unit = needed;
        BP_UNROLL
        for (Square &square : state) {
            BP_EACH_ELEMENT(i) {
                square[i] *= factor;
            }
        }
    }
}

BP_DEVICE void advance(const DeltaRuleArguments &args, const Chunk &chunk,
                       Square (&state)[kKeySteps], float &unit) {
    DeltaChunk &prepared = chunk.prepared;
    const uint32_t first_value = blockIdx.y * args.value_size + 16 * blockIdx.x;
    const auto is_inside = [&](int i) {
        return 16 * blockIdx.x + Square::row(i) < args.value_size;
    };
    const uint4 solution = own_words(prepared.solution);
    const uint4 overlaps = own_words(prepared.overlaps);
    const float last_log_decay = prepared.log_decays[kChunkTokens - 1];
    Square errors; // of what the state recalls for each key
    Square log_decays;
    BP_EACH_ELEMENT(i) {
        const uint32_t column = chunk.width - args.out.width + first_value + Square::row(i);
        errors[i] = chunk.input(Square::column(i), column, is_inside(i));
        log_decays[i] = prepared.log_decays[Square::column(i)];
    }

    uint4 keys[kKeySteps];
    uint4 queries[kKeySteps];
    BP_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
        keys[step] = own_words(prepared.keys[step]);
        queries[step] = own_words(prepared.queries[step]);
    }
    make_room(highest_of(errors), state, unit, false);

    Square recalled;
    Square results;
    BP_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
        const uint4 rounded = state[step].halves();
        recalled.add_product(rounded, keys[step]);
        results.add_product(rounded, queries[step]);
    }
    BP_EACH_ELEMENT(i) {
        errors[i] = errors[i] * inverse_of_power(unit) - __expf(log_decays[i]) * recalled[i];
        results[i] *= __expf(log_decays[i]);
    }
    Square updates;
    updates.add_product(errors.halves(), solution);
    results.add_product(updates.halves(), overlaps);

    const float scale = unit * rsqrtf(static_cast<float>(args.key_size));
    BP_EACH_ELEMENT(i) {
        updates[i] *= __expf(last_log_decay - log_decays[i]);
        if (is_inside(i) && Square::column(i) < chunk.count) {
            args.out.floats[size_t{chunk.first_token + Square::column(i)} * args.out.width +
                            first_value + Square::row(i)] = scale * results[i];
        }
    }
    const float decay = expf(last_log_decay); // exactly, since its error adds up over the steps
    const uint4 lasting = updates.halves();
    BP_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
        BP_EACH_ELEMENT(i) {
            state[step][i] *= decay;
        }
        state[step].add_product(lasting, transposed(keys[step]));
    }
}

// Grid: `Values` times kStepValues elements of a value; heads; sequences. Each kStepLanes threads
// have `Values` of them. All the sums that they need come from the old state, so that they can be
// reduced together.
template <int Values>
BP_DEVICE void step_tokens(const DeltaRuleArguments &args) {
    constexpr int kOwn = kLargestKey / kStepLanes;
    release_next_kernel();
    const Sequence sequence(args.step, args.states, blockIdx.z);
    const uint32_t member = threadIdx.x % kStepLanes;
    const auto element = [](int i) {
        return (blockIdx.x * Values + i) * kStepValues + threadIdx.x / kStepLanes;
    };
    const auto column = [&](int i) {
        return blockIdx.y * args.value_size + min(element(i), args.value_size - 1);
    };
    const auto load = [&](const float *row, bool exists, float(&own)[kOwn]) {
        BP_UNROLL
        for (int i = 0; i < kOwn; ++i) {
            own[i] = exists && i * kStepLanes + member < args.key_size
                         ? row[i * kStepLanes + member]
                         : 0;
        }
    };
    const uint32_t count = sequence.count <= kMaxSteppedTokens ? sequence.count : 0;
    float states[Values][kOwn];
    BP_UNROLL
    for (int i = 0; i < Values; ++i) {
        load(sequence.state + column(i) * args.key_size, !sequence.is_new && count != 0, states[i]);
    }
    const uint32_t keys_width = args.key_heads * args.key_size;
    const uint32_t width = 2 * keys_width + args.out.width;
    const float *in = args.in + size_t{sequence.first} * width;
    const uint32_t first_query = key_head(args) * args.key_size;
    await_previous_kernel();

    const auto dot = [](const float(&a)[kOwn], const float(&b)[kOwn]) {
        float sum = 0;
        BP_UNROLL
        for (int i = 0; i < kOwn; ++i) {
            sum += a[i] * b[i];
        }
        return reduce_lanes<kStepLanes>(sum, Sum{});
    };

    // A lane has the values and the gates of one token.
    const uint32_t own_token = min(member, sequence.count - 1);
    float own_values[Values];
    BP_UNROLL
    for (int i = 0; i < Values; ++i) {
        own_values[i] = in[own_token * width + 2 * keys_width + column(i)];
    }
    const Gates own_gates = token_gates(args, sequence.first + own_token);
    float next_query[kOwn];
    float next_key[kOwn];
    load(in + first_query, true, next_query);
    load(in + first_query + keys_width, true, next_key);
#pragma unroll 1
    for (uint32_t token = 0; token < count; ++token) {
        float query[kOwn];
        float key[kOwn];
        memcpy(query, next_query, sizeof query);
        memcpy(key, next_key, sizeof key);
        const uint32_t left = count - 1 - token;
        in += width;
        load(in + first_query, left != 0, next_query);
        load(in + first_query + keys_width, left != 0, next_key);

        const float strength = __shfl_sync(kAllLanes, own_gates.strength, token);
        const float decay = expf(__shfl_sync(kAllLanes, own_gates.log_decay, token));
        const float of_query = inverse_length(args, dot(query, query));
        const float of_key = inverse_length(args, dot(key, key));
        const float overlap = dot(query, key);
        float updates[Values];
        float results[Values];
        BP_UNROLL
        for (int i = 0; i < Values; ++i) {
            const float value =
                __shfl_sync(kAllLanes, own_values[i], lane_index() - member + token);
            updates[i] = of_key * strength * (value - decay * of_key * dot(key, states[i]));
            results[i] = of_query * (decay * dot(query, states[i]) + updates[i] * overlap);
        }
        float *page = left == 0                ? sequence.state
                      : sequence.wants_history ? sequence.state_before(left)
                                               : nullptr;
        BP_UNROLL
        for (int i = 0; i < Values; ++i) {
            const bool is_real = element(i) < args.value_size;
            if (is_real && member == 0) {
                args.out.floats[size_t{sequence.first + token} * args.out.width + column(i)] =
                    results[i] * rsqrtf(static_cast<float>(args.key_size));
            }
            BP_UNROLL
            for (int j = 0; j < kOwn; ++j) {
                states[i][j] = decay * states[i][j] + updates[i] * key[j];
                if (page && is_real && j * kStepLanes + member < args.key_size) {
                    page[column(i) * args.key_size + j * kStepLanes + member] = states[i][j];
                }
            }
        }
    }
}

} // namespace

BP_KERNEL(delta_step, DeltaRuleArguments, kStepValues *kStepLanes, 1) {
    step_tokens<1>(args);
}

// For many sequences, where only a larger share for each thread keeps the memory busy.
BP_KERNEL(delta_step_wide, DeltaRuleArguments, kStepValues *kStepLanes, 2) {
    step_tokens<kWideSteps>(args);
}

// Grid: chunks, a warp each; heads; sequences.
BP_KERNEL(prepare_chunks, DeltaRuleArguments, kWarpSize, 1) {
    release_next_kernel();
    const Sequence sequence(args.step, args.states, blockIdx.z);
    await_previous_kernel();
    if (blockIdx.x * kChunkTokens >= sequence.count || sequence.count <= kMaxSteppedTokens) {
        return;
    }
    const Chunk chunk(args, sequence, blockIdx.x);
    uint4 queries[kKeySteps];
    uint4 keys[kKeySteps];
    load_units(args, chunk, key_head(args) * args.key_size, queries);
    load_units(args, chunk, (args.key_heads + key_head(args)) * args.key_size, keys);
    const Gates gates = load_gates(args, chunk);

    Square lower;
    Square overlaps;
    BP_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
        lower.add_product(keys[step], keys[step]);
        overlaps.add_product(queries[step], keys[step]);
        own_words(chunk.prepared.keys[step]) = keys[step];
        own_words(chunk.prepared.queries[step]) = queries[step];
    }
    BP_EACH_ELEMENT(i) {
        const uint32_t later = Square::row(i);
        const uint32_t earlier = Square::column(i);
        const float between = __shfl_sync(kAllLanes, gates.log_decay, later) -
                              __shfl_sync(kAllLanes, gates.log_decay, earlier);
        const float decay = earlier <= later ? __expf(between) : 0;
        lower[i] *= decay * __shfl_sync(kAllLanes, gates.strength, later);
        overlaps[i] *= decay;
    }
    own_words(chunk.prepared.overlaps) = overlaps.halves();
    own_words(chunk.prepared.solution) = solve(lower, gates.strength).halves();
    if (lane_index() < kChunkTokens) {
        chunk.prepared.log_decays[lane_index()] = gates.log_decay;
    }
}

// Grid: 16 elements of a value, a warp each; heads; sequences.
BP_KERNEL(scan_chunks, DeltaRuleArguments, kWarpSize, 1) {
    release_next_kernel();
    const Sequence sequence(args.step, args.states, blockIdx.z);
    if (sequence.count <= kMaxSteppedTokens) {
        await_previous_kernel();
        return;
    }
    Square state[kKeySteps];
    if (!sequence.is_new) { // no other kernel of a step writes it, so it need not wait
        for_stored(args, sequence, state, [](float &sum, const float &stored) { sum = stored; });
    }
    float highest = 0;
    BP_UNROLL
    for (Square &square : state) {
        highest = highest_of(square, highest);
    }
    float unit = 1;
    make_room(highest, state, unit, true);
    await_previous_kernel();

    for (uint32_t index = 0; index * kChunkTokens < sequence.count; ++index) {
        advance(args, Chunk(args, sequence, index), state, unit);
    }
    for_stored(args, sequence, state,
               [=](const float &sum, float &stored) { stored = sum * unit; });
}

} // namespace backplane::cuda
