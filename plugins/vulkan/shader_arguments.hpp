// The push constants and fixed sizes of the files in shaders/, which say what they mean.
#pragma once

#include <cstdint>

#include "backplane/graph.h"

namespace backplane::vulkan {

using Address = uint64_t; // 0 for none

constexpr uint32_t kRowThreads = 128;

// The longest side of a grid that every device allows.
constexpr uint32_t kMostWorkgroups = 65535;

// The invocations that a large GPU runs at once.
constexpr uint64_t kResidentThreads = 128 << 10;

enum class Form : uint32_t { kFloats, kHalves, kBytes };

constexpr uint32_t kByteGroupBytes = 48; // for 32 columns

struct PrepareArguments {
    Address values;
    Address gain;
    Address bias;
    Address residual;
    Address results;
    Address next_operand;
    Address next_gain;
    Address scales;
    uint32_t size;
    uint32_t padded_size;
    float epsilon;
    uint32_t centred;
    float factor = 1;
    uint32_t gain_stride = 0;
};

struct LinearArguments {
    Address strips;
    Address bias;
    Address operand;
    Address gate_strips;
    Address gate_bias;
    Address gate_operand;
    Address residual;
    Address results;
    Address routing;
    Address next_operand; // for tiles, the scales of the piece and of its gate
    Address next_gain;
    uint32_t rows;
    uint32_t result_stride;
    uint32_t tokens;
    uint32_t group_count;
    Address expansion;
    Address gate_expansion;
    Address codebooks;
};

struct ReduceArguments {
    Address values;
    Address gain;
    Address matrix;
    Address mask;
    Address results;
    uint32_t fours;
    uint32_t rank;
    uint32_t tokens;
    float epsilon;
};

// The codebook of a type starts so many words times (type - BP_TYPE_IQ2_XXS) into their buffer.
constexpr uint32_t kCodebookWords = 2048;

enum class BlockKind : uint32_t { kTokens, kChoice, kSum, kSorted, kHead };

constexpr uint32_t kClamped = UINT32_MAX - 1; // a product's activation, beside BP_ACTIVATION_*

constexpr uint32_t kMostColumnTokens = 8;   // that share one unpacking in columns.comp
constexpr uint32_t kColumnSharedBytes = 20; // there, for each invocation and token
constexpr uint32_t kFloatParts = 4;         // there, of a group of float weights
constexpr uint32_t kTileSide = 128;
constexpr uint32_t kMostNarrowTokens = 64;  // of a workgroup of narrow_tiles.comp
constexpr uint32_t kNarrowSharedBytes = 80; // there, for each invocation

// A word for each fits in the shared memory of any device.
constexpr uint32_t kMostExperts = 2048;

struct RouteArguments {
    Address scores;
    Address factors;
    Address biases;
    Address results;
    uint32_t count;
    uint32_t shares_among_all;
};

constexpr uint32_t kBlockHeader = 2;

struct SortChoicesArguments {
    Address routing;
    Address blocks;
    uint32_t tokens;
    uint32_t count;
    uint32_t block_size;
    uint32_t block_count;
};

struct SumChoicesArguments {
    Address routing;
    Address products;
    Address residual;
    Address results;
    uint32_t count;
    uint32_t width;
};

struct EmbedArguments {
    Address strips;
    Address ids;
    Address choices;
    Address results;
    Address codebooks;
    uint32_t first_row;
    uint32_t rows;
    uint32_t columns;
    uint32_t has_floats;
};

struct Rotation {
    uint32_t pairs = 0;
    float scale = 1;
};

// Returns whether elementwise.comp computes the node.
inline bool is_elementwise(const bp_node &node) {
    switch (node.op) {
    case BP_OP_SELECT_ROWS:
    case BP_OP_SLICE:
    case BP_OP_ADD:
    case BP_OP_MULTIPLY:
    case BP_OP_SCALE:
    case BP_OP_SOFT_CAP:
    case BP_OP_ACTIVATION:
    case BP_OP_GATED_ACTIVATION:
    case BP_OP_SCALE_ROWS:
    case BP_OP_CLAMPED_GATED_ACTIVATION:
    case BP_OP_ROPE:
    case BP_OP_POOL_ROWS:
    case BP_OP_CLAMP:
    case BP_OP_MIX_STREAMS:
    case BP_OP_SPREAD_STREAMS:
        return true;
    }
    return false;
}

struct ElementwiseArguments {
    Address x0;
    Address x1;
    Address x2;
    Address results;
    Address selected;
    Address angles;
    Address next_operand;
    Address next_gain;
    uint32_t op;
    uint32_t parameter;
    uint32_t second_parameter;
    uint32_t x0_width;
    uint32_t x1_width;
    uint32_t width;
    Rotation rotation;
};

struct HadamardArguments {
    Address values;
    Address signs_before;
    Address signs_after;
    Address results;
    uint32_t width;
};

enum class AttentionKind : uint32_t { kCausal, kAhead, kBlocks, kEncoder, kLatent };

// The most queries of a workgroup of attend.comp, and the most tokens of a run: consecutive ones of
// one sequence.
constexpr uint32_t kMostQueries = 8;

// Of attend_tiles.comp. A larger head leaves no registers for its sums.
constexpr uint32_t kTileQueries = 64;
constexpr uint32_t kLatentTileQueries = 16;
constexpr uint32_t kLargestTileHead = 256;

// Of attend_single.comp: the positions of a split, and shared memory for each invocation.
constexpr uint32_t kSingleSpan = 256;
constexpr uint32_t kSingleSharedBytes = 48;

// Contexts are split while that gives no more workgroups than this.
constexpr uint32_t kMostSplitWorkgroups = 1024;
constexpr uint32_t kMostSplits = 64;

struct AttentionArguments {
    Address runs;
    Address page_table;
    Address queries;
    Address keys;
    Address values;
    Address query_angles;
    Address key_angles;
    Address sinks;
    Address cache;
    Address partials;
    Address results;
    Address next_operand;
    Address extra;
    uint32_t split_count;
    uint32_t window;
    float scale;
    float soft_cap;
    float query_rope_scale;
    float key_rope_scale;
};

constexpr uint32_t kSlideTokens = 8;

struct ConvolutionArguments {
    Address sequences;
    Address page_table;
    Address values;
    Address taps;
    Address biases;
    Address states;
    Address results;
    uint32_t channels;
    uint32_t activation;
    uint32_t longest_history;
};

constexpr uint32_t kDeltaColumns = 32;
constexpr uint32_t kDeltaTokens = 8;
constexpr uint32_t kLargestDeltaKey = 256; // a quarter of it takes registers

struct DeltaRuleArguments {
    Address sequences;
    Address page_table;
    Address inputs;
    Address steps;
    Address strengths;
    Address decay_rates;
    Address step_biases;
    Address states;
    Address results;
    uint32_t key_heads;
    uint32_t value_size;
    uint32_t order;
    float epsilon;
    uint32_t longest_history;
};

constexpr uint32_t kScanRows = 16;

struct ScanArguments {
    Address sequences;
    Address page_table;
    Address inputs;
    Address steps;
    Address decay_rates;
    Address step_biases;
    Address skips;
    Address states;
    Address results;
    uint32_t groups;
    uint32_t head_size;
    float least_step;
    uint32_t longest_history;
};

constexpr uint32_t kMostTopKSlices = 128;

struct TopKArguments {
    Address values;
    Address lists;
    Address results;
    Address choices;
    uint32_t width;
    uint32_t count;
    uint32_t slice_count;
};

constexpr uint32_t kScoresEach = 8; // for each invocation in a slice of a row that is sampled
constexpr uint32_t kScoreBins = 1024;
constexpr uint32_t kListLength = 4096;
constexpr uint32_t kCutTopK = 1, kCutTopP = 2, kCutDraw = 4;

// These are the sizes of `Work` without its summaries, and of each of those.
constexpr uint32_t kSampleWorkBytes = 72 + 8 * (2 * kScoreBins + kListLength);
constexpr uint32_t kSliceSummaryBytes = 24;

struct SamplingRow {
    uint32_t cuts;
    uint32_t top_k;
    float top_p;
    float draw;
    float inverse_temperature;
    float widest_span;
    float min_p_gap;
    float top_p_gap;
    float draw_gap;
    uint32_t adjustments;
    uint32_t slice_starts;
    uint32_t mask;
    uint32_t group_maxima;
    uint32_t padding[3];
};

struct SampleArguments {
    Address scores;
    Address options;
    Address work;
    Address results;
    Address choices;
    uint32_t width;
    uint32_t work_words;
    uint32_t span;
};

} // namespace backplane::vulkan
