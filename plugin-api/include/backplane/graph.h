/* What a device is asked to compute: a graph, compiled once, and the steps that run through it.
 *
 * Every operation is defined here, and nowhere else. The rules for growth are in plugin.h.
 */
#ifndef BACKPLANE_GRAPH_H
#define BACKPLANE_GRAPH_H

#include <stddef.h>
#include <stdint.h>

#include "backplane/blocks.h"

/* In a slot for a value, a weight or a cache: there is none. */
#define BP_NONE UINT32_MAX

/* ---- Values ------------------------------------------------------------------------------- */

/* How many rows a value has in a step. */
enum {
    BP_ROWS_TOKENS = 0,   /* bp_step.token_count */
    BP_ROWS_SELECTED = 1, /* bp_step.selected_count, which may be 0 */
};

/* A matrix of `width` columns, written once: by a node, or by the host if it is an input. Inputs
 * and outputs are row-major f32 without padding. The form of all others is up to the plugin, and
 * they need not exist at all. */
typedef struct bp_value {
    uint32_t rows; /* BP_ROWS_* */
    uint32_t width;
} bp_value;

/* ---- Weights and caches ------------------------------------------------------------------- */

enum {
    /* Leave the bytes in their mapping if possible: a copy would not fit in memory. A hint. */
    BP_WEIGHT_KEEP_IN_PLACE = 1 << 0,

    /* The matrix has BP_TYPE_FP8_128 or BP_TYPE_FP8_32, and was made for activations of FP8. Its
     * products may round each row of activations to bp_e4m3, under one scale or more, and have
     * BP_TOLERANCE_FP8_MATMUL. Since 1.1, like the next. */
    BP_WEIGHT_FP8_ACTIVATIONS = 1 << 2,

    /* All the blocks of a row have the same f32 scale. */
    BP_WEIGHT_ROW_SCALES = 1 << 3,
};

/* `depth` matrices of `rows` rows of `columns` elements, in the block layout of `type`. A vector
 * has one row and is always BP_TYPE_F32. `columns` is a multiple of the type's block length. */
typedef struct bp_weight_info {
    bp_type type;
    uint32_t columns;
    uint32_t rows;
    uint32_t depth; /* the number of experts or heads; 1 for all other weights */
    uint32_t hints; /* BP_WEIGHT_*; unknown ones may be ignored */
} bp_weight_info;

/* Positions in one page of a cache. All devices agree on it, so they can share page tables. */
#define BP_PAGE_TOKENS 64

enum {
    /* A key and a value for each head at each position. With BP_TYPE_Q8_0, each 32 elements of a
     * head, and the fewer at its end, may be kept as 8 bits and a scale. */
    BP_CACHE_ATTENTION = 0,

    /* A page is the whole state of one sequence: head_count * head_size elements, however long the
     * sequence is. The first entry of the sequence's page table names it. The state counts as zero
     * before position 0, and a step that begins later continues where the page was left. Only one
     * node names such a cache.
     *
     * With BP_STATE_HISTORY on that node, the host can take a draft back. A sequence with n tokens
     * in a step asks for its history if 2 <= n <= min(BP_MAX_HISTORY + 1, page_stride), and the
     * second entry of its page table is not BP_NONE. For 1 <= i < n, the page that entry i names
     * then gets the state as it was before the last i of those tokens. */
    BP_CACHE_STATE = 1,

    /* One row of head_size elements at each position, which all query heads share. The head_count
     * is 1, and the type is BP_TYPE_F16. Only one node names such a cache. */
    BP_CACHE_LATENT = 2,
};

/* The memory of one layer. Its layout is up to the plugin, and a new page holds nothing useful. */
typedef struct bp_cache_info {
    uint32_t kind; /* BP_CACHE_* */
    bp_type type;  /* of the stored elements */
    uint32_t head_count;
    uint32_t head_size;
    uint32_t page_count;
    uint32_t page_table; /* which of a step's page tables addresses it */
} bp_cache_info;

/* ---- Operations --------------------------------------------------------------------------- */

/* Below, y is one row of the output, x0, x1, ... are the same row of the inputs, and w0, w1, ...
 * are the weights. Slots that an operation does not name hold BP_NONE. */
enum {
    /* y = row `token` of w0; with BP_EMBED_BY_POSITION, row `position`; and with
     * BP_EMBED_BY_INPUT, row x0[0]. The host keeps all three in range. */
    BP_OP_EMBED = 1,

    /* Row r of the output is row bp_step.selected[r] of x0. */
    BP_OP_SELECT_ROWS = 2,

    /* y[i] = x0[slice.offset + i] */
    BP_OP_SLICE = 3,

    /* y = x0 + x1 */
    BP_OP_ADD = 4,

    /* y = x0 * x1, element by element */
    BP_OP_MULTIPLY = 5,

    /* y = x0 * scale.factor */
    BP_OP_SCALE = 6,

    /* y = soft_cap.limit * tanh(x0 / soft_cap.limit) */
    BP_OP_SOFT_CAP = 7,

    /* Each run x of w0.columns elements (the row, or one head of it) becomes
     * x / sqrt(mean(x^2) + norm.epsilon) * w0. With BP_NORM_BY_GROUPS, w0 is as wide as the row,
     * and the runs have norm.group_size elements, each with its own part of w0. */
    BP_OP_RMS_NORM = 8,

    /* Each run x of w0.columns elements becomes
     * (x - mean(x)) / sqrt(variance(x) + norm.epsilon) * w0 + w1. The bias w1 is optional, and the
     * variance is the population's. */
    BP_OP_LAYER_NORM = 9,

    /* y[r] = dot(row r of w0, x0) + w1[r]. The bias w1 is optional. */
    BP_OP_MATMUL = 10,

    /* y = f(x0), with f = activation.function */
    BP_OP_ACTIVATION = 11,

    /* y = f(x0) * x1, with f = activation.function */
    BP_OP_GATED_ACTIVATION = 12,

    /* In each head of rope.head_size elements, pair i < w0.columns, (a, b), is turned by the angle
     * t = position * w0[i], rounded to f32, into
     * rope.scale * (a cos t - b sin t, a sin t + b cos t). Elements in no pair are copied.
     *
     * With BP_ROPE_BY_COORDINATES, x1 has up to 4 columns of whole numbers, and x1[w1[i]] takes the
     * place of the position in pair i. So a patch of an image has a row and a column. */
    BP_OP_ROPE = 13,

    /* Causal attention. x0 holds the query heads, and x1 and x2 the cache's head_count key and
     * value heads. First the keys and values of all tokens of the step are stored in the cache;
     * where x1 and x2 are BP_NONE, an earlier node has done that. Then query head h of a token at
     * position p reads cache head h / (query heads / head_count) of its sequence:
     *
     *     score[j] = attention.scale * dot(query, key[j])   for j <= p and p - j < window
     *     score[j] = soft_cap * tanh(score[j] / soft_cap)
     *     y        = sum over j of softmax(score)[j] * value[j]
     *
     * A window or soft_cap of 0 means none. The optional w0 holds a sink for each query head: one
     * more score in the softmax, not scaled or capped, whose value is zero.
     *
     * With BP_ATTENTION_AHEAD, x3 has one column, and j <= p + x3[0]. The host keeps those
     * positions within the step, and p + x3[0] never falls along a sequence. So the tokens of an
     * image see each other.
     *
     * With BP_ATTENTION_BY_BLOCKS, x3 is a list as BP_OP_CHOOSE_BLOCKS writes it, for blocks of
     * attention.block_size positions. Then j lies in a listed block, or after the last block that
     * is complete at p. Such a node has no window, soft cap or sinks, and no other flag. */
    BP_OP_ATTENTION = 14,

    /* With k = top_k.count <= min(x0's width, BP_MAX_TOP_K), y has 2k + 1 elements: the indices of
     * the k largest of x0, best first and the lower index first among equals; then those k
     * elements; then log(sum(exp(x0))). Indices are exact, as x0 is at most 2^24 wide. */
    BP_OP_TOP_K = 15,

    /* y = x0 * x1[0], where x1 has one column. */
    BP_OP_SCALE_ROWS = 16,

    /* With g = min(x0, clamped.limit), and u = x1 held between -clamped.limit and clamped.limit,
     * y = g * sigmoid(clamped.slope * g) * (u + 1). */
    BP_OP_CLAMPED_GATED_ACTIVATION = 17,

    /* x0 has a score for each expert. With k = top_k.count, y has 2k elements: the indices of k
     * experts, as BP_OP_TOP_K chooses them, and then their shares. The shares are the softmax of
     * those k scores or, with BP_SHARES_AMONG_ALL, their part of the softmax of all. The optional
     * w0 has a factor for each expert's share. Indices are in range and distinct even where scores
     * are not numbers.
     *
     * With BP_ROUTE_BY_SIGMOID, an expert's weight is sigmoid(x0) and not the softmax. Experts are
     * ranked by that weight plus the optional bias w1. A share is the weight over the sum of the k
     * chosen ones or, with BP_SHARES_AMONG_ALL, the weight itself.
     *
     * With BP_ROUTE_BY_GROUPS, the experts are routing.group_count equal runs, and the choice is
     * among those of the best routing.chosen_groups, the lower first among equals. A group counts
     * as the sum of the two best ranks in it with BP_ROUTE_BY_SIGMOID, and as its best without. */
    BP_OP_ROUTE_EXPERTS = 18,

    /* x1 is a routing, as BP_OP_ROUTE_EXPERTS writes it, to experts e[0], ..., e[k - 1]. y has k
     * runs of w0.rows elements, and run j is (matrix e[j] of w0) x0 + (row e[j] of w1). The biases
     * w1 are optional, and BP_TYPE_F32. */
    BP_OP_EXPERT_MATMUL = 19,

    /* Likewise, but x0 has k runs of w0.columns elements, and the results are added up:
     * y = sum over j of share[j] * ((matrix e[j] of w0) (run j of x0) + (row e[j] of w1)). */
    BP_OP_EXPERT_SUM = 20,

    /* Each channel c is convolved over the positions of its sequence. w0 is BP_TYPE_F32, with a row
     * of n taps for each channel, and 2 <= n <= BP_MAX_TAPS. At position p,
     *
     *     y[c] = f(sum over t < n of w0[c][t] * (x0[c] at position p - (n - 1) + t))
     *
     * with f = activation.function, or none if that is BP_NONE. The cache is a state of the last
     * n - 1 rows of x0 (head_count), each of head_size channels.
     *
     * With BP_CONVOLUTION_BIASED, w1[c] joins the sum. With BP_CONVOLUTION_DILATED, the taps are
     * d = convolution.dilation positions apart, and the state has (n - 1) * d rows, at most 32. */
    BP_OP_CAUSAL_CONVOLUTION = 21,

    /* The gated delta rule (Yang, Kautz and Hatamizadeh, 2024). The cache is a state with a matrix
     * S of delta.key_size rows for each of its heads; the head_size is the number of S's elements,
     * and a value is as long as a row of S. x0 holds delta.key_heads queries, as many keys, and
     * then a value for each of the cache's heads. x1, x2, w0 and w1 have one element for each of
     * those heads, and w0 is not positive. For head h, with the query and key that delta.order
     * gives it, and unit(x) = x / sqrt(sum(x^2) + delta.epsilon), each token in turn does:
     *
     *     k = unit(key)
     *     S = S * exp(w0[h] * log(1 + exp(x1[h] + w1[h])))
     *     S = S + outer(k, sigmoid(x2[h]) * (value - k S))
     *     y = unit(query) S / sqrt(delta.key_size)
     */
    BP_OP_GATED_DELTA_RULE = 22,

    /* Chooses a token from the logits x0, which have BP_ROWS_SELECTED and at most 2^24 columns. The
     * node is the last of its graph, and bp_plugin.sample brings a bp_sampling s for each row.
     *
     *  1. z is x0 after s.adjustments. Tokens outside s.mask, or whose z is -infinity, drop out.
     *  2. The others are ranked by z, best first and the lower index first among equals. The best
     *     always stays, and is chosen at once if s.temperature is 0.
     *  3. The first s.top_k stay, or all if that is 0.
     *  4. If s.top_p < 1, the fewest stay whose sum of exp(z) reaches s.top_p of the sum after 3.
     *  5. Those stay whose z is at least the best z + log(s.min_p).
     *  6. The choice is the first of them at which the running sum of exp(z / s.temperature)
     *     exceeds s.draw times the whole sum.
     *
     * y has 4 elements: the choice; its element of x0; log(sum(exp(x0))); and 1 if step 6 had
     * several tokens to draw from, or else 0. If no token is left after 1, or x0 holds a NaN, the
     * choice is any index in range, the second element is NaN, and the others may be anything. */
    BP_OP_SAMPLE = 23,

    /* Attention both ways, without a cache. x0 holds the query heads, and x1 and x2 the key and
     * value heads, all of encoder.head_size elements, which is a multiple of 4. Query heads share
     * the others as in BP_OP_ATTENTION. A token at position p sees the tokens j of its sequence in
     * this step with |p - j| < encoder.window, or all of them if that is 0:
     *
     *     y = sum over j of softmax(encoder.scale * dot(query, key))[j] * value[j]
     *
     * Keys and values have the range of f16. */
    BP_OP_ENCODER_ATTENTION = 24,

    /* Row r of the output is made of the pool.count rows of x0 from bp_step.selected[r] on, which
     * the host keeps within one sequence. BP_POOL_JOIN sets them side by side. BP_POOL_MEAN takes
     * their mean, and with a count of 0 that of all rows up to the sequence's last in this step. */
    BP_OP_POOL_ROWS = 25,

    /* y = x0, held between clamp.low and clamp.high */
    BP_OP_CLAMP = 26,

    /* Each run of n = hadamard.size elements, a power of two from 2 to 4096, is multiplied by the
     * matrix H[i][j] = (-1)^popcount(i & j) / sqrt(n). The optional w0 is as wide as the row, and
     * multiplies it element by element: before H or, with BP_HADAMARD_INVERSE, after it. */
    BP_OP_HADAMARD = 27,

    /* x0 has a run of w0.columns elements, a multiple of 8, for each of the w0.depth heads. Run h
     * of y is (matrix h of w0) (run h of x0). w0 is BP_TYPE_F16. */
    BP_OP_HEAD_MATMUL = 28,

    /* Multi-head latent attention (DeepSeek-AI, 2024), in the form that never expands the cache.
     * First x1, the latent, and then x3, the rotated key, are stored as one row of a latent cache.
     * For each head, x0 has a query as wide as x1, and x2 one as wide as x3. Both widths are
     * multiples of 16, and x1 has at most 512 columns and x3 at most 64. At position p,
     *
     *     score[j] = attention.scale * (dot(query of x0, latent[j]) + dot(query of x2, key[j]))
     *     y        = sum over j <= p of softmax(score)[j] * latent[j]
     */
    BP_OP_LATENT_ATTENTION = 29,

    /* The selective scan of Mamba-2 (Dao and Gu, 2024). The cache is a state with a matrix S for
     * each of its heads. S has scan.state_size columns, a multiple of 4 up to 256, and the
     * head_size is the number of its elements. x0 holds for each head an input x with an element
     * for each row of S, then scan.groups vectors B, and as many C, each as long as a row of S.
     * Head h takes those of group h / (head_count / scan.groups). x1, w0, w1 and w2 have one
     * element for each head, and w0 is not positive. Each token in turn does:
     *
     *     step = max(log(1 + exp(x1[h] + w1[h])), scan.least_step)
     *     S    = S * exp(w0[h] * step) + outer(x * step, B)
     *     y    = S C + w2[h] * x
     */
    BP_OP_SELECTIVE_SCAN = 30,

    /* The indexer of sparse attention. Block b is the blocks.size positions from b * blocks.size
     * on, where the size is a power of two up to BP_PAGE_TOKENS. Its key is x1 of its last
     * position, which is first stored in a latent cache. x0 holds query heads as wide as x1, a
     * multiple of 16. A block that is complete at a token's position scores the sum over the heads
     * of max(0, dot(query, key)). y has blocks.count elements: the numbers of the best blocks in
     * rising order, the lower first among equals, and then -1 if there are too few. */
    BP_OP_CHOOSE_BLOCKS = 31,

    /* x0 and x1 are each a row of several streams as wide as y, and y is the mean over the streams
     * of x0 * x1. */
    BP_OP_MIX_STREAMS = 32,

    /* y has a stream as wide as x0 for each column of x1. Stream j is x0 * x1[j], plus stream j of
     * the optional x2. */
    BP_OP_SPREAD_STREAMS = 33,
};

#define BP_MAX_TOP_K 64
#define BP_MAX_TAPS 8
#define BP_MAX_HISTORY 7

/* bp_node.flags. A plugin must decline a node that has a flag it does not know. */
enum {
    BP_EMBED_BY_POSITION = 1 << 0,
    BP_SHARES_AMONG_ALL = 1 << 1,
    BP_NORM_BY_GROUPS = 1 << 2,
    BP_ROPE_BY_COORDINATES = 1 << 3,
    BP_ATTENTION_AHEAD = 1 << 4,
    BP_ATTENTION_BY_BLOCKS = 1 << 5,
    BP_ROUTE_BY_SIGMOID = 1 << 6,
    BP_ROUTE_BY_GROUPS = 1 << 7,
    BP_CONVOLUTION_BIASED = 1 << 8,
    BP_CONVOLUTION_DILATED = 1 << 9,
    BP_HADAMARD_INVERSE = 1 << 10,
    BP_EMBED_BY_INPUT = 1 << 11,
    BP_STATE_HISTORY = 1 << 12,
};

enum {
    BP_ACTIVATION_SILU = 0,      /* x * sigmoid(x) */
    BP_ACTIVATION_GELU_TANH = 1, /* x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 x^3))) */
    BP_ACTIVATION_SIGMOID = 2,   /* 1 / (1 + exp(-x)) */

    BP_ACTIVATION_GELU = 3,         /* x/2 * (1 + erf(x / sqrt(2))) */
    BP_ACTIVATION_SQUARED_RELU = 4, /* max(x, 0)^2 */
    BP_ACTIVATION_SIGMOID_ROOT = 5, /* sigmoid(sign(x) * sqrt(|x|)) */
};

enum {
    BP_POOL_MEAN = 0,
    BP_POOL_JOIN = 1,
};

enum {
    BP_ROPE_ADJACENT = 0, /* pair i is elements 2i and 2i + 1 */
    BP_ROPE_HALVES = 1,   /* pair i is elements i and i + w0.columns */
};

/* Which query and key head h of a delta rule takes. */
enum {
    BP_HEADS_GROUPED = 0, /* number h / (head_count / key_heads) */
    BP_HEADS_TILED = 1,   /* number h % key_heads */
};

/* How far a result may lie from the definition: the root mean square of a row's error, over that
 * of the exact row. They allow activations of 8 bits (in blocks of 32) beside quantized weights,
 * and of 16 bits beside float weights, in attention of any kind and in the delta rule, whose
 * tolerance is also the scan's. The products of experts and heads count as matmuls, and an indexer
 * may take a block whose score is within attention's tolerance of a chosen one. They hold for
 * activations and weights of any size, so a plugin that rounds those to f16 must scale them first.
 * Only an attention cache has a range, which is that of f16. */
#define BP_TOLERANCE_ELEMENTWISE 1e-4
#define BP_TOLERANCE_ROPE 1e-3
#define BP_TOLERANCE_ATTENTION 5e-3
#define BP_TOLERANCE_DELTA_RULE 5e-3
#define BP_TOLERANCE_FLOAT_MATMUL 5e-3
#define BP_TOLERANCE_QUANTIZED_MATMUL 2e-2
#define BP_TOLERANCE_FP8_MATMUL 6e-2          /* with BP_WEIGHT_FP8_ACTIVATIONS */
#define BP_TOLERANCE_QUANTIZED_ATTENTION 2e-2 /* with a cache of BP_TYPE_Q8_0 */

/* A sampled token is right if some top_p and draw within this distance of the row's would give it,
 * with each z off by at most its rounding to f32. */
#define BP_TOLERANCE_SAMPLE 1e-4

#define BP_MAX_NODE_INPUTS 6
#define BP_MAX_NODE_WEIGHTS 4

/* The member in force is the one that the operation's definition names. The rest is zero. */
typedef union bp_parameters {
    uint32_t words[8];
    struct {
        uint32_t offset;
    } slice;
    struct {
        float factor;
    } scale;
    struct {
        float limit;
    } soft_cap;
    struct {
        float epsilon;
        uint32_t group_size;
    } norm;
    struct {
        uint32_t function; /* BP_ACTIVATION_* */
    } activation;
    struct {
        uint32_t head_size;
        uint32_t pairing; /* BP_ROPE_* */
        float scale;
    } rope;
    struct {
        float scale;
        float soft_cap;
        uint32_t window;
        uint32_t block_size;
    } attention;
    struct {
        uint32_t count;
    } top_k;
    struct {
        float limit;
        float slope;
    } clamped;
    struct {
        uint32_t key_heads;
        uint32_t key_size;
        uint32_t order; /* BP_HEADS_* */
        float epsilon;
    } delta;
    struct {
        uint32_t count; /* the same word as top_k.count */
        uint32_t group_count;
        uint32_t chosen_groups;
    } routing;
    struct {
        uint32_t function; /* the same word as activation.function */
        uint32_t dilation;
    } convolution;
    struct {
        float scale;
        uint32_t head_size;
        uint32_t window;
    } encoder;
    struct {
        uint32_t kind; /* BP_POOL_* */
        uint32_t count;
    } pool;
    struct {
        float low;
        float high;
    } clamp;
    struct {
        uint32_t size;
    } hadamard;
    struct {
        uint32_t groups;
        uint32_t state_size;
        float least_step;
    } scan;
    struct {
        uint32_t size;
        uint32_t count;
    } blocks;
} bp_parameters;

typedef struct bp_node {
    uint32_t op;                           /* BP_OP_* */
    uint32_t flags;                        /* must be understood */
    uint32_t output;                       /* index into bp_graph.values */
    uint32_t inputs[BP_MAX_NODE_INPUTS];   /* indices into bp_graph.values */
    uint32_t weights[BP_MAX_NODE_WEIGHTS]; /* indices into bp_graph.weights */
    uint32_t cache;                        /* index into bp_graph.caches */
    bp_parameters parameters;
} bp_node;

/* ---- Graphs ------------------------------------------------------------------------------- */

/* An array whose elements may grow in a later version. Element i starts at byte i * stride. */
typedef struct bp_array {
    const void *data;
    uint32_t count;
    uint32_t stride;
} bp_array;

/* A forward pass, or a part of one. The host has checked that its shapes agree. The parts of one
 * model share their tables of values, weights and caches, so a table can hold entries that no node
 * of this graph names. */
typedef struct bp_graph {
    uint32_t struct_size;

    /* No step exceeds these, so that a plugin can fix its scratch memory when it compiles. */
    uint32_t max_tokens;
    uint32_t max_selected;
    uint32_t max_sequences;
    uint32_t max_pages; /* of one sequence */
    uint32_t page_table_count;

    bp_array nodes;   /* bp_node, each after those that it reads from */
    bp_array values;  /* bp_value */
    bp_array weights; /* bp_weight_info */
    bp_array caches;  /* bp_cache_info */
    bp_array inputs;  /* uint32_t: the values that the host supplies */
    bp_array outputs; /* uint32_t: the values that the host may ask for; none is an input */
} bp_graph;

/* ---- Steps -------------------------------------------------------------------------------- */

/* In bp_step.tokens: the choice in row `row` of the graph's BP_OP_SAMPLE node or, if it has none,
 * the best index in that row of its last BP_OP_TOP_K node, as the previous step of the same program
 * computed it. The host can so queue a step before it has read the last one. The macro is its own
 * inverse. No other token is negative, so a graph with neither node never gets one that is. */
#define BP_PREVIOUS_CHOICE(row) (-1 - (int32_t)(row))

/* One pass of some tokens through a program: prefill, decode, or both for different sequences.
 * The tokens of a sequence are adjacent and have consecutive positions, and sequences come in the
 * order of their numbers. */
typedef struct bp_step {
    uint32_t struct_size;
    uint32_t token_count;    /* at least 1 */
    uint32_t sequence_count; /* each has at least one token */
    uint32_t selected_count;
    uint32_t page_stride; /* at most max_pages, and enough for every position of this step */

    /* Borrowed until submit returns. Any array or matrix of a step may be NULL if it is empty. */
    const int32_t *tokens;     /* [token_count] */
    const uint32_t *positions; /* [token_count], index of each token in its sequence */
    const uint32_t *sequences; /* [token_count], from 0 to sequence_count - 1 */
    const uint32_t *selected;  /* [selected_count], indices of tokens, in any order */

    /* [page_table_count][sequence_count][page_stride]. Position p lies in slot p % BP_PAGE_TOKENS
     * of the page that entry p / BP_PAGE_TOKENS names. Entries that no token of the step can see
     * may hold anything. Sequences may share pages that the step does not write. */
    const uint32_t *page_tables;

    /* One matrix for each of bp_graph.inputs, also borrowed only until submit returns. */
    const float *const *inputs;

    /* For each of bp_graph.outputs, how many of its first rows are wanted, and where. So a step
     * can ask for the full logits of some rows or none, and the top k of all. The matrices (not
     * these two arrays) stay valid until the step's wait returns. */
    const uint32_t *output_rows;
    float *const *outputs;
} bp_step;

/* A change to one logit x. With v = x + bias, it becomes
 * (v > 0 ? v / repeat_penalty : v * repeat_penalty) - penalty. */
typedef struct bp_adjustment {
    uint32_t token;
    float bias;           /* -infinity bans the token */
    float repeat_penalty; /* above 0 */
    float penalty;
} bp_adjustment;

/* How BP_OP_SAMPLE chooses in one row. */
typedef struct bp_sampling {
    float temperature; /* at least 0 */
    uint32_t top_k;
    float top_p; /* from 0 to 1 */
    float min_p; /* from 0 to 1 */
    float draw;  /* a random number that is at least 0 and below 1 */

    uint32_t adjustment_count;
    const bp_adjustment *adjustments; /* by rising token, and none twice; may be NULL if none */

    /* Token t may be chosen if bit t % 32 of word t / 32 is set. NULL allows all. */
    const uint32_t *mask;
} bp_sampling;

#endif
