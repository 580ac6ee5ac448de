// How the shaders for matrix units expand weights to f16. An invocation has one row. Its weights are
// divided by a power of two that brings them into the range of f16, and the sums are multiplied by that.

uvec2 strips;
float inverse_scale;
uint row; // in its strip
uint first_group;

// The f16 of 1024 and of 64, each twice. They are kept from looking constant, since an instruction can
// combine one constant, the mask, with a register but not with another.
uvec2 exponents;

vec2 matrix_scales() {
    return uintBitsToFloat(uvec2(args.next_operand));
}

// The whole workgroup calls this first.
void take_row(bool is_gate, uint matrix_row) {
    if (shares_levels(kMainFormat) || shares_levels(kGateFormat)) {
        share_levels();
    }
    strips = is_gate ? uvec2(args.gate_strips) : uvec2(args.strips);
    inverse_scale = 1 / (is_gate ? matrix_scales().y : matrix_scales().x);
    row = matrix_row % kStripRows;
    first_group = first_group_of(run_expert(0), matrix_row);
    exponents = uvec2(0x64006400u, 0x54005400u) + (args.rows >> 31);
}

// Shared memory has no room for codebooks, and a lookup serves all the tokens.
uint codebook_entry(uint format, uint index) {
    return args.codebooks.at[codebook_start(format) + index];
}

// The four weights of a step, in the order 0, 2, 1, 3. A quant becomes f16 as the low bits of a
// power of two, which is then taken off again.
uvec2 step_halves(uint format, Group group, uint index, uint step) {
    if (is_float(format)) {
        const vec4 weights = step_weights(format, Words(strips), group, index, step, row) * (type_of(format) == BP_TYPE_F16 ? 1 : inverse_scale);
        return uvec2(packHalf2x16(weights.xz), packHalf2x16(weights.yw));
    }
#ifndef ONLY_TYPE
    if (family_of(format) == kFloat) {
        const f16vec2 factor = f16vec2(256 * (scale_of(format, group, 0, row) * inverse_scale));
        const uvec2 pairs = e4m3_halves(group.planes[step]);
        return uvec2(packFloat2x16(unpackFloat2x16(pairs.x) * factor), packFloat2x16(unpackFloat2x16(pairs.y) * factor));
    }
#endif
    // Plain nibbles are taken where they lie, the upper ones with the lower exponent.
    const bool has_nibbles = bits_of(format) == 4 && family_of(format) == kLinear;
    const bool is_upper = has_nibbles && step >= 4;
    const uint word = has_nibbles ? group.planes[step % 4] : step_quants(format, group, step);
    const uint mask = is_upper ? 0x00f000f0u : has_nibbles ? 0x000f000fu : 0x00ff00ffu;
    const uvec2 biased = uvec2(word, word >> 8) & mask | exponents[is_upper ? 1 : 0];

    const f16vec2 scale = f16vec2(scale_of(format, group, step / 4, row) * inverse_scale);
    const f16vec2 offset = f16vec2(offset_of(format, group, step / 4, row) * inverse_scale);
    uvec2 halves;
    [[unroll]] for (uint i = 0; i < 2; ++i) {
        precise const f16vec2 quants = unpackFloat2x16(biased[i]) - float16_t((is_upper ? 64 : 1024) + zero_of(format));
        halves[i] = packFloat2x16(is_affine(format) ? fma(quants, scale, offset) : quants * scale);
    }
    return halves;
}

// Writes the 32 weights of the group with that index into four places of the shader's `staged`.
void expand(uint format, Group group, uint index, uint to) {
    unpack_steps(format, group, row);
    [[unroll]] for (uint octet = 0; octet < 4; ++octet) {
        staged[to + octet] =
            uvec4(step_halves(format, group, index, 2 * octet), step_halves(format, group, index, 2 * octet + 1));
    }
}
