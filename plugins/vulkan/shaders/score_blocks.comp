#version 460
// The scores of an indexer. An invocation takes one block's key through all the queries of a run.
// The cache is a latent one, and `partials` gets [run][kQueries tokens][split_count blocks].
#include "common.glsl"
#include "attention.glsl"

// Grid: a block an invocation; runs.
void main() {
    const uvec4 run = args.runs.at[gl_WorkGroupID.y];
    const uint block = gl_GlobalInvocationID.x;
    const uint block_count = (run.z + run.y) / kBlockSize;
    if (block >= block_count || block_count <= kChosenBlocks) {
        return;
    }
    const uint position = (block + 1) * kBlockSize - 1;
    const uint start = keys_start(run.w, 0, position);
    Words4 queries = Words4(uvec2(args.queries));

    float scores[kQueries];
    [[unroll]] for (uint token = 0; token < kQueries; ++token) {
        scores[token] = 0;
    }
    for (uint member = 0; member < kGroupSize; ++member) {
        float sums[kQueries];
        [[unroll]] for (uint token = 0; token < kQueries; ++token) {
            sums[token] = 0;
        }
        for (uint first = 0; first < kOctets; first += 2) {
            [[unroll]] for (uint i = 0; i < 2; ++i) {
                const mat2x4 key = unpack_octet(load_octet(start, true, position % kPage, first + i));
                [[unroll]] for (uint token = 0; token < kQueries; ++token) {
                    const uint query = (run.x + min(token, run.y - 1)) * kGroupSize + member;
                    const uint at = 2 * (query * kOctets + first + i);
                    sums[token] += dot(key[0], uintBitsToFloat(queries.at[at])) +
                                   dot(key[1], uintBitsToFloat(queries.at[at + 1]));
                }
            }
        }
        [[unroll]] for (uint token = 0; token < kQueries; ++token) {
            scores[token] += max(sums[token], 0);
        }
    }
    [[unroll]] for (uint token = 0; token < kQueries; ++token) {
        args.partials.at[(gl_WorkGroupID.y * kQueries + token) * args.split_count + block] = scores[token];
    }
}
