// What all shaders share. Memory is reached by address, so no descriptor's range limits a tensor.
// Only those for matrix units use subgroups; the others are right at any subgroup width.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require

layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer Words2 { uvec2 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Words4 { uvec4 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Floats { float at[]; };

#define IS_GIVEN(address) (uvec2(address) != uvec2(0))
#define FOUR_OF(floats, index) \
    vec4(floats[4 * (index)], floats[4 * (index) + 1], floats[4 * (index) + 2], floats[4 * (index) + 3])

// The numbers of backplane/graph.h.
const uint kActivationSilu = 0;
const uint kActivationGeluTanh = 1;
const uint kActivationSigmoid = 2;
const uint kActivationGelu = 3;
const uint kActivationSquaredRelu = 4;
const uint kActivationSigmoidRoot = 5;
const uint kRopeAdjacent = 0;
const uint kPage = 64;
const uint kMostChoices = 64;

// The most that every device allows in a workgroup.
const uint kRowThreads = 128;

// Finite, since shaders need not honour infinities.
const float kBelowAnyScore = -1e30;

const float kLargestHalf = 65504;

uint divide_up(uint value, uint unit) {
    return (value + unit - 1) / unit;
}

// So many words on. Constant indices from there become part of a load, which they cannot while
// they are added to one of 32 bits that might wrap.
Words advanced(Words words, uint count) {
    uint carry;
    const uint low = uaddCarry(uvec2(words).x, 4 * count, carry);
    return Words(uvec2(low, uvec2(words).y + carry));
}

// A number that f16 cannot hold becomes NaN, which no later step can take for a right result.
uint to_halves(vec2 pair) {
    return all(lessThanEqual(abs(pair), vec2(kLargestHalf))) ? packHalf2x16(pair) : 0x7e007e00u;
}

// Words that order as the floats do, and give those that are no numbers a place too.
uint order_of(float value) {
    const uint bits = value == 0 ? 0 : floatBitsToUint(value);
    return bits >> 31 != 0 ? ~bits : bits | 0x80000000u;
}

float value_of(uint order) {
    return uintBitsToFloat(order >> 31 != 0 ? order & 0x7fffffffu : ~order);
}

float sigmoid(float x) {
    return 1 / (1 + exp(min(-x, 80.0)));
}

// Some drivers' tanh overflows for large arguments, or loses the small ones.
float soft_cap(float x, float limit) {
    const float u = x / limit;
    return abs(u) < 0.1 ? x * (1 + u * u * (u * u * (2.0 / 15) - 1.0 / 3))
                        : limit * (2 * sigmoid(2 * u) - 1);
}

// A GPU's logarithm is coarse near 1, which would spoil the slowest decays.
float softplus(float x) {
    const float small = exp(-abs(x));
    return max(x, 0) + (small < 0.03 ? small * (1 - small * (0.5 - small / 3)) : log(1 + small));
}

// Shaders have no erf. This is the fit of the CPU's kernels/functions.hpp.
float exact_gelu(float x) {
    const float a = min(abs(x), 12.0);
    const float series = -0.797898254 +
        a * (-0.31817036 + a * (-0.0367929441 + a * (5.46598945e-3 + a * (-4.99100766e-4 + a * 2.01748034e-5))));
    return 0.5 * (x + abs(x) - a * exp(a * series));
}

// With a function of BP_NONE, x stays as it is.
float activate(uint function, float x) {
    switch (function) {
    case kActivationSilu:
        x *= sigmoid(x);
        break;
    case kActivationGeluTanh: // (1 + tanh u) / 2 = sigmoid(2u)
        x *= sigmoid(1.59576912 * (x + 0.044715 * x * x * x));
        break;
    case kActivationSigmoid:
        x = sigmoid(x);
        break;
    case kActivationGelu:
        x = exact_gelu(x);
        break;
    case kActivationSquaredRelu:
        x *= max(x, 0);
        break;
    case kActivationSigmoidRoot:
        x = sigmoid(sign(x) * sqrt(abs(x)));
        break;
    }
    return x;
}

float clamped_gated(float gate, float up, float limit, float slope) {
    gate = min(gate, limit);
    return gate * sigmoid(slope * gate) * (clamp(up, -limit, limit) + 1);
}

struct Rotation {
    uint pairs; // twice their count, plus their pairing; 0 for no rotation
    float scale;
};

// An element of a head, as RoPE sees it.
struct Paired {
    bool turns;
    bool is_second;
    uint pair;
    uint partner;
};

Paired paired(Rotation rotation, uint index) {
    const uint pair_count = rotation.pairs / 2;
    const bool turns = index < 2 * pair_count;
    const bool adjacent = rotation.pairs % 2 == kRopeAdjacent;
    const bool second = adjacent ? index % 2 != 0 : index >= pair_count;
    const uint gap = !turns ? 0 : adjacent ? 1 : pair_count;
    return Paired(turns, second, adjacent ? index / 2 : index - (second ? gap : 0), second ? index - gap : index + gap);
}

// Element `index` of the head that starts at `head`, after a turn of this cosine and sine.
float turned(Rotation rotation, vec2 turn, Floats values, uint head, uint index) {
    const Paired place = paired(rotation, index);
    const float own = values.at[head + index];
    const float partner = values.at[head + place.partner];
    return place.turns ? rotation.scale * (own * turn.x + (place.is_second ? partner : -partner) * turn.y) : own;
}

// The same after RoPE by positions. `angles` is [token][pair] of cosine and sine.
float rotated(Rotation rotation, Floats angles, uint token, Floats values, uint head, uint index) {
    const Paired place = paired(rotation, index);

    // Without a branch, so that the loads of many overlap. Any memory will do for an unused angle.
    Words2 table = Words2(place.turns ? uvec2(angles) : uvec2(values));
    const uint at = place.turns ? token * (rotation.pairs / 2) + place.pair : 0;
    return turned(rotation, uintBitsToFloat(table.at[at]), values, head, index);
}

// These two read a routing, in which each token has `count` choices, numbered on through the tokens.
uint expert_of(Floats routing, uint count, uint choice) {
    return uint(routing.at[choice + choice / count * count]);
}

float share_of(Floats routing, uint count, uint choice) {
    return routing.at[choice + choice / count * count + count];
}

// sort_choices.comp writes blocks of these two words, and then the choices.
const uint kBlockExpert = 0, kBlockLength = 1, kBlockHeader = 2;

// The tokens of one sequence in a step, as StepData lists them.
struct Sequence {
    uint first;
    uint count;
    uint position; // of the first; at 0 its state counts as zero
    uint page;
    uint first_entry; // of its page table
};

Sequence sequence_of(Words sequences, Words page_table, uint index) {
    return Sequence(sequences.at[4 * index], sequences.at[4 * index + 1], sequences.at[4 * index + 2],
                    page_table.at[sequences.at[4 * index + 3]], sequences.at[4 * index + 3]);
}

// See BP_STATE_HISTORY. `longest` is the most tokens of a sequence that can ask for it.
bool wants_history(Sequence sequence, Words page_table, uint longest) {
    return sequence.count >= 2 && sequence.count <= longest && page_table.at[sequence.first_entry + 1] != ~0u;
}

// Returns the page for the state before the sequence's last so many tokens.
uint page_before(Sequence sequence, Words page_table, uint tokens) {
    return page_table.at[sequence.first_entry + tokens];
}
