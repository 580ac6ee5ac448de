#version 460
// Flash attention. A workgroup takes a few queries that read the same cached head, and goes through
// its split of their context a tile of 128 positions at a time.
#include "common.glsl"
#include "attention.glsl"

const uint kTile = kRowThreads;
const uint kQuads = kQueries / 4;     // queries go four to a vector
const uint kTeams = kTile / kOctets;  // each sums the values of every kTeams-th position
const uint kSegments = kTile / 16;

shared vec4 queries[8 * kOctets * kQuads];   // [element][quad]
shared vec4 by_position[2 * kTile];          // [quad][position]: scores, weights, and last of all sums
shared vec4 by_segment[kQuads * kSegments];

uvec4 run;
uint head;
uint first_query; // within the run: token * group size + member

// The state of the softmax. Every invocation has the same `highest`.
vec4 highest[kQuads];
vec4 totals[kQuads];
vec4 weighted[2 * kQueries];

// Queries past the run's last repeat it.
uint token_of(uint query) {
    return min((first_query + query) / args.group_size, run.y - 1);
}

uint index_of(uint query) {
    return ((run.x + token_of(query)) * args.head_count + head) * args.group_size + (first_query + query) % args.group_size;
}

uint oldest_visible(uint position) {
    return args.window != 0 && position >= args.window ? position + 1 - args.window : 0;
}

void load_queries() {
    for (uint element = gl_LocalInvocationID.x; element < 8 * kOctets; element += kTile) {
        [[unroll]] for (uint quad = 0; quad < kQuads; ++quad) {
            vec4 four;
            [[unroll]] for (uint i = 0; i < 4; ++i) {
                four[i] = rotated(args.query_rotation, args.query_angles, run.x + token_of(4 * quad + i), args.queries,
                                  index_of(4 * quad + i) * kHeadSize, min(element, kHeadSize - 1));
            }
            queries[element * kQuads + quad] = element < kHeadSize ? args.scale * four : vec4(0);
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
void score(uint at, bool is_real, out vec4 scores[kQuads]) {
    [[unroll]] for (uint quad = 0; quad < kQuads; ++quad) {
        scores[quad] = vec4(0);
    }
    const uint start = keys_start(run.w, head, at);
    for (uint batch = 0; batch < kOctets; batch += 8) {
        uvec4 keys[8];
        [[unroll]] for (uint i = 0; i < 8; ++i) {
            keys[i] = load_octet(start, true, at % kPage, min(batch + i, kOctets - 1));
        }
        [[unroll]] for (uint octet = 0; octet < 8; ++octet) {
            if (kOctets % 8 == 0 || batch + octet < kOctets) {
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
        const bool is_seen = is_real && at <= position && at >= oldest_visible(position);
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
    for (uint batch = team; batch < count; batch += 8 * kTeams) {
        uvec4 values[8];
        [[unroll]] for (uint i = 0; i < 8; ++i) {
            const uint at = clamp(tile_begin + min(batch + i * kTeams, kTile - 1), oldest, latest);
            values[i] = load_octet(at - tile_begin < kPage ? pages.x : pages.y, false, at % kPage, octet);
        }
        [[unroll]] for (uint i = 0; i < 8; ++i) {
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

void write_query(uint query, float query_highest, float total) {
    const uint thread = gl_LocalInvocationID.x;
    barrier();
    by_position[2 * thread] = weighted[2 * query];
    by_position[2 * thread + 1] = weighted[2 * query + 1];
    barrier();

    const uint partial = (index_of(query) * args.split_count + gl_WorkGroupID.z) * kPartialSize;
    for (uint element = thread; element < kHeadSize && first_query + query < run.y * args.group_size; element += kTile) {
        float sum = 0;
        for (uint team = 0; team < kTeams; ++team) {
            sum += by_position[2 * team * kOctets + element / 4][element % 4];
        }
        if (args.split_count == 1) {
            write_result(index_of(query), element, sum, query_highest, total);
        } else {
            args.partials.at[partial + element] = sum;
            if (element == 0) {
                args.partials.at[partial + kHeadSize] = query_highest;
                args.partials.at[partial + kHeadSize + 1] = total;
            }
        }
    }
}

// Grid: cached heads, again for every kQueries of a run; runs; splits.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    run = args.runs.at[gl_WorkGroupID.y];
    head = gl_WorkGroupID.x % args.head_count;
    first_query = gl_WorkGroupID.x / args.head_count * kQueries;
    if (first_query >= run.y * args.group_size) {
        return;
    }
    const uint oldest = oldest_visible(run.z + token_of(0));
    const uint latest = run.z + token_of(kQueries - 1);
    const uint split_length = divide_up(latest / kTile + 1 - oldest / kTile, args.split_count) * kTile;
    const uint begin = oldest / kTile * kTile + gl_WorkGroupID.z * split_length;
    const uint end = min(begin + split_length, latest + 1);

    load_queries();
    if (IS_GIVEN(args.keys) && latest >= begin && latest < end && thread < 2 * kOctets) {
        store_octet(run.x, run.z, run.w, head, thread);
    }
    groupMemoryBarrier();

    [[unroll]] for (uint i = 0; i < 2 * kQueries; ++i) {
        highest[i / 8] = vec4(kBelowAnyScore);
        totals[i / 8] = vec4(0);
        weighted[i] = vec4(0);
    }
    for (uint tile_begin = begin; tile_begin < end; tile_begin += kTile) {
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
    [[unroll]] for (uint query = 0; query < kQueries; ++query) {
        write_query(query, highest[query / 4][query % 4], totals[query / 4][query % 4]);
    }
}
