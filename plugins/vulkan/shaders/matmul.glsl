// What the matmul shaders share. The arguments are LinearArguments of shader_arguments.hpp.
//
// A workgroup computes some columns of a block of results. The blocks are, by kBlocks:
//
//     tokens    consecutive tokens, without experts
//     choice    one choice of an expert by a token
//     sum       one token, whose choices are added up as if they were one long row
//     sorted    choices of the same expert, from sort_choices.comp
//     head      consecutive tokens for one head. Each token makes kChoices choices, one of each head

const uint kTokenBlocks = 0, kChoiceBlocks = 1, kSumBlocks = 2, kSortedBlocks = 3, kHeadBlocks = 4;
const uint kClamped = 0xfffffffeu; // an activation that only a gated matmul has

#ifdef ONLY_TYPE
const uint kMainType = ONLY_TYPE, kGateType = ONLY_TYPE;
#else
layout(constant_id = 0) const uint kMainType = 0;
layout(constant_id = 1) const uint kGateType = 0; // the same where there is no gate
#endif
const uint kMainFormat = FORMAT_OF(kMainType), kGateFormat = FORMAT_OF(kGateType);
layout(constant_id = 2) const uint kBlocks = kTokenBlocks;
layout(constant_id = 3) const uint kBlockSize = 1;
layout(constant_id = 4) const bool kIsGated = false;
layout(constant_id = 5) const uint kActivation = 0;
layout(constant_id = 6) const uint kChoices = 1; // of each token
layout(constant_id = 7) const uint kChoicesPerOperand = 1; // kChoices, or 1 where each choice has its own run
layout(constant_id = 8) const float kClampLimit = 0;
layout(constant_id = 9) const float kClampSlope = 0;
layout(constant_id = 10) const float kEpsilon = 0; // of the norm of an operand that was handed over

// Of low-rank updates: the rows of A, and the used columns of the matrix's B and of the gate's, in eights.
layout(constant_id = 11) const uint kRank = 0;
layout(constant_id = 12) const uint kFirstEight = 0;
layout(constant_id = 13) const uint kEights = 0;
layout(constant_id = 14) const uint kGateFirstEight = 0;
layout(constant_id = 15) const uint kGateEights = 0;

layout(push_constant) uniform Arguments {
    Words strips;
    Floats bias;
    Words4 operand;
    Words gate_strips;
    Floats gate_bias;
    Words4 gate_operand; // tiles have one operand for both, and here the scales of its rows
    Floats residual;
    Floats results;
    Floats routing; // or the sorted blocks, or the results of reduce.comp
    Words next_operand; // see Handover; tiles have here Weight::Piece::scale of both matrices
    Floats next_gain;
    uint rows;
    uint result_stride;
    uint tokens;
    uint group_count; // in a row
    Words4 expansion; // the B of an update, as rows of f16
    Words4 gate_expansion;
    Words codebooks;
} args;

uint sorted_word(uint index) {
    return Words(args.routing).at[gl_WorkGroupID.x * (kBlockHeader + kBlockSize) + index];
}

// The blocks of a head follow each other, so that they find its matrix in the cache.
uint blocks_of_a_head() {
    return gl_NumWorkGroups.x / kChoices;
}

uint first_member() {
    return (kBlocks == kHeadBlocks ? gl_WorkGroupID.x % blocks_of_a_head() : gl_WorkGroupID.x) * kBlockSize;
}

uint block_length() {
    return kBlocks == kTokenBlocks || kBlocks == kHeadBlocks ? min(kBlockSize, args.tokens - first_member())
           : kBlocks == kSortedBlocks ? sorted_word(kBlockLength)
                                      : 1;
}

// The token or choice that a member of the block is. Members past the last repeat it.
uint result_of(uint member) {
    const uint place = min(member, block_length() - 1);
    return kBlocks == kSortedBlocks ? sorted_word(kBlockHeader + place)
           : kBlocks == kHeadBlocks ? (first_member() + place) * kChoices + gl_WorkGroupID.x / blocks_of_a_head()
                                    : first_member() + place;
}

// Its first run of columns in the operand.
uint operand_of(uint member) {
    return kBlocks == kTokenBlocks ? result_of(member)
           : kBlocks == kSumBlocks ? result_of(member) * kChoices
                                   : result_of(member) / kChoicesPerOperand;
}

// Only the block of a sum has several runs of columns, each with an expert and a share.
const uint kRuns = kBlocks == kSumBlocks ? kChoices : 1;

uint run_expert(uint run) {
    return kBlocks == kTokenBlocks    ? 0
           : kBlocks == kSortedBlocks ? sorted_word(kBlockExpert)
           : kBlocks == kHeadBlocks   ? gl_WorkGroupID.x / blocks_of_a_head()
                                      : expert_of(args.routing, kChoices, gl_WorkGroupID.x * kRuns + run);
}

float run_share(uint run) {
    return kBlocks == kSumBlocks ? share_of(args.routing, kChoices, gl_WorkGroupID.x * kRuns + run) : 1;
}

// The index, as load_group takes it, of a row's first group.
uint first_group_of(uint expert, uint row) {
    return (expert * divide_up(args.rows, kStripRows) + row / kStripRows) * args.group_count;
}

float bias_of(Floats biases, uint row) {
    float bias = 0;
    [[unroll]] for (uint run = 0; run < kRuns; ++run) {
        bias += run_share(run) * biases.at[run_expert(run) * args.result_stride + row];
    }
    return bias;
}

// Returns the biases of the matmul and of its gate, like the `sums` below.
vec2 biases_of(uint row) {
    return vec2(IS_GIVEN(args.bias) ? bias_of(args.bias, row) : 0,
                IS_GIVEN(args.gate_bias) ? bias_of(args.gate_bias, row) : 0);
}

float update_of(Words4 expansion, uint first_eight, uint eights, uint member, uint row) {
    Words4 weights = Words4(advanced(Words(expansion), row * (kRank / 2) + 4 * first_eight));
    Words4 reduced = Words4(advanced(Words(args.routing), result_of(member) * kRank + 8 * first_eight));
    float sum = 0;
    [[unroll]] for (uint i = 0; i < eights; ++i) {
        const uvec4 halves = weights.at[i];
        sum += dot(vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)), uintBitsToFloat(reduced.at[2 * i])) +
               dot(vec4(unpackHalf2x16(halves.z), unpackHalf2x16(halves.w)), uintBitsToFloat(reduced.at[2 * i + 1]));
    }
    return sum;
}

// Likewise for what the updates add.
vec2 updates_of(uint member, uint row) {
    return vec2(update_of(args.expansion, kFirstEight, kEights, member, row),
                update_of(args.gate_expansion, kGateFirstEight, kGateEights, member, row));
}

float activated(vec2 sums) {
    if (kActivation == kClamped) {
        return clamped_gated(sums.y, sums.x, kClampLimit, kClampSlope);
    }
    return kIsGated ? activate(kActivation, sums.y) * sums.x : activate(kActivation, sums.x);
}
