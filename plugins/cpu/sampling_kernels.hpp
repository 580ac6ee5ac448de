// The kernels of BP_OP_SAMPLE, which each pass once over a slice of a row. Like those of
// kernels.hpp, they are compiled for each instruction set and reached only through a table.
#pragma once

#include <cstdint>

#include "backplane/graph.h"

namespace backplane::cpu {

// Each block of so many tokens has its best score noted, so that a pass can skip it whole.
constexpr uint32_t kScoreBlock = 64;

// With so many, the fullest bin of a vocabulary of 262,144 holds about a thousand tokens.
constexpr uint32_t kScoreBins = 1024;

struct ScoredToken {
    float score; // z in the operation's definition
    uint32_t token;
};

// The arrays are those of the whole row. Scores are padded to whole blocks, and a token that has
// dropped out has -infinity.
struct ScoreSlice {
    float *scores;
    float *block_maxima;
    uint32_t begin; // a multiple of kScoreBlock
    uint32_t end;
};

// Describes the logits of a slice before any adjustment.
struct LogitSummary {
    float lowest; // apart from -infinity
    float highest;
    float total; // of exp(logit - highest)
    bool has_nan;
};

// Sorts tokens into bins of equal width, by falling score.
struct Binning {
    ScoredToken last; // the tokens that rank after this one have dropped out
    float floor;      // those that score less count toward the sum, but are in no bin
    float top;        // the score of the first bin; the first and the last bin have no outer edge
    float scale;      // bins for each unit of score
};

// A token weighs exp((score - best) * inverse_temperature).
struct Weighting {
    float best;
    float inverse_temperature;
};

// The weight of each bin, and then that of the tokens below the floor. Those are spread over
// several sums, so that no addition waits for the one before it.
struct alignas(64) Histogram {
    double weights[kScoreBins + kScoreBlock];
};

struct SamplingKernels {
    // Fills in the slice. `sampling` has only the adjustments that fall into it.
    LogitSummary (*score)(const float *logits, const bp_sampling &sampling,
                          const ScoreSlice &slice);

    void (*weigh)(const ScoreSlice &slice, const Binning &binning, const Weighting &weighting,
                  Histogram &histogram);

    // Lists the tokens of one bin, and returns their number.
    uint32_t (*collect)(const ScoreSlice &slice, const Binning &binning, uint32_t bin,
                        ScoredToken *out);
};

} // namespace backplane::cpu
