// The causal convolution, the gated delta rule and the selective scan.
//
// The delta rule takes a chunk of tokens at once. With S the state before the chunk, fade(t, s) the
// product of the decays after token s up to token t, and fade(t) that of all up to t:
//
//     u[t] = strength[t] (v[t] - fade(t) k[t] S - sum over s < t of fade(t, s) (k[t].k[s]) u[s])
//     y[t] = fade(t) q[t] S + sum over s <= t of fade(t, s) (q[t].k[s]) u[s]
//     S    = fade(last) S + sum over s of fade(last, s) outer(k[s], u[s])
//
// So S is read twice and written once for the whole chunk. Its columns never meet, and it is stored
// as tiles of one vector's width, each [key_size][lanes].
//
// The scan is the same with B for k, C for q and u[t] = step[t] x[t]. Since u does not depend on S,
// one pass over S serves a chunk.
#include <cmath>

#include "functions.hpp"
#include "variant.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

// Less of the state than this could not show in an f32 result, and would soon be denormal and slow.
constexpr float kMinFade = 1e-20f;

float faded(float fade, float decay) {
    return fade * decay < kMinFade ? 0 : fade * decay;
}

float dot(const float *a, const float *b, uint32_t size) {
    Floats sums{};
    for_lanes(size, [&](Lanes lanes)
                        BP_INLINE { sums = multiply_add(lanes.read(a), lanes.read(b), sums); });
    return sum_of_lanes(sums);
}

void scale_row(const float *in, float factor, float *out, uint32_t size) {
    for_lanes(size,
              [&](Lanes lanes) BP_INLINE { lanes.write(out, lanes.read(in) * splat(factor)); });
}

// All that the columns of the state have in common.
struct Coefficients {
    const float *queries;    // [token][key_size], normalized and scaled
    const float *keys;       // likewise
    const float *faded_keys; // times fade(last, token)
    float fades[kDeltaChunk];
    float key_overlaps[kDeltaChunk][kDeltaChunk]; // times fade(t, s), as are the next
    float query_overlaps[kDeltaChunk][kDeltaChunk];
};

void prepare(const DeltaChunk &chunk, Coefficients &c) {
    const uint32_t size = chunk.key_size;
    float *queries = chunk.scratch;
    float *keys = queries + size_t{kDeltaChunk} * size;
    float *faded_keys = keys + size_t{kDeltaChunk} * size;
    const auto normalize_into = [&](const float *in, float extra, float *out) {
        scale_row(in, 1 / std::sqrt((dot(in, in, size) + chunk.epsilon) * extra), out, size);
    };

    float since[kDeltaChunk]; // fade(t, s), for the t at hand
    for (size_t t = 0; t < chunk.tokens; ++t) {
        normalize_into(chunk.queries + t * chunk.in_stride, static_cast<float>(size),
                       queries + t * size);
        normalize_into(chunk.keys + t * chunk.in_stride, 1, keys + t * size);
        c.fades[t] = faded(t == 0 ? 1 : c.fades[t - 1], chunk.decays[t]);
        for (size_t s = 0; s <= t; ++s) {
            since[s] = s == t ? 1 : faded(since[s], chunk.decays[t]);
            c.key_overlaps[t][s] = since[s] * dot(keys + t * size, keys + s * size, size);
            c.query_overlaps[t][s] = since[s] * dot(queries + t * size, keys + s * size, size);
        }
    }
    for (size_t s = 0; s < chunk.tokens; ++s) {
        scale_row(keys + s * size, since[s], faded_keys + s * size, size);
    }
    c.queries = queries;
    c.keys = keys;
    c.faded_keys = faded_keys;
}

template <int Tokens>
BP_INLINE inline void update_tile(const DeltaChunk &chunk, const Coefficients &c, Lanes columns) {
    const size_t size = chunk.key_size;
    float *const tile = chunk.state + columns.first * size;
    const Lanes lanes{0, columns.count};

    Floats u[Tokens] = {};
    Floats y[Tokens] = {};
    for (size_t i = 0; i < size; ++i) {
        prefetch(tile + i * lanes.count, kPrefetchDistance);
        const Floats state = lanes.read(tile + i * lanes.count);
        unrolled<Tokens>([&](auto t) BP_INLINE {
            u[t] = multiply_add(state, splat(c.keys[t * size + i]), u[t]);
            y[t] = multiply_add(state, splat(c.queries[t * size + i]), y[t]);
        });
    }

    unrolled<Tokens>([&](auto t) BP_INLINE {
        Floats recalled = u[t] * splat(c.fades[t]);
        unrolled<t>([&](auto s) BP_INLINE {
            recalled = multiply_add(u[s], splat(c.key_overlaps[t][s]), recalled);
        });
        const Floats value = columns.read(chunk.values + t * chunk.in_stride);
        u[t] = (value - recalled) * splat(chunk.strengths[t]);

        Floats result = y[t] * splat(c.fades[t]);
        unrolled<t + 1>([&](auto s) BP_INLINE {
            result = multiply_add(u[s], splat(c.query_overlaps[t][s]), result);
        });
        columns.write(chunk.out + t * chunk.out_stride, result);
    });

    const Floats fade = splat(c.fades[Tokens - 1]);
    const float *const faded_keys = c.faded_keys;
    for (size_t i = 0; i < size; ++i) {
        Floats state = lanes.read(tile + i * lanes.count) * fade;
        unrolled<Tokens>([&](auto s) BP_INLINE {
            state = multiply_add(u[s], splat(faded_keys[s * size + i]), state);
        });
        lanes.write(tile + i * lanes.count, state);
    }
}

// All that the rows of a scan's state have in common.
struct ScanCoefficients {
    float fades[kDeltaChunk];
    float since[kDeltaChunk];                 // fade(last, token)
    float overlaps[kDeltaChunk][kDeltaChunk]; // C[t].B[s], times fade(t, s)
    float b_and_c[256][2 * kDeltaTokens];     // [column][token], where one pointer reaches all
};

template <int Tokens>
BP_INLINE inline void prepare_scan(const ScanChunk &chunk, ScanCoefficients &c) {
    for (size_t t = 0; t < Tokens; ++t) {
        const float *own_b = chunk.b + t * chunk.in_stride;
        const float *own_c = chunk.c + t * chunk.in_stride;
        c.fades[t] = faded(t == 0 ? 1 : c.fades[t - 1], chunk.decays[t]);
        for (size_t s = 0; s <= t; ++s) {
            c.since[s] = s == t ? 1 : faded(c.since[s], chunk.decays[t]);
            c.overlaps[t][s] =
                c.since[s] * dot(own_c, chunk.b + s * chunk.in_stride, chunk.state_size);
        }
        for (size_t i = 0; i < chunk.state_size; ++i) {
            c.b_and_c[i][t] = own_b[i];
            c.b_and_c[i][Tokens + t] = own_c[i];
        }
    }
}

template <int Tokens>
BP_INLINE inline void scan_tile(const ScanChunk &chunk, const ScanCoefficients &c, Lanes rows) {
    const size_t size = chunk.state_size;
    float *const tile = chunk.state + rows.first * size;
    const Lanes lanes{0, rows.count};
    const auto input = [&](size_t t)
                           BP_INLINE { return rows.read(chunk.inputs + t * chunk.in_stride); };

    // A single token's sum is split, or each addition would wait for the one before.
    constexpr int kSplit = Tokens == 1 ? 4 : 1;
    Floats u[Tokens];
    Floats y[Tokens][kSplit] = {};
    unrolled<Tokens>([&](auto t)
                         BP_INLINE { u[t] = input(t) * splat(chunk.steps[t] * c.since[t]); });
    const Floats fade = splat(c.fades[Tokens - 1]);
    for (size_t first = 0; first < size; first += kSplit) {
        unrolled<kSplit>([&](auto part) BP_INLINE {
            float *const at = tile + (first + part) * lanes.count;
            const float *const b_and_c = c.b_and_c[first + part];
            prefetch(at, kPrefetchDistance);
            Floats state = lanes.read(at);
            unrolled<Tokens>([&](auto t) BP_INLINE {
                y[t][part] = multiply_add(state, splat(b_and_c[Tokens + t]), y[t][part]);
            });
            state *= fade;
            unrolled<Tokens>(
                [&](auto s) BP_INLINE { state = multiply_add(u[s], splat(b_and_c[s]), state); });
            lanes.write(at, state);
        });
    }

    unrolled<Tokens>([&](auto t) BP_INLINE {
        u[t] = input(t) * splat(chunk.steps[t]);
        Floats result = input(t) * splat(chunk.skip);
        unrolled<kSplit>([&](auto part) BP_INLINE {
            result = multiply_add(y[t][part], splat(c.fades[t]), result);
        });
        unrolled<t + 1>([&](auto s) BP_INLINE {
            result = multiply_add(u[s], splat(c.overlaps[t][s]), result);
        });
        rows.write(chunk.out + t * chunk.out_stride, result);
    });
}

} // namespace

void convolve(const Convolution &convolution, float *out) {
    const Convolution c = convolution; // a copy, which the stores below cannot be thought to change
    for_lanes(c.channels, [&](Lanes lanes) BP_INLINE {
        Floats sum = c.biases ? lanes.read(c.biases) : Floats{};
        for (size_t tap = 0; tap < c.tap_count; ++tap) {
            sum =
                multiply_add(lanes.read(c.rows[tap]), lanes.read(c.taps + tap * c.tap_stride), sum);
        }
        lanes.write(out, activate(c.activation, sum));
    });
}

void delta_rule(const DeltaChunk &chunk) {
    Coefficients coefficients;
    prepare(chunk, coefficients);
    with_constant<kDeltaTokens>(chunk.tokens, [&](auto tokens) BP_INLINE {
        for_lanes(chunk.value_size, [&](Lanes columns) BP_INLINE {
            update_tile<tokens>(chunk, coefficients, columns);
        });
    });
}

void scan(const ScanChunk &chunk) {
    ScanCoefficients coefficients;
    with_constant<kDeltaTokens>(chunk.tokens, [&](auto tokens) BP_INLINE {
        prepare_scan<tokens>(chunk, coefficients);
        for_lanes(chunk.head_size,
                  [&](Lanes rows) BP_INLINE { scan_tile<tokens>(chunk, coefficients, rows); });
    });
}

} // namespace backplane::cpu::BP_CPU_VARIANT
