#version 460
// Flash attention on matrix units, for steps with many tokens of a sequence.
//
// A workgroup takes 64 queries that read the same cached head, 16 for each subgroup, and brings its
// split of their context through shared memory a tile at a time. Which invocation has which element
// of a matrix is the driver's secret, so the scores pass through shared memory too.
//
// A latent is too long for the registers of one subgroup. There all four have the same 16 queries,
// each with a quarter of the elements, and they add up their scores.
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require
#include "matrices.glsl"
#include "common.glsl"
#include "attention.glsl"
#include "queries.glsl"

const uint kSubgroups = kRowThreads / 32;
const uint kParts = kKind == kLatent ? kSubgroups : 1;
const uint kSteps = (kKeyOctets + 2 * kParts - 1) / (2 * kParts); // of 16 elements, in a part
const uint kValueSteps = (kOctets + 2 * kParts - 1) / (2 * kParts);
const uint kRowOctets = 2 * kSteps * kParts;
const uint kTile = kHeadSize <= 128 && kKind != kLatent ? 32 : 16; // positions
const uint kTileOctets = kTile * kRowOctets;
const uint kLoads = (kTileOctets + kRowThreads - 1) / kRowThreads;

// Both are [position][octet]. One more octet spreads the positions over the banks.
const uint kPitch = kRowOctets + 1;
shared uvec4 keys[kTile * kPitch];
shared uvec4 values[kKind == kLatent ? 1 : kTile * kPitch];

// A subgroup's pad has 32 words for each of its queries. A part's scores take the last 16.
const uint kPadPitch = 9;
const uint kScoresAt = kParts > 1 ? 4 : 0;
shared uvec4 pads[16 * kSubgroups * kPadPitch];

// The weights of a softmax may reach e to this before it starts from a higher score. That is well
// within f16, and spares most tiles the rescaling of all sums.
const float kHeadroom = 5;

uint part;
uint first_own_query;
uint pad;
uint own_row; // of the pad; two invocations share a query, each with half of a tile's positions
uint own_half;

uvec4 octets[2 * kLoads]; // the next tile's keys and then its values, on their way
LEFT_MATRIX queries[kSteps];
SUM_MATRIX weighted[kValueSteps];
float highest = kBelowAnyScore;
float total = 0; // this invocation's part

void load_queries() {
    [[unroll]] for (uint first = 0; first < kSteps; first += 4) {
        const uint element = 16 * (part * kSteps + first) + 2 * gl_SubgroupInvocationID;
        for (uint batch = 0; batch < 16; batch += 8) {
            uint pairs[8];
            [[unroll]] for (uint i = 0; i < 8; ++i) {
                const uint query = first_own_query + batch + i;
                pairs[i] = to_halves(vec2(query_element(query, element), query_element(query, element + 1)));
            }
            [[unroll]] for (uint i = 0; i < 8; ++i) {
                pads[pad + (batch + i) * kPadPitch + gl_SubgroupInvocationID / 4][gl_SubgroupInvocationID % 4] =
                    pairs[i];
            }
        }
        subgroupBarrier();
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            if (first + i < kSteps) {
                LOAD_MATRIX(queries[first + i], pads, pad + 2 * i, kPadPitch, kRowMajor);
            }
        }
        subgroupBarrier();
    }
}

// The position in a tile, and the octet, of one of an invocation's loads. They follow the cache.
uvec2 place_of(uint load, bool is_key) {
    const uint index = min(load * kRowThreads + gl_LocalInvocationID.x, kTileOctets - 1);
    return is_key && kKind != kLatent ? uvec2(index % kTile, index / kTile)
                                      : uvec2(index / kRowOctets, index % kRowOctets);
}

// Positions outside [oldest, latest] weigh nothing, and read the nearest inside.
void load_tile(uint tile_begin, uint oldest, uint latest) {
    const uint start = keys_start(run.w, head, clamp(tile_begin, oldest, latest));
    [[unroll]] for (uint i = 0; i < 2 * kLoads; ++i) {
        const uvec2 place = place_of(i % kLoads, i < kLoads);
        if (i < kLoads || kKind != kLatent) {
            const uint at = stored_position(clamp(tile_begin + place.x, oldest, latest));
            octets[i] = load_octet(kKind == kBlocks ? keys_start(run.w, head, at) : start, i < kLoads, at % kPage,
                                   min(place.y, kKeyOctets - 1));
        }
    }
}

void stage_tile() {
    [[unroll]] for (uint i = 0; i < 2 * kLoads; ++i) {
        const uvec2 place = place_of(i % kLoads, i < kLoads);
        const uvec4 halves = kIsQuantized ? pack_octet(unpack_octet(octets[i])) : octets[i];
        if (kTileOctets % kRowThreads != 0 && i % kLoads * kRowThreads + gl_LocalInvocationID.x >= kTileOctets) {
            continue;
        }
        if (i < kLoads) {
            keys[place.x * kPitch + place.y] = halves;
        } else if (kKind != kLatent) {
            values[place.x * kPitch + place.y] = halves;
        }
    }
}

void score_into_pad() {
    [[unroll]] for (uint first = 0; first < kTile; first += 16) {
        SUM_MATRIX scores = SUM_MATRIX(0.0);
        [[unroll]] for (uint step = 0; step < kSteps; ++step) {
            RIGHT_MATRIX right;
            LOAD_MATRIX(right, keys, first * kPitch + 2 * (part * kSteps + step), kPitch, kColumnMajor);
            scores = MULTIPLY_ADD(queries[step], right, scores);
        }
        STORE_MATRIX(scores, pads, pad + kScoresAt + first / 4, kPadPitch, kRowMajor);
    }
    if (kParts > 1) {
        barrier();
    } else {
        subgroupBarrier();
    }
}

// Returns four of this invocation's scores. All parts add them up in the same order.
vec4 scores_at(uint four) {
    const uint row = kParts > 1 ? own_row - pad : own_row;
    vec4 sums = vec4(0);
    [[unroll]] for (uint other = 0; other < kParts; ++other) {
        sums += uintBitsToFloat(pads[row + 16 * kPadPitch * other + kScoresAt + four]);
    }
    return sums;
}

void raise_highest(float raised) {
    const float shrink = exp(highest - raised);
    highest = raised;
    total *= shrink;
    pads[own_row + 2 * own_half] = pads[own_row + 2 * own_half + 1] = uvec4(floatBitsToUint(shrink));
    subgroupBarrier();
    SUM_MATRIX shrinks;
    LOAD_MATRIX(shrinks, pads, pad, kPadPitch, kRowMajor);
    [[unroll]] for (uint step = 0; step < kValueSteps; ++step) {
        weighted[step] = MULTIPLY_ELEMENTS(weighted[step], shrinks);
    }
    subgroupBarrier();
}

// Replaces the scores in the pad by their weights, as f16.
void update_softmax(uint tile_begin, uint oldest, uint latest) {
    const uint kFours = kTile / 8;
    vec4 scores[kFours];
    vec4 tile_highest = vec4(kBelowAnyScore);
    [[unroll]] for (uint four = 0; four < kFours; ++four) {
        scores[four] = scores_at(own_half * kFours + four);
    }
    if (args.soft_cap != 0) {
        [[unroll]] for (uint i = 0; i < 4 * kFours; ++i) {
            scores[i / 4][i % 4] = soft_cap(scores[i / 4][i % 4], args.soft_cap);
        }
    }
    if (tile_begin + kTile - 1 > latest || tile_begin < oldest) {
        [[unroll]] for (uint i = 0; i < 4 * kFours; ++i) {
            const uint at = tile_begin + own_half * kTile / 2 + i;
            if (at > latest || at < oldest) {
                scores[i / 4][i % 4] = 2 * kBelowAnyScore;
            }
        }
    }
    [[unroll]] for (uint four = 0; four < kFours; ++four) {
        tile_highest = max(tile_highest, scores[four]);
    }
    const float own_highest = max(max(tile_highest.x, tile_highest.y), max(tile_highest.z, tile_highest.w));
    subgroupBarrier();
    if (subgroupAny(own_highest > highest + kHeadroom)) {
        raise_highest(max(highest, max(own_highest, subgroupShuffleXor(own_highest, 16))));
    }

    [[unroll]] for (uint octet = 0; octet < kFours / 2; ++octet) {
        const vec4 low = exp(scores[2 * octet] - highest);
        const vec4 high = exp(scores[2 * octet + 1] - highest);
        total += dot(low + high, vec4(1));
        pads[own_row + own_half * kFours / 2 + octet] =
            uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
    }
    subgroupBarrier();
}

void add_values() {
    [[unroll]] for (uint first = 0; first < kTile; first += 16) {
        LEFT_MATRIX weights;
        LOAD_MATRIX(weights, pads, pad + first / 8, kPadPitch, kRowMajor);
        [[unroll]] for (uint step = 0; step < kValueSteps; ++step) {
            RIGHT_MATRIX right;
            if (kKind == kLatent) {
                LOAD_MATRIX(right, keys, first * kPitch + 2 * (part * kValueSteps + step), kPitch, kRowMajor);
            } else {
                LOAD_MATRIX(right, values, first * kPitch + 2 * step, kPitch, kRowMajor);
            }
            weighted[step] = MULTIPLY_ADD(weights, right, weighted[step]);
        }
    }
}

void write_queries() {
    total += subgroupShuffleXor(total, 16);
    const uint own_query = first_own_query + gl_SubgroupInvocationID % 16;
    const bool is_split = args.split_count > 1;
    const float own_factor = is_split ? 1 : normalizer(index_of(own_query), highest, total);
    if (is_split && is_real(own_query) && own_half == 0 && part == 0) {
        write_statistics(index_of(own_query), highest, total);
    }

    [[unroll]] for (uint first = 0; first < kValueSteps; first += 2) {
        subgroupBarrier();
        [[unroll]] for (uint i = 0; i < 2; ++i) {
            if (first + i < kValueSteps) {
                STORE_MATRIX(weighted[first + i], pads, pad + 4 * i, kPadPitch, kRowMajor);
            }
        }
        subgroupBarrier();
        const uint in_part = 16 * first + gl_SubgroupInvocationID;
        const uint element = 16 * part * kValueSteps + in_part;
        for (uint row = 0; row < 16; ++row) {
            const uint query = first_own_query + row;
            const float sum = subgroupShuffle(own_factor, row) *
                uintBitsToFloat(pads[pad + row * kPadPitch + gl_SubgroupInvocationID / 4][gl_SubgroupInvocationID % 4]);
            if (in_part >= 16 * kValueSteps || element >= kHeadSize || !is_real(query)) {
                continue;
            }
            if (is_split) {
                args.partials.at[partial_of(index_of(query), gl_WorkGroupID.z) + element] = sum;
            } else {
                args.results.at[index_of(query) * kHeadSize + element] = sum;
            }
        }
    }
}

// Grid: cached heads, again for every kQueries of a sequence; sequences; splits.
void main() {
    if (!find_queries()) {
        return;
    }
    part = gl_SubgroupID % kParts;
    first_own_query = 16 * (gl_SubgroupID / kParts);
    pad = 16 * gl_SubgroupID * kPadPitch;
    own_row = pad + gl_SubgroupInvocationID % 16 * kPadPitch;
    own_half = gl_SubgroupInvocationID / 16;
    const uint position = run.z + token_of(first_own_query + gl_SubgroupInvocationID % 16);
    const uint own_oldest = oldest_visible(position);
    const uint own_latest = latest_visible(position);
    const Context context = split_context(kTile);

    load_tile(context.begin, context.oldest, context.latest);
    load_queries();
    [[unroll]] for (uint step = 0; step < kValueSteps; ++step) {
        weighted[step] = SUM_MATRIX(0.0);
    }
    for (uint tile_begin = context.begin; tile_begin < context.end; tile_begin += kTile) {
        barrier();
        stage_tile();
        barrier();
        load_tile(tile_begin + kTile, context.oldest, context.latest);
        if (kKind == kCausal || kParts > 1 || is_real(first_own_query)) {
            score_into_pad();
            update_softmax(tile_begin, own_oldest, own_latest);
            add_values();
        }
    }
    if (kParts > 1) { // the results go through the pads, whose scores the other parts have read by now
        barrier();
    }
    write_queries();
}
