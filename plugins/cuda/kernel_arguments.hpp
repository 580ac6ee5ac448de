// What the host half of the plugin and its kernels agree on: layouts, and each kernel's argument.
// Attention and sampling have theirs in files of their own.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backplane/graph.h"
#include "weight_layouts.hpp"

namespace backplane::cuda {

// ---- Matrices

// Weights become f16 for the tensor cores, whatever their type. So that they fit its range, they
// are stored divided by a power of two.
struct MatrixRange {
    float scale;
    float row_norm; // the largest Euclidean norm of any row, before that division
};

struct PackedMatrix {
    const std::byte *tiles; // null where there is no such matrix
    const MatrixRange *range;
    const float *bias; // may be null
    float bias_norm;
    bp_type layout;
    uint32_t tile_bytes;
    uint16_t slab_bytes;
    uint16_t scale_shift;
};

// Returns whether the card can repack a type from the CPU's strips, besides from the file's layout.
constexpr bool takes_strips(bp_type type) {
    const formats::Format format = formats::format_of(type);
    return (format.family == formats::Family::kLinear ||
            format.family == formats::Family::kLevels) &&
           format.scaling <= formats::Scaling::kSuperNibbles && format.group <= 32;
}

struct RepackArguments {
    const std::byte *source; // in the file's layout, or as strips
    std::byte *tiles;
    bp_type type;
    uint32_t matrices;
    uint32_t matrix_rows;
    uint32_t columns;
    uint32_t row_bytes;
    uint32_t tile_bytes;
};

// A few small copies between pinned memory and the card, which one kernel makes sooner than the
// copy engine makes them one by one.
constexpr uint32_t kMaxCarried = 8;

struct CarryArguments {
    struct Copy {
        const uint32_t *from;
        uint32_t *to;
        uint32_t words;
    } copies[kMaxCarried];
};

struct RangeArguments {
    std::byte *tiles;
    MatrixRange *range;
    bp_type layout;
    TileShape shape;
    uint32_t tile_bytes;
};

// ---- Values

// Up to this many tokens a matmul is bound by reading its weights; beyond, by the tensor cores.
constexpr uint32_t kMaxSmallTokens = 32;

// The large matmul's block of tokens, and the unit in which operands are allocated.
constexpr uint32_t kBlockTokens = 128;

// A value has up to two forms: row-major f32, and f16 in the order that matmuls read (see
// operand.cuh). A kernel writes those that are not null.
struct ValueForms {
    float *floats;
    uint16_t *operand;
    float *scales; // what each row of the operand was divided by; null if all are 1
    uint32_t rows;
    uint32_t width;
    bool is_small; // The operand is for the small matmul.
};

// ---- Steps

// A step in device memory. Its address and strides never change, so captured launches stay valid.
struct StepArrays {
    const int32_t *tokens;
    const uint32_t *positions;
    const uint32_t *sequences;
    const uint32_t *sequence_starts; // the first token of each, and then the count of tokens
    const uint32_t *selected;

    // Each sequence takes one kind of attention. Both lists are empty where all have one token.
    const uint32_t *decoded_tokens; // of the sequences with at most `most_decoded`
    const uint32_t *query_runs;     // of the others: first token and token count; see kRunTokens

    const uint32_t *page_stride;
    const uint32_t *page_tables;
    int32_t *choices; // what BP_PREVIOUS_CHOICE refers to
    uint32_t sequence_count;
    uint32_t most_decoded;
};

// ---- Matmuls

// Of a matmul, or of its gate if it has one.
struct Activation {
    uint32_t function; // BP_ACTIVATION_*, kClamped or BP_NONE
    float limit;
    float slope;
};

constexpr uint32_t kClamped = BP_NONE - 1; // as in BP_OP_CLAMPED_GATED_ACTIVATION

struct Matmul {
    PackedMatrix main;
    PackedMatrix gate;
    Activation activation;
    const float *residual; // may be null
    ValueForms out;
    uint32_t block_count; // along its rows

    // Unless this is 0, `residual` multiplies the results instead, and has rows this far apart.
    uint32_t factor_stride;
};

constexpr uint32_t kMaxMatmuls = 4;

// A choice is one token's use of one expert, and has the number token * chosen + rank. The choices
// of an expert are cut into batches, each of which is multiplied as a block of tokens is.
struct Batch {
    uint32_t expert;
    uint32_t first; // in Routing::order
    uint32_t count; // 0 for the batches that a step does not need
};

struct Routing {
    const float *routes; // as BP_OP_ROUTE_EXPERTS writes them; null in a matmul without experts
    uint32_t expert_count;
    uint32_t chosen;
    uint32_t choices_per_input; // how many consecutive choices read the same row

    // Both are null in the kernel for one token, which takes each choice by itself.
    Batch *batches;
    uint32_t *order;
};

// The input of a matmul with one token.
struct RowInput {
    const float *floats;
    const float *gain; // of an RMS norm; may be null
    float epsilon;
    uint32_t width; // a multiple of 4; a sum over experts has one such row for each choice
};

// How a block shares out a matmul with one token; see kernels/linear_single.cu.
struct SingleShape {
    uint32_t groups;    // of rows, each of one or two tiles
    uint32_t team_bits; // a team has 2 to the power of this many warps
    uint32_t
        kept_inputs; // the slabs of input that each warp keeps for its later units: all or none
};

constexpr uint32_t kInputSlabBytes = 320;

// The matrix B of a low-rank update, as rows of f16, with its plugin::ExpansionBounds.
struct Expansion {
    const uint16_t *rows; // null where a matrix has no update
    float row_norm;
    uint16_t first;
    uint16_t end;
};

constexpr uint32_t kMaxSingleParts = 8;
constexpr uint32_t kReductionWarps = 16;

// Eight tokens of a piece of mask * (A x); see kernels/updates.cuh. Each token has 16 rows of
// f16, which are to be multiplied by its scale here and by that of its input.
struct alignas(16) ReducedOctet {
    uint16_t halves[8][kTileRows];
    float scales[8];
};

// The updates of a launch's matmuls; see backplane/updates.hpp and kernels/updates.cuh.
struct Updates {
    uint32_t rank;     // a multiple of 8; 0 where there are none
    uint32_t parts;    // of A's columns, whose sums are stored apart
    const float *mask; // [token][rank]; may be null

    // With one token, A is the first matmul of a phase's first launch, and stamps its results.
    bool reduces;
    uint32_t phase;             // its number, which is added to the step's stamp
    const uint32_t *step_stamp; // differs from the last step's by more than any such number
    uint64_t *stamped;          // [part][rank]

    // With more, A has a launch of its own.
    ReducedOctet *reduced; // [tile of A][part][octet]
    uint32_t octet_count;

    Expansion expansions[kMaxMatmuls][2]; // of each matmul, and of its gate
};

struct ReductionArguments {
    Updates updates;
    PackedMatrix matrix; // A
    const uint16_t *operand;
    bool is_small; // the operand
    uint32_t tokens;
    uint32_t slab_count;
};

struct LinearArguments {
    Matmul matmuls[kMaxMatmuls];
    const uint16_t *operand;
    const float *scales; // of the operand's rows; may be null
    RowInput row;        // stands in for the operand where there is one token
    SingleShape single;
    uint32_t tokens;
    uint32_t slab_count;
    uint32_t stage_count; // of the large matmul's ring in shared memory
    Routing routing;      // with experts, the output has a row for each choice

    // Where several large blocks share the slabs of the same rows and tokens.
    float *partial_sums; // [token][split][block of rows][kLargeRows]
    uint32_t split_count;

    uint32_t early_batches; // of experts, whose weights are guessed and asked for before the wait

    Updates updates;
};

constexpr uint32_t kMediumTokens = kBlockTokens / 2;
constexpr uint32_t kLargeTiles = 16;
constexpr uint32_t kLargeRows = kLargeTiles * kTileRows;
constexpr uint32_t kJoinTokens = 4; // of a block of join_splits
constexpr uint32_t kJoinThreads = kJoinTokens * kLargeRows / 4;
constexpr uint32_t kLargeStageBytes = kBlockTokens * kSlabColumns * sizeof(uint16_t);

// An operand of FP8 has the numbers of one of f16, divided by this.
constexpr float kFp8Divisor = 128;
constexpr uint32_t kNarrowThreads = 1024;

struct NarrowArguments {
    ValueForms in; // in the large form
    uint32_t *operand;
    float *scales;
};

constexpr uint32_t kMaxSmallWarps = 16;
constexpr uint32_t kMaxSingleWarps = 32;
constexpr uint32_t kMaxStages = 6;

// ---- Experts

constexpr uint32_t kSmallBatch = 8; // the large one is kBlockTokens
constexpr uint32_t kSortThreads = 1024;
constexpr uint32_t kMaxGatherWarps = 16;

// Their counts must fit the shared memory of any card.
constexpr uint32_t kMaxExperts = 8192;
constexpr uint32_t kMaxExpertGroups = 256;

constexpr uint32_t kScoredTokens = 16;

// A block that scores half of a tile has registers for this many warps.
constexpr uint32_t kMaxScoreWarps = 24;

struct ScoreArguments {
    Matmul matmul;         // without a gate
    RowInput in;           // a row for each token, of any width
    float *normalized;     // gets the input after its norm; may be null
    uint32_t block_tokens; // at most kScoredTokens
};

struct RouteArguments {
    const float *scores;
    const float *factors;       // may be null
    const float *choice_biases; // likewise
    float *routes;
    uint32_t expert_count;
    uint32_t chosen;
    uint32_t group_count; // 0 for no groups
    uint32_t chosen_groups;
    bool shares_among_all;
    bool by_sigmoid;
};

struct SortArguments {
    Routing routing;
    uint32_t choice_count;
    uint32_t batch_size;
    uint32_t batch_count;
};

struct GatherArguments {
    SortArguments sort;
    const float *in;
    ValueForms out;
    bool is_fp8; // only by batches
};

// ---- Recurrent layers

struct States {
    float *pages;
    uint32_t page_floats;
    uint32_t page_table;
    bool keeps_history; // see BP_STATE_HISTORY
};

// The tokens that one thread convolves. Only the first of a sequence then reach into its state.
constexpr uint32_t kSlideTokens = BP_MAX_TAPS;
constexpr uint32_t kDilatedSlideTokens = 32;

struct ConvolutionArguments {
    StepArrays step;
    States states;
    const float *in;
    const float *taps;
    const float *biases; // may be null
    uint32_t tap_count;
    uint32_t dilation;
    uint32_t activation;
    ValueForms out;
};

constexpr uint32_t kScanRows = 16; // of a block

struct ScanArguments {
    StepArrays step;
    States states;
    const float *in; // the heads' inputs, and the vectors B and C
    const float *steps;
    const float *decay_rates;
    const float *step_biases;
    const float *skips;
    uint32_t head_rows;
    uint32_t groups;
    uint32_t state_size;
    float least_step;
    float *out;
};

// A sequence with more tokens in a step takes the delta rule in chunks.
constexpr uint32_t kMaxSteppedTokens = BP_MAX_HISTORY + 1;
constexpr uint32_t kChunkTokens = 16;
constexpr uint32_t kLargestKey = 128;
constexpr uint32_t kStepValues = 16; // the elements of a value that a block takes in decode
constexpr uint32_t kStepLanes = 16;  // for each of them
constexpr uint32_t kWideSteps = 4;   // the blocks that one takes the place of in a large batch
static_assert(kStepLanes >= kMaxSteppedTokens);

// What delta_rule.cu works out for a chunk of one head before it knows the state. A Square is 16x16
// of f16, as a warp holds it for the tensor cores.
struct alignas(16) DeltaChunk {
    using Square = uint32_t[kWarpSize][4];
    Square keys[kLargestKey / 16];
    Square queries[kLargestKey / 16];
    Square solution;
    Square overlaps;
    float log_decays[kChunkTokens]; // from the start of the chunk
};

struct DeltaRuleArguments {
    StepArrays step;
    States states;
    const float *in; // queries, keys and values
    const float *steps;
    const float *strengths;
    const float *decay_rates;
    const float *step_biases;
    DeltaChunk *chunks;
    uint32_t head_count;
    uint32_t key_heads;
    uint32_t key_size;
    uint32_t value_size;
    uint32_t order;
    float epsilon;
    ValueForms out;
};

// ---- Rows

constexpr uint32_t kRowThreads = 256;
constexpr uint32_t kMaxNormThreads = 1024;

struct Rotation {
    const float *angles; // [token][pair_count] of cosine and sine; null for no rotation
    uint32_t pair_count;
    uint32_t pairing;
    float scale;
};

struct RowArguments {
    StepArrays step;
    uint32_t op;
    bp_parameters parameters;
    const float *x0;
    const float *x1;
    const float *x2;
    uint32_t x0_width;
    Rotation rotation;
    ValueForms out;
};

struct EmbedArguments {
    StepArrays step;
    PackedMatrix table;
    const float *given_rows; // with BP_EMBED_BY_INPUT; otherwise null
    bool by_position;
    ValueForms out;
};

// The terms of a value that is yet to be added up: the splits of a matmul, or a token's experts.
struct Terms {
    const float *parts; // [token][count][pitch]
    uint32_t count;
    uint32_t pitch;
    const float *routes;   // with the share of each part; may be null
    const float *bias;     // may be null
    const float *residual; // likewise
    ValueForms sums;
};

// Without a gain it only changes the form.
struct NormArguments {
    const float *in;
    const float *gain;
    const float *bias;
    float bias_norm;
    float epsilon;
    bool centred;
    uint32_t size;
    uint32_t gain_stride;  // from one run to the next
    const float *residual; // may be null; see plugin::NormTail
    float factor;
    ValueForms out;
    bool is_fp8; // its operand
    Terms terms; // of the input, for normalize_sum
};

// A block of the norm that writes a large operand takes this many tokens, and a warp two slabs.
constexpr uint32_t kOperandNormTokens = 4;
constexpr uint32_t kWidestOperandNorm = 2 * kSlabColumns * kMaxNormThreads / kWarpSize;

struct AngleArguments {
    StepArrays step;
    const float *frequencies;
    const float *coordinates; // null for the positions
    const float *axes;
    uint32_t coordinate_count;
    float *angles;
    uint32_t pair_count;
};

constexpr uint32_t kLargestHadamard = 4096;

struct HadamardArguments {
    const float *in;
    const float *signs; // may be null
    float *out;
    uint32_t width;
    uint32_t size;
    bool is_inverse;
};

constexpr uint32_t kMaxTopKSlices = 64;

struct TopKSlice {
    uint64_t keys[BP_MAX_TOP_K];
    float highest;
    float total;
};

struct TopKArguments {
    const float *in;
    uint32_t width;
    uint32_t count;
    float *out;
    int32_t *choices; // may be null
    TopKSlice *slices;
    uint32_t *arrivals;
};

} // namespace backplane::cuda
