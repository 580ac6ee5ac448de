#version 460
// Flash attention. A workgroup takes a few queries that read the same cached head, and goes through
// its split of their context a tile of 128 positions at a time.
#include "common.glsl"
#include "attention.glsl"
#include "byte_groups.glsl"
#include "queries.glsl"

const uint kTile = kRowThreads;
const uint kQuads = kQueries / 4;     // queries go four to a vector
const uint kTeams = kTile / kOctets;  // each sums the values of every kTeams-th position
const uint kInFlight = 4;             // loads; more make code that takes longer to fetch than they save
const uint kSegments = kTile / 16;

shared vec4 queries[8 * kKeyOctets * kQuads]; // [element][quad]; in the end the results, as [query][element]
shared vec4 by_position[2 * kTile];          // [quad][position]: scores, weights, and last of all sums
shared vec4 by_segment[kQuads * kSegments];

// The state of the softmax. Every invocation has the same `highest`.
vec4 highest[kQuads];
vec4 totals[kQuads];
vec4 weighted[2 * kQueries];

void load_queries() {
    for (uint element = gl_LocalInvocationID.x; element < 8 * kKeyOctets; element += kTile) {
        [[unroll]] for (uint quad = 0; quad < kQuads; ++quad) {
            vec4 four;
            [[unroll]] for (uint i = 0; i < 4; ++i) {
                four[i] = query_element(4 * quad + i, element);
            }
            queries[element * kQuads + quad] = four;
        }
    }
}

// Combines by_position over the tile, for every invocation.
void reduce_tile(bool take_highest, out vec4 results[kQuads]) {
    barrier();
    const uint thread = gl_LocalInvocationID.x;
    if (thread < kQuads * kSegments) {
        const uint first = thread / kSegments * kTile + thread % kSegments;
        vec4 result = by_position[first];
        [[unroll]] for (uint i = kSegments; i < kTile; i += kSegments) {
            result = take_highest ? max(result, by_position[first + i]) : result + by_position[first + i];
        }
        by_segment[thread] = result;
    }
    barrier();
    [[unroll]] for (uint quad = 0; quad < kQuads; ++quad) {
        results[quad] = by_segment[quad * kSegments];
        [[unroll]] for (uint i = 1; i < kSegments; ++i) {
            const vec4 next = by_segment[quad * kSegments + i];
            results[quad] = take_highest ? max(results[quad], next) : results[quad] + next;
        }
    }
}

// `at` is a position that some query sees, and is read even by invocations that have none.
void score(uint at, bool is_inside, out vec4 scores[kQuads]) {
    [[unroll]] for (uint quad = 0; quad < kQuads; ++quad) {
        scores[quad] = vec4(0);
    }
    const uint stored = stored_position(at);
    const uint start = keys_start(run.w, head, stored);
    [[dont_unroll]] for (uint batch = 0; batch < kKeyOctets; batch += kInFlight) {
        uvec4 keys[kInFlight];
        [[unroll]] for (uint i = 0; i < kInFlight; ++i) {
            keys[i] = load_octet(start, true, stored % kPage, min(batch + i, kKeyOctets - 1));
        }
        [[unroll]] for (uint octet = 0; octet < kInFlight; ++octet) {
            if (kKeyOctets % kInFlight == 0 || batch + octet < kKeyOctets) {
                const mat2x4 key = unpack_octet(keys[octet]);
                [[unroll]] for (uint i = 0; i < 8; ++i) {
                    [[unroll]] for (uint quad = 0; quad < kQuads; ++quad) {
                        scores[quad] += key[i / 4][i % 4] * queries[(8 * (batch + octet) + i) * kQuads + quad];
                    }
                }
            }
        }
    }
    [[unroll]] for (uint query = 0; query < kQueries; ++query) {
        const uint position = run.z + token_of(query);
        const float raw = scores[query / 4][query % 4];
        const bool is_seen = is_inside && at <= latest_visible(position) && at >= oldest_visible(position);
        scores[query / 4][query % 4] =
            !is_seen ? 2 * kBelowAnyScore : args.soft_cap != 0 ? soft_cap(raw, args.soft_cap) : raw;
    }
}

// Leaves the tile's weights in by_position.
void update_softmax(vec4 scores[kQuads]) {
    const uint thread = gl_LocalInvocationID.x;
    [[unroll]] for (uint quad = 0; quad < kQuads; ++quad) {
        by_position[quad * kTile + thread] = scores[quad];
    }
    vec4 tile_highest[kQuads];
    reduce_tile(true, tile_highest);
    [[unroll]] for (uint quad = 0; quad < kQuads; ++quad) {
        const vec4 raised = max(highest[quad], tile_highest[quad]);
        const vec4 shrink = exp(highest[quad] - raised);
        const vec4 weights = exp(scores[quad] - raised);
        highest[quad] = raised;
        totals[quad] = totals[quad] * shrink + weights;
        by_position[quad * kTile + thread] = weights;
        [[unroll]] for (uint i = 0; i < 8; ++i) {
            weighted[8 * quad + i] *= shrink[i / 2];
        }
    }
    barrier();
}

// Positions outside [oldest, latest] weigh nothing, and read the nearest one inside.
void add_values(uint tile_begin, uint oldest, uint latest) {
    const uint team = gl_LocalInvocationID.x / kOctets;
    const uint octet = gl_LocalInvocationID.x % kOctets;
    const uint count = team < kTeams ? min(kTile, latest + 1 - tile_begin) : 0;
    const uvec2 pages = uvec2(keys_start(run.w, head, clamp(tile_begin, oldest, latest)),
                              keys_start(run.w, head, clamp(tile_begin + kPage, oldest, latest)));
    [[dont_unroll]] for (uint batch = team; batch < count; batch += kInFlight * kTeams) {
        uvec4 values[kInFlight];
        [[unroll]] for (uint i = 0; i < kInFlight; ++i) {
            const uint at = clamp(tile_begin + min(batch + i * kTeams, kTile - 1), oldest, latest);
            const uint stored = stored_position(at);
            const uint start =
                kKind == kBlocks ? keys_start(run.w, head, stored) : at - tile_begin < kPage ? pages.x : pages.y;
            values[i] = load_octet(start, false, stored % kPage, octet);
        }
        [[unroll]] for (uint i = 0; i < kInFlight; ++i) {
            const mat2x4 value = unpack_octet(values[i]);
            const uint slot = batch + i * kTeams;
            [[unroll]] for (uint quad = 0; quad < kQuads; ++quad) {
                const vec4 weights = slot < kTile ? by_position[quad * kTile + slot] : vec4(0);
                [[unroll]] for (uint member = 0; member < 4; ++member) {
                    weighted[8 * quad + 2 * member] += weights[member] * value[0];
                    weighted[8 * quad + 2 * member + 1] += weights[member] * value[1];
                }
            }
        }
    }
}

// One copy serves all queries, since code that runs once takes as long as fetching it does.
void write_query(uint query) {
    const uint thread = gl_LocalInvocationID.x;
    float query_highest, total;
    barrier();
    [[unroll]] for (uint i = 0; i < kQueries; ++i) { // registers cannot be indexed
        if (i == query) {
            by_position[2 * thread] = weighted[2 * i];
            by_position[2 * thread + 1] = weighted[2 * i + 1];
            query_highest = highest[i / 4][i % 4];
            total = totals[i / 4][i % 4];
        }
    }
    barrier();

    for (uint four = thread; four < 2 * kOctets && is_real(query); four += kTile) {
        vec4 sums = vec4(0);
        [[unroll]] for (uint team = 0; team < kTeams; ++team) {
            sums += by_position[2 * team * kOctets + four];
        }
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            if (4 * four + i < kHeadSize) {
                sums[i] = write_element(index_of(query), 4 * four + i, sums[i], query_highest, total);
            }
        }
        queries[query * 2 * kOctets + four] = sums;
    }
}

vec4 unrounded_four(uint index) {
    return queries[index];
}

void hand_over() {
    barrier();
    for (uint i = gl_LocalInvocationID.x; i < kQueries * 2 * kGroups && is_real(i / 2 / kGroups); i += kTile) {
        round_half_group(args.next_operand, index_of(i / 2 / kGroups) * kGroups + i / 2 % kGroups, i % 2, i / 2);
    }
}

// Grid: cached heads, again for every kQueries of a run; runs; splits.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    if (!find_queries()) {
        return;
    }
    const Context context = split_context(kTile);
    const uint oldest = context.oldest;
    const uint latest = context.latest;

    load_queries();
    if (kKind == kCausal && IS_GIVEN(args.keys) && latest >= context.begin && latest < context.end && thread < 2 * kOctets) {
        store_octet(run.x, run.z, run.w, head, thread);
    }
    groupMemoryBarrier();

    [[unroll]] for (uint i = 0; i < 2 * kQueries; ++i) {
        highest[i / 8] = vec4(kBelowAnyScore);
        totals[i / 8] = vec4(0);
        weighted[i] = vec4(0);
    }
    for (uint tile_begin = context.begin; tile_begin < context.end; tile_begin += kTile) {
        barrier();
        const uint at = clamp(tile_begin + thread, oldest, latest);
        vec4 scores[kQuads];
        score(at, at == tile_begin + thread, scores);
        update_softmax(scores);
        add_values(tile_begin, oldest, latest);
    }

    barrier();
    [[unroll]] for (uint quad = 0; quad < kQuads; ++quad) {
        by_position[quad * kTile + thread] = totals[quad];
    }
    reduce_tile(false, totals);
    [[dont_unroll]] for (uint query = 0; query < kQueries; ++query) {
        write_query(query);
    }
    if (IS_GIVEN(args.next_operand) && args.split_count == 1) {
        hand_over();
    }
}
