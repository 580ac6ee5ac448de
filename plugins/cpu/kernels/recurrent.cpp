// The causal convolution and the gated delta rule.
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

} // namespace

void convolve(const Convolution &convolution, float *out) {
    const Convolution c = convolution; // a copy, which the stores below cannot be thought to change
    for_lanes(c.channels, [&](Lanes lanes) BP_INLINE {
        Floats sum{};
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

} // namespace backplane::cpu::BP_CPU_VARIANT
