// What the attention shaders share. The arguments are AttentionArguments of shader_arguments.hpp.
//
// The cache is [page][head], in octets of f16. Each of those has keys as [octet][slot], since an
// invocation scores one position, and then values as [slot][octet], since it sums one octet.

layout(constant_id = 0) const uint kHeadSize = 64;
layout(constant_id = 1) const uint kQueries = 8; // of one workgroup
layout(local_size_x = kRowThreads) in;

const uint kOctets = (kHeadSize + 7) / 8;

// A softmax before its division: the weighted values, the highest score, the total weight.
const uint kPartialSize = kHeadSize + 2;

// Coherent, since in decode a workgroup reads the key that it has just stored.
layout(buffer_reference, std430, buffer_reference_align = 16) coherent buffer Octets { uvec4 at[]; };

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
    uint head_count;
    uint group_size; // query heads for each cached head
    uint split_count;
    uint window;
    float scale;
    float soft_cap;
    Rotation query_rotation;
    Rotation key_rotation;
} args;

uint keys_start(uint pages, uint head, uint position) {
    const uint page = args.page_table.at[pages + position / kPage];
    return (page * args.head_count + head) * 2 * kOctets * kPage;
}

// Stores one octet of a key, or for `index` >= kOctets of a value.
void store_octet(uint token, uint position, uint pages, uint head, uint index) {
    const uint first = (token * args.head_count + head) * kHeadSize;
    const bool is_key = index < kOctets;
    const uint octet = index % kOctets;
    Floats source = Floats(is_key ? uvec2(args.keys) : uvec2(args.values));
    const Rotation rotation = Rotation(is_key ? args.key_rotation.pairs : 0, args.key_rotation.scale);
    float elements[8];
    [[unroll]] for (uint i = 0; i < 8; ++i) {
        const uint element = min(8 * octet + i, kHeadSize - 1); // padding meets zeros in the query
        elements[i] = rotated(rotation, args.key_angles, token, source, first, element);
    }
    const uint slot = position % kPage;
    const uint offset = is_key ? octet * kPage + slot : (kPage + slot) * kOctets + octet;
    args.cache.at[keys_start(pages, head, position) + offset] =
        uvec4(to_halves(vec2(elements[0], elements[1])), to_halves(vec2(elements[2], elements[3])),
              to_halves(vec2(elements[4], elements[5])), to_halves(vec2(elements[6], elements[7])));
}

// `query` counts on through the tokens: token * query heads + head.
void write_result(uint query, uint element, float weighted, float highest, float total) {
    if (IS_GIVEN(args.sinks)) {
        total += exp(min(args.sinks.at[query % (args.head_count * args.group_size)] - highest, 80.0));
    }
    args.results.at[query * kHeadSize + element] = weighted / total;
}
