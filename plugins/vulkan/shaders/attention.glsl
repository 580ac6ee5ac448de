// What the attention shaders share. The arguments are AttentionArguments of shader_arguments.hpp.
//
// The cache is [page][head], in octets of f16. Each of those has keys as [octet][slot], since an
// invocation scores one position, and then values as [slot][octet], since it sums one octet.
// Where it is quantized, an octet is eight bytes, and the f32 scales of the keys and then of the
// values follow, each as [group of four octets][slot].
//
// The other kinds of attention differ from the causal one as follows:
//
//     ahead     `extra` tells how many later positions each token sees
//     blocks    `extra` lists each token's blocks; queries.glsl sets them side by side
//     encoder   the cache is in the workspace, and a token's position is its number in the step
//     latent    a page is [slot][octet] of keys, which begin with the values. Here `keys` is the
//               latent, `values` the rotated key, and `extra` the rotated queries

layout(constant_id = 0) const uint kHeadSize = 64;
layout(constant_id = 1) const uint kQueries = 8; // of one workgroup
layout(constant_id = 2) const bool kIsQuantized = false;
layout(constant_id = 3) const uint kHeadCount = 1; // in the cache
layout(constant_id = 4) const uint kGroupSize = 1; // query heads for each of those
layout(local_size_x_id = 5) in;                     // kRowThreads, but for attend_single.comp

const uint kCausal = 0, kAhead = 1, kBlocks = 2, kEncoder = 3, kLatent = 4;
layout(constant_id = 6) const uint kKind = kCausal;
layout(constant_id = 7) const uint kQueryPairs = 0; // as Rotation has them
layout(constant_id = 8) const uint kKeyPairs = 0;
layout(constant_id = 9) const uint kRotatedSize = 0; // what a latent's key has beyond kHeadSize
layout(constant_id = 10) const uint kBlockSize = 1;
layout(constant_id = 11) const uint kChosenBlocks = 1;

const uint kOctets = (kHeadSize + 7) / 8;
const uint kKeyOctets = kOctets + kRotatedSize / 8;
const uint kStoredOctets = kKind == kLatent ? kKeyOctets : 2 * kOctets; // of a position
const uint kGroups = (kOctets + 3) / 4;

// A softmax before its division: the weighted values, the highest score, the total weight.
const uint kPartialSize = kHeadSize + 2;

// Coherent, since in decode a workgroup reads the key that it has just stored.
layout(buffer_reference, std430, buffer_reference_align = 16) coherent buffer Octets { uvec4 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) coherent buffer QuantizedOctets { uvec2 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) coherent buffer Scales { float at[]; };

layout(push_constant) uniform Arguments {
    Words4 runs; // first token, token count, first position, first entry of page_table
    Words page_table;
    Floats queries;
    Floats keys; // null where they are stored already
    Floats values;
    Floats query_angles;
    Floats key_angles;
    Floats sinks;
    Octets cache;
    Floats partials; // [token][query head][split]
    Floats results;
    Words next_operand; // null unless the results are handed over; see Handover
    Floats extra;
    uint split_count;
    uint window;
    float scale;
    float soft_cap;
    float query_rope_scale;
    float key_rope_scale;
} args;

uint keys_start(uint pages, uint head, uint position) {
    const uint page = kKind == kEncoder ? position / kPage : args.page_table.at[pages + position / kPage];
    return (page * kHeadCount + head) * (kStoredOctets + (kIsQuantized ? kGroups : 0)) * kPage;
}

// `start` is what keys_start gave.
uint octet_index(uint start, bool is_key, uint slot, uint octet) {
    return start + (kKind == kLatent ? slot * kKeyOctets + octet : is_key ? octet * kPage + slot : (kPage + slot) * kOctets + octet);
}

uint scale_index(uint start, bool is_key, uint slot, uint octet) {
    return 2 * (start + 2 * kOctets * kPage) + ((is_key ? 0 : kGroups) + octet / 4) * kPage + slot;
}

// For unpack_octet, which is apart so that several loads can be in flight.
uvec4 load_octet(uint start, bool is_key, uint slot, uint octet) {
    if (kKind != kCausal && !kIsQuantized) { // an earlier dispatch has stored it, so it may be cached
        return Words4(uvec2(args.cache)).at[octet_index(start, is_key, slot, octet)];
    }
    if (!kIsQuantized) {
        return args.cache.at[octet_index(start, is_key, slot, octet)];
    }
    return uvec4(QuantizedOctets(uvec2(args.cache)).at[octet_index(start, is_key, slot, octet)],
                 floatBitsToUint(Scales(uvec2(args.cache)).at[scale_index(start, is_key, slot, octet)]), 0);
}

mat2x4 unpack_octet(uvec4 words) {
    if (kIsQuantized) {
        return mat2x4(unpackSnorm4x8(words.x), unpackSnorm4x8(words.y)) * uintBitsToFloat(words.z);
    }
    return mat2x4(unpackHalf2x16(words.x), unpackHalf2x16(words.y), unpackHalf2x16(words.z), unpackHalf2x16(words.w));
}

// As f16.
uvec4 pack_octet(mat2x4 elements) {
    return uvec4(to_halves(elements[0].xy), to_halves(elements[0].zw), to_halves(elements[1].xy),
                 to_halves(elements[1].zw));
}

// From the step's inputs. Padding repeats the last element, and meets zeros in the query.
mat2x4 input_octet(uint token, uint head, bool is_key, uint octet) {
    const uint size = kKind == kLatent && !is_key ? kRotatedSize : kHeadSize;
    const uint first = (token * kHeadCount + head) * size;
    Floats source = Floats(is_key ? uvec2(args.keys) : uvec2(args.values));
    const Rotation rotation = Rotation(is_key ? kKeyPairs : 0, args.key_rope_scale);
    mat2x4 elements;
    [[unroll]] for (uint i = 0; i < 8; ++i) {
        elements[i / 4][i % 4] = rotated(rotation, args.key_angles, token, source, first, min(8 * octet + i, size - 1));
    }
    return elements;
}

// Stores one octet of a key, or for `index` >= kOctets of a value.
void store_octet(uint token, uint position, uint pages, uint head, uint index) {
    const bool is_key = index < kOctets;
    const uint octet = is_key ? index : index - kOctets;
    const uint start = keys_start(pages, head, position);
    const uint at = octet_index(start, is_key, position % kPage, kKind == kLatent ? index : octet);
    const mat2x4 elements = input_octet(token, head, is_key, octet);
    if (!kIsQuantized) {
        args.cache.at[at] = pack_octet(elements);
        return;
    }

    vec4 highest = vec4(1e-30); // so that zeros can be divided by it
    [[unroll]] for (uint i = 0; i < 4; ++i) {
        const mat2x4 sibling = input_octet(token, head, is_key, octet / 4 * 4 + i);
        highest = max(highest, max(abs(sibling[0]), abs(sibling[1])));
    }
    const float scale = max(max(highest.x, highest.y), max(highest.z, highest.w));
    QuantizedOctets(uvec2(args.cache)).at[at] = uvec2(packSnorm4x8(elements[0] / scale), packSnorm4x8(elements[1] / scale));
    if (octet % 4 == 0) {
        Scales(uvec2(args.cache)).at[scale_index(start, is_key, position % kPage, octet)] = scale;
    }
}

// ---- Results. Here `index` counts the queries on through the tokens: token * query heads + head.

// What the weighted values are multiplied by in the end, with the sink counted.
float normalizer(uint index, float highest, float total) {
    const bool has_sink = IS_GIVEN(args.sinks);
    return 1 / (has_sink ? total + exp(min(args.sinks.at[index % (kHeadCount * kGroupSize)] - highest, 80.0)) : total);
}

uint partial_of(uint index, uint split) {
    return (index * args.split_count + split) * kPartialSize;
}

void write_statistics(uint index, float highest, float total) {
    args.partials.at[partial_of(index, gl_WorkGroupID.z) + kHeadSize] = highest;
    args.partials.at[partial_of(index, gl_WorkGroupID.z) + kHeadSize + 1] = total;
}

// Into the results or, where the context is split, the partial. Returns what it wrote.
float write_element(uint index, uint element, float weighted, float highest, float total) {
    const bool is_split = args.split_count > 1;
    const float result = weighted * (is_split ? 1 : normalizer(index, highest, total));
    Floats to = Floats(is_split ? uvec2(args.partials) : uvec2(args.results));
    to.at[(is_split ? partial_of(index, gl_WorkGroupID.z) : index * kHeadSize) + element] = result;
    if (is_split && element == 0) {
        write_statistics(index, highest, total);
    }
    return result;
}
