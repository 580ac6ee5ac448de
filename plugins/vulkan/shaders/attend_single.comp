#version 460
// Attention for so few queries that it takes as long as its chain of dependent loads. A workgroup has
// a single query, and all the positions of its split at once, so the softmax needs no rescaling.
#include "common.glsl"
#include "attention.glsl"
#include "head_results.glsl"
#include "queries.glsl"

const uint kThreads = gl_WorkGroupSize.x;
const uint kSpan = 256;               // positions
const uint kParts = kThreads / kSpan; // each scores every kParts-th octet
const uint kInFlight = 4;             // loads

// Each sums the values of every kTeams-th position. More would take longer to add up than they save.
const uint kTeams = kThreads / kOctets < 64 ? kThreads / kOctets : 64;

shared float query[8 * kKeyOctets];
shared uint starts[kSpan];      // of each position's page
shared uint slots[kKind == kBlocks ? kSpan : 1];
shared float scores[kThreads];  // [part][position], and then their sums in the first part
shared uint highest_order;
shared vec4 team_sums[kTeams * 2 * kOctets];
shared float team_totals[kTeams];

uint begin;
uint count; // of positions; 0 in a split that a short sequence does not reach

uvec4 octet_at(bool is_key, uint offset, uint octet) {
    const uint inside = min(offset, max(count, 1) - 1);
    return load_octet(starts[inside], is_key, kKind == kBlocks ? slots[inside] : (begin + inside) % kPage,
                      min(octet, kKeyOctets - 1));
}

float part_of_score(uint offset, uint part) {
    vec4 sums = vec4(0);
    [[dont_unroll]] for (uint batch = part; batch < kKeyOctets && offset < count; batch += kInFlight * kParts) {
        uvec4 keys[kInFlight];
        [[unroll]] for (uint i = 0; i < kInFlight; ++i) {
            keys[i] = octet_at(true, offset, batch + i * kParts);
        }
        [[unroll]] for (uint i = 0; i < kInFlight; ++i) {
            const uint octet = min(batch + i * kParts, kKeyOctets - 1);
            const mat2x4 key = unpack_octet(keys[i]);
            const vec4 products = key[0] * FOUR_OF(query, 2 * octet) + key[1] * FOUR_OF(query, 2 * octet + 1);
            sums += octet == batch + i * kParts ? products : vec4(0);
        }
    }
    return sums.x + sums.y + sums.z + sums.w;
}

// Leaves the scores in shared memory, and returns the highest.
float score() {
    const uint thread = gl_LocalInvocationID.x;
    scores[thread] = part_of_score(thread % kSpan, thread / kSpan);
    barrier();
    if (thread < count) {
        float sum = 0;
        [[unroll]] for (uint part = 0; part < kParts; ++part) {
            sum += scores[part * kSpan + thread];
        }
        sum = args.soft_cap != 0 ? soft_cap(sum, args.soft_cap) : sum;
        scores[thread] = sum;
        atomicMax(highest_order, order_of(sum));
    }
    barrier();
    return value_of(highest_order);
}

uvec4 values[kInFlight];

void load_values(uint first_offset) {
    [[unroll]] for (uint i = 0; i < kInFlight; ++i) {
        values[i] = octet_at(false, first_offset + i * kTeams, gl_LocalInvocationID.x % kOctets);
    }
}

// The team's first values are already loaded.
void sum_values(uint team, float highest) {
    mat2x4 sums = mat2x4(0);
    float total = 0;
    [[dont_unroll]] for (uint batch = team; batch < count; batch += kInFlight * kTeams) {
        if (batch != team) {
            load_values(batch);
        }
        [[unroll]] for (uint i = 0; i < kInFlight; ++i) {
            const uint offset = min(batch + i * kTeams, count - 1);
            const float weight = offset == batch + i * kTeams ? exp(scores[offset] - highest) : 0;
            sums += weight * unpack_octet(values[i]);
            total += weight;
        }
    }
    team_sums[2 * gl_LocalInvocationID.x] = sums[0];
    team_sums[2 * gl_LocalInvocationID.x + 1] = sums[1];
    if (gl_LocalInvocationID.x % kOctets == 0) {
        team_totals[team] = total;
    }
}

// Grid: cached heads, again for every query of a run; runs; splits.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    if (!find_queries()) {
        return;
    }
    const uint position = run.z + token_of(0);
    begin = oldest_visible(position) + gl_WorkGroupID.z * kSpan;
    count = begin <= position ? min(kSpan, position + 1 - begin) : 0;

    // The first invocations store the token, so the last load the query.
    if (thread < kSpan) {
        const uint stored = stored_position(min(begin + thread, position));
        starts[thread] = keys_start(run.w, head, stored);
        if (kKind == kBlocks) {
            slots[thread] = stored % kPage;
        }
    }
    for (uint element = kThreads - 1 - thread; element < 8 * kKeyOctets; element += kThreads) {
        query[element] = query_element(0, element);
    }
    if (kKind == kCausal && IS_GIVEN(args.keys) && begin + count == position + 1 && thread < 2 * kOctets) {
        store_octet(run.x, run.z, run.w, head, thread);
    }
    if (thread == 0) {
        highest_order = order_of(kBelowAnyScore);
    }
    groupMemoryBarrier();
    barrier();

    const uint team = thread / kOctets;
    if (team < kTeams) {
        load_values(team);
    }
    const float highest = score();
    if (team < kTeams) {
        sum_values(team, highest);
    }
    barrier();

    for (uint element = thread; element < kHeadSize; element += kThreads) {
        vec2 sums = vec2(0); // weighted, and total
        [[unroll]] for (uint i = 0; i < kTeams; ++i) {
            sums += vec2(team_sums[i * 2 * kOctets + element / 4][element % 4], team_totals[i]);
        }
        head_results[element] = write_element(index_of(0), element, sums.x, highest, sums.y);
    }
    if (IS_GIVEN(args.next_operand) && args.split_count == 1) {
        hand_over_head(index_of(0));
    }
}
