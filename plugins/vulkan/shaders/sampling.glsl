// What the shaders of BP_OP_SAMPLE share. Top-k, top-p and the draw are each a cut: the token at
// which a running sum of weights, in the order of rank, passes a target. Nothing is sorted.
//
//     sample_scores   turns the logits into scores, in place, and summarizes each slice of a row
//     sample_begin    merges the summaries, which is all that a greedy row needs
//     sample_weigh    makes a histogram of the weights
//     sample_collect  lists the tokens of the bin that the cut falls in
//     sample_cut      finds the cut among them
//
// The last three run once for each cut, but the draw's histogram is made together with top-p's. A row
// with a small top-k is "listed": it needs no histogram, since one list holds all that top-k can keep, and
// sample_cut makes all its cuts at once.
#include "keys.glsl"

layout(local_size_x_id = 0) in;
const uint kThreads = gl_WorkGroupSize.x;

// The numbers of shader_arguments.hpp.
const uint kScoresEach = 8;
const uint kScoreBins = 1024;
const uint kListLength = 4096;
const uint kCutTopK = 1, kCutTopP = 2, kCutDraw = 4;

const uint kSlice = kScoresEach * kThreads;

// Infinities and NaN are told by their bits, since shaders need not honour them.
const uint kMinusInfinity = 0xff800000u;
const uint kNan = 0x7fc00000u;
const uint kLowestOrder = 0x00800000u; // of a number
const uint kHighestOrder = 0xff7fffffu;

// Describes the cut that is being made.
struct Cut {
    uvec2 last;   // the tokens below this key have dropped out
    uint pending; // the bits of this cut and the later ones; 0 once the row has its choice
    float floor;  // tokens that score less count toward the sum, but are in no bin
    float top;    // the score of the first bin; the first and the last bin have no outer edge
    float scale;  // bins for each unit of score
};

// The host writes this as SamplingRow. Its arrays are given as places in `args.options`, or 0.
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Options {
    uint cuts;
    uint top_k;
    float top_p;
    float draw;
    float inverse_temperature;
    float widest_span; // of the bins
    float min_p_gap;   // how far below the best score min-p cuts
    float top_p_gap;   // how far below it top-p can cut at most
    float draw_gap;    // and the same for the draw
    uint adjustments;  // four words for each
    uint slice_starts; // the number of adjustments before each slice, and then of all
    uint mask;
    uint group_maxima; // zeros for a listed row, which become the best order of each invocation
};

struct SliceSummary {
    uvec2 best;   // the key of the best score
    uint lowest;  // the order of the lowest logit that is a number
    uint highest; // and that of the highest, which is ~0 if one is NaN
    float total;  // of exp(logit - highest)
    uint padding;
};

// The memory in which the shaders work on one row.
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Work {
    Cut cut;
    uvec2 best;
    float lowest;
    float highest;
    uvec2 target; // what is left of it after the bins above `bin`
    uint bin;
    uint list_length; // beyond kListLength, the list is incomplete
    uvec2 below_floor;
    uint has_rival; // whether a token other than the best has stayed
    uint padding;
    uvec2 bins[2 * kScoreBins]; // the second half is for the draw that follows top-p
    uvec2 list[kListLength];
    SliceSummary slices[];
};

layout(push_constant) uniform Arguments {
    Words scores;
    Words options;
    Words work;
    Words results;
    Words choices;
    uint width;
    uint work_words; // of a row
    uint span;       // the tokens of a workgroup in sample_weigh and sample_collect
} args;

const uint kOptionWords = 16; // of a row, like the next
const uint kResults = 4;

Options row_options() {
    return Options(uvec2(advanced(args.options, gl_WorkGroupID.y * kOptionWords)));
}

Work row_work() {
    return Work(uvec2(advanced(args.work, gl_WorkGroupID.y * args.work_words)));
}

Words row_scores() {
    return advanced(args.scores, gl_WorkGroupID.y * args.width);
}

uvec2 key_of_bits(uint bits, uint token) {
    return make_key(uintBitsToFloat(bits), token);
}

// Gives the keys of an invocation in the slice from `begin` on. All are loaded before any is used.
void load_keys(uint begin, out uvec2 keys[kScoresEach]) {
    Words scores = row_scores();
    [[unroll]] for (uint i = 0; i < kScoresEach; ++i) {
        const uint token = begin + i * kThreads + gl_LocalInvocationID.x;
        const uint bits = scores.at[min(token, args.width - 1)];
        keys[i] = token < args.width ? key_of_bits(bits, token) : uvec2(0);
    }
}

// ---- Weights
// They are integers of 64 bits, whose high word is x, so a sum is the same in any order. The best
// token weighs 2^39, which leaves room for the widest row.

const float kHighWordOfOne = 128;

uvec2 add(uvec2 a, uvec2 b) {
    uint carry;
    const uint low = uaddCarry(a.y, b.y, carry);
    return uvec2(a.x + b.x + carry, low);
}

uvec2 subtract(uvec2 a, uvec2 b) {
    uint borrow;
    const uint low = usubBorrow(a.y, b.y, borrow);
    return uvec2(a.x - b.x - borrow, low);
}

#define ADD_ATOMICALLY(sum, weight) \
    { \
        const uint high = weight.x + uint(atomicAdd(sum.y, weight.y) > ~weight.y); \
        if (high != 0) { \
            atomicAdd(sum.x, high); \
        } \
    }

uvec2 to_weight(float high_words) {
    return uvec2(uint(high_words), uint(fract(high_words) * 4294967296.0));
}

uint current_cut(Cut cut) {
    return cut.pending & -cut.pending;
}

// Top-k counts the tokens, which is to weigh them at an infinite temperature.
float inverse_temperature_of(Cut cut) {
    const uint current = current_cut(cut);
    return current == kCutTopK ? 0 : current == kCutTopP ? 1 : row_options().inverse_temperature;
}

uvec2 weight_of(uvec2 key, uvec2 best, float inverse_temperature) {
    precise const float exponent = (value_of(key.x) - value_of(best.x)) * inverse_temperature;
    const bool is_one = key.x == best.x || inverse_temperature == 0;
    return to_weight(kHighWordOfOne * (is_one ? 1 : exp(max(exponent, -60.0))));
}

// Returns what the running sum must exceed.
uvec2 target_of(Cut cut, uvec2 total) {
    Options options = row_options();
    const float high_words = float(total.x) + float(total.y) / 4294967296.0;
    if (current_cut(cut) == kCutTopK) {
        return uvec2((options.top_k - 1) * uint(kHighWordOfOne), 0);
    }
    if (current_cut(cut) == kCutDraw) {
        return to_weight(options.draw * high_words);
    }
    const uvec2 to_reach = to_weight(options.top_p * high_words);
    return to_reach == uvec2(0) ? to_reach : subtract(to_reach, uvec2(0, 1));
}

// ---- Cuts

// Returns kScoreBins for a token below the floor.
uint bin_of(Cut cut, uvec2 key) {
    const float score = value_of(key.x);
    precise const float place = (cut.top - score) * cut.scale;
    return score < cut.floor ? kScoreBins : place > 0 ? uint(min(place, kScoreBins - 1)) : 0;
}

bool is_in_bin(Cut cut, uvec2 key, uint bin) {
    return !is_below(key, cut.last) && bin_of(cut, key) == bin;
}

// Drops the tokens that min-p does.
void cut_unlikely(inout Cut cut, float best) {
    const uvec2 least = uvec2(order_of(best - row_options().min_p_gap), 0);
    cut.last = is_below(cut.last, least) ? least : cut.last;
}

// Lays out the bins of the first cut that is pending. They follow the logits, since one biased
// token may lie far from all the others.
void enter(inout Cut cut, float best, float lowest, float highest) {
    Options options = row_options();
    const uint current = current_cut(cut);
    if (current == kCutDraw) {
        cut_unlikely(cut, best);
    }
    cut.floor = value_of(cut.last.x);
    if (current != kCutTopK) {
        cut.floor = max(cut.floor, best - (current == kCutTopP ? options.top_p_gap : options.draw_gap));
    }
    cut.top = min(highest, best);
    const float span = min(cut.top - max(lowest, cut.floor), options.widest_span);
    cut.scale = options.group_maxima != 0 || span < 1e-30 ? 0 : kScoreBins / span;
}

// The whole workgroup hands the row on to the next shader.
void leave(Cut cut, bool clears_bins) {
    Work work = row_work();
    if (cut.pending != 0 && clears_bins) {
        for (uint bin = gl_LocalInvocationID.x; bin < 2 * kScoreBins; bin += kThreads) {
            work.bins[bin] = uvec2(0);
        }
    }
    if (gl_LocalInvocationID.x == 0) {
        work.cut = cut;
        work.bin = 0;
        work.list_length = 0;
        work.below_floor = uvec2(0);
        work.has_rival = 0;
    }
}

// Returns the bits of a logit. sample_scores keeps those that it adjusts in the place of their bias.
uint logit_of(uint token) {
    Options options = row_options();
    if (options.adjustments != 0) {
        uint low = args.options.at[options.slice_starts + token / kSlice];
        uint high = args.options.at[options.slice_starts + token / kSlice + 1];
        while (low < high) {
            const uint middle = (low + high) / 2;
            const uint found = args.options.at[options.adjustments + 4 * middle];
            if (found == token) {
                return args.options.at[options.adjustments + 4 * middle + 1];
            }
            low = found < token ? middle + 1 : low;
            high = found < token ? high : middle;
        }
    }
    return row_scores().at[token];
}

// A key of zero stands for no choice.
void choose(uvec2 key, bool had_rival) {
    if (gl_LocalInvocationID.x == 0) {
        const uint token = key == uvec2(0) ? 0 : ~key.y;
        args.choices.at[gl_WorkGroupID.y] = token;
        args.results.at[kResults * gl_WorkGroupID.y] = floatBitsToUint(float(token));
        args.results.at[kResults * gl_WorkGroupID.y + 1] = key == uvec2(0) ? kNan : logit_of(token);
        args.results.at[kResults * gl_WorkGroupID.y + 3] = floatBitsToUint(float(had_rival));
    }
}
