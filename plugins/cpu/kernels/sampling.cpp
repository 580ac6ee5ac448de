// The passes of BP_OP_SAMPLE over a row. sampler.cpp says how they work together.
#include <cmath>

#include "functions.hpp"
#include "sampling_kernels.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

// Comparisons give these, with all bits set in the lanes where they hold.
using Words = int32_t __attribute__((vector_size(sizeof(Floats))));

constexpr uint32_t kWordBits = 32;

template <class Function>
BP_INLINE inline Words by_lane(Function function) {
    return [&]<uint32_t... Lane>(std::integer_sequence<uint32_t, Lane...>) BP_INLINE {
        return Words{static_cast<int32_t>(function(Lane))...};
    }(std::make_integer_sequence<uint32_t, kLanes>{});
}

// Returns the numbers of a vector's tokens.
BP_INLINE inline Words counting_from(uint32_t first) {
    return by_lane([](uint32_t lane) { return lane; }) + static_cast<int32_t>(first);
}

// Returns the bit that each token of a vector has in its word of a mask.
BP_INLINE inline Words bits_from(uint32_t first) {
    return by_lane([](uint32_t lane) { return 1U << lane; }) << (first % kWordBits);
}

BP_INLINE inline uint32_t union_of_lanes(Words words) {
    int32_t all = 0;
    unrolled<kLanes>([&](auto lane) BP_INLINE { all |= words[int{lane}]; });
    return static_cast<uint32_t>(all);
}

BP_INLINE inline Words have_stayed(Floats scores, uint32_t first, ScoredToken last) {
    const Words are_early = counting_from(first) <= static_cast<int32_t>(last.token);
    return (scores > splat(last.score)) | ((scores == splat(last.score)) & are_early);
}

// This never falls as the score does, and is in range whatever the score is.
BP_INLINE inline Words bins_of(Floats scores, const Binning &binning) {
    const Floats place = (splat(binning.top) - scores) * splat(binning.scale);
    const Floats bounded = minimum(place > Floats{} ? place : Floats{}, splat(kScoreBins - 1));
    return __builtin_convertvector(bounded, Words);
}

LogitSummary copy_allowed(const float *logits, const uint32_t *mask, const ScoreSlice &slice) {
    const Floats nothing = splat(-INFINITY);
    const float *in = logits + slice.begin;
    float *out = slice.scores + slice.begin;
    Floats lowest = splat(INFINITY);
    Floats highest = nothing;
    Words nans{};
    for_lanes(slice.end - slice.begin, [&, begin = slice.begin](Lanes lanes) BP_INLINE {
        Floats x = lanes.read(in, -INFINITY);
        nans |= x != x; // NOLINT(misc-redundant-expression)
        highest = maximum(x, highest);
        lowest = minimum(x > nothing ? x : splat(INFINITY), lowest);
        if (mask) {
            const uint32_t first = begin + lanes.first;
            x = (bits_from(first) & static_cast<int32_t>(mask[first / kWordBits])) ? x : nothing;
        }
        store(out + lanes.first, x);
    });
    for (uint32_t token = slice.end; token % kScoreBlock != 0; ++token) {
        slice.scores[token] = -INFINITY;
    }
    return {.lowest = -highest_lane(-lowest),
            .highest = highest_lane(highest),
            .has_nan = union_of_lanes(nans) != 0};
}

void adjust(const bp_adjustment &adjustment, float &score) {
    const float biased = score + adjustment.bias;
    const float penalized =
        (biased > 0 ? biased / adjustment.repeat_penalty : biased * adjustment.repeat_penalty) -
        adjustment.penalty;
    score = penalized > -INFINITY ? penalized : -INFINITY; // an infinite bias brings no token back
}

LogitSummary score(const float *logits, const bp_sampling &sampling, const ScoreSlice &slice) {
    LogitSummary summary = copy_allowed(logits, sampling.mask, slice);
    for (uint32_t i = 0; i < sampling.adjustment_count; ++i) {
        adjust(sampling.adjustments[i], slice.scores[sampling.adjustments[i].token]);
    }
    for (uint32_t block = slice.begin; block < slice.end; block += kScoreBlock) {
        Floats best = load(slice.scores + block);
        for (uint32_t first = kLanes; first < kScoreBlock; first += kLanes) {
            best = maximum(load(slice.scores + block + first), best);
        }
        slice.block_maxima[block / kScoreBlock] = highest_lane(best);
    }

    if (summary.highest > -INFINITY) {
        const Floats highest = splat(summary.highest);
        Floats total{};
        for_lanes(slice.end - slice.begin, [&, in = logits + slice.begin](Lanes lanes) BP_INLINE {
            total += exponential(lanes.read(in, -INFINITY) - highest);
        });
        summary.total = sum_of_lanes(total);
    }
    return summary;
}

void weigh(const ScoreSlice &slice, const Binning &given, const Weighting &weighting,
           Histogram &histogram) {
    const Binning binning = given; // a copy, which the stores below cannot be thought to change
    const Floats best = splat(weighting.best);
    const Floats inverse_temperature = splat(weighting.inverse_temperature);
    histogram = {};
    for (uint32_t block = slice.begin; block < slice.end; block += kScoreBlock) {
        const float highest = slice.block_maxima[block / kScoreBlock];
        if (highest < binning.last.score) {
            continue;
        }
        const float *scores = slice.scores + block;
        alignas(64) float weights[kScoreBlock];
        Floats total{};
        for (uint32_t first = 0; first < kScoreBlock; first += kLanes) {
            const Floats z = load(scores + first);
            const Floats weight = have_stayed(z, block + first, binning.last)
                                      ? exponential((z - best) * inverse_temperature)
                                      : Floats{};
            store(weights + first, weight);
            total += weight;
        }
        if (highest < binning.floor) {
            histogram.weights[kScoreBins] += sum_of_lanes(total);
            continue;
        }

        alignas(64) uint32_t bins[kScoreBlock];
        for (uint32_t first = 0; first < kScoreBlock; first += kLanes) {
            const Floats z = load(scores + first);
            const Words places =
                z >= splat(binning.floor) ? bins_of(z, binning) : counting_from(kScoreBins + first);
            std::memcpy(bins + first, &places, sizeof places);
        }
#pragma GCC unroll 8
        for (uint32_t i = 0; i < kScoreBlock; ++i) {
            histogram.weights[bins[i]] += weights[i];
        }
    }
}

uint32_t collect(const ScoreSlice &slice, const Binning &given, uint32_t bin, ScoredToken *out) {
    const Binning binning = given;
    const auto wanted = static_cast<int32_t>(bin);
    uint32_t count = 0;
    for (uint32_t block = slice.begin; block < slice.end; block += kScoreBlock) {
        const float highest = slice.block_maxima[block / kScoreBlock];
        if (highest < binning.floor || bins_of(splat(highest), binning)[0] > wanted) {
            continue;
        }
        uint64_t found = 0;
        unrolled<kScoreBlock / kWordBits>([&](auto word) BP_INLINE {
            Words bits{};
            for (uint32_t first = 0; first < kWordBits; first += kLanes) {
                const Floats z = load(slice.scores + block + word * kWordBits + first);
                bits |= (bins_of(z, binning) == wanted) & (z >= splat(binning.floor)) &
                        bits_from(first);
            }
            found |= uint64_t{union_of_lanes(bits)} << (word * kWordBits);
        });
        for (; found != 0; found &= found - 1) {
            const uint32_t token = block + __builtin_ctzll(found);
            out[count] = {slice.scores[token], token};
            count += slice.scores[token] > binning.last.score || token <= binning.last.token;
        }
    }
    return count;
}

} // namespace

extern constinit const SamplingKernels kSamplingKernels{score, weigh, collect};

} // namespace backplane::cpu::BP_CPU_VARIANT
