// The part of strips.glsl for the families kCodebook and kTernary, whose steps are not fields of bits.
// A group is loaded as it is stored, and unpack_steps then gives each step a plane. No type that has a
// build of its own needs that, and those builds compile faster without it.

#define CODEBOOK_IF(type, TYPE, codebook, entry_length, index_bits, sign_bits, factor_bits, divisor) \
    type == BP_TYPE_##TYPE ? index_bits | 8 / entry_length << 4 | sign_bits << 8 | factor_bits << 16 | divisor << 24 :
#define CODEBOOK_LENGTH(type) (CODEBOOK_OF(type) == 0 ? 0 : 1u << (CODEBOOK_OF(type) & 15))

// Returns an entry of a format's codebook. The shader that includes this file defines it.
uint codebook_entry(uint format, uint index);

// Returns where in the buffer of all codebooks this one starts.
uint codebook_start(uint format) {
    return (type_of(format) - BP_TYPE_IQ2_XXS) * 2048;
}

// As CodebookLayout in backplane/strips.hpp, which explains the parts of a group.
struct CodebookLayout {
    uint index_planes;
    uint top_bits;
    uint sign_bits;
    uint factor_bits;
    uint divisor;
    uint planes;
    uint hidden_factors;
    uint factors_at;
    uint signs_at;
    uint extra_bytes;
};

CodebookLayout layout_of(uint format) {
    const uint type = type_of(format);
    const uint row = CODEBOOK_OF(type);
    CodebookLayout own;
    own.index_planes = row >> 4 & 3;
    own.top_bits = (row & 15) - 8;
    own.sign_bits = row >> 8 & 255;
    own.factor_bits = row >> 16 & 255;
    own.divisor = row >> 24;
    own.planes = own.index_planes + uint(own.sign_bits >= 28);
    own.hidden_factors = uint(own.sign_bits == 28);
    own.factors_at = 4 * own.index_planes * own.top_bits;
    own.signs_at = own.factors_at + (1 + uint(is_halved(format)) - own.hidden_factors) * own.factor_bits;
    own.extra_bytes = (own.signs_at + (own.sign_bits >= 28 ? 0 : own.sign_bits) + 7) / 8;
    return own;
}

// The extra bytes go to `factors`.
Group load_indices(uint format, Words strips, uint index, uint row) {
    const CodebookLayout own = layout_of(format);
    const uint group_words = own.planes * kStripRows + own.extra_bytes * (kStripRows / 4);
    Words block = advanced(strips, index / 8 * (16 + 8 * group_words));
    Words words = advanced(block, 16 + index % 8 * group_words);
    Group group;
    group.scale = load_shorts(block, 0, row);
    [[unroll]] for (uint i = 0; i < 3; ++i) {
        if (i < own.planes) {
            group.planes[i] = load_words(words, i * kStripRows, row);
        }
        if (i < own.extra_bytes) {
            group.factors[i] = words.at[own.planes * kStripRows + i * (kStripRows / 4) + row / 4];
        }
    }
    return group;
}

// A group's 8 steps lie in up to three planes of five. The digit of its first goes to `factors`.
Group load_trits(Words strips, uint index, uint row) {
    const uint kPlanes = 13;
    Words block = advanced(strips, index / 8 * (16 + kPlanes * kStripRows));
    const uint first = index % 8 * 8;
    Group group;
    group.scale = load_shorts(block, 0, row);
    group.factors.x = first % 5;
    [[unroll]] for (uint i = 0; i < 3; ++i) {
        group.planes[i] = load_words(block, 16 + min(first / 5 + i, kPlanes - 1) * kStripRows, row);
    }
    return group;
}

uint entries_at(uint format, uint index) {
    return codebook_entry(format, index);
}

uvec4 entries_at(uint format, uvec4 indices) {
    return uvec4(codebook_entry(format, indices.x), codebook_entry(format, indices.y),
                 codebook_entry(format, indices.z), codebook_entry(format, indices.w));
}

// Returns the levels, plus 128, of four quants whose low bits and top bits are in these bytes.
// Computing them is faster than a second table.
ROW_WORDS codebook_levels(uint format, ROW_WORDS lows, ROW_WORDS tops) {
    const uint kEach = 0x01010101u;
    if (table_of(format) == kLevelsIQ1) {
        return 8 * lows + 121 * kEach - 2 * tops;
    }
    const ROW_WORDS positive = table_of(format) == kLevelsIQ2     ? 17 * lows + (lows >> 1 & kEach) + 136 * kEach
                               : table_of(format) == kLevelsIQ3_S ? 2 * lows + 129 * kEach
                                                                  : 4 * lows + (lows + kEach >> 3 & kEach) + 130 * kEach;
    return (positive ^ tops * 255) + tops;
}

void look_up_steps(uint format, inout Group group, uint row) {
    const CodebookLayout own = layout_of(format);
    ROW_WORDS extras = ROW_WORDS(0);
    [[unroll]] for (uint i = 0; i < 3; ++i) {
        if (i < own.extra_bytes) {
            extras |= bits_at(group.factors[i], row, 0, 0xff) << 8 * i;
        }
    }
    const ROW_WORDS indices[2] = {group.planes[0], group.planes[1]};
    ROW_WORDS signs = own.sign_bits < 28 ? (extras >> own.signs_at) * (own.sign_bits == 1 ? 0xffffffffu : 0x11111111u)
                      : own.index_planes == 1 ? group.planes[1] : group.planes[2];

    const ROW_WORDS stored = extras >> own.factors_at;
    const uint mask = (1u << own.factor_bits) - 1;
    ROW_WORDS factors[2] = {stored & mask, stored >> own.factor_bits & mask};
    if (own.hidden_factors != 0) {
        ROW_WORDS parity = signs ^ signs << 16;
        parity ^= parity << 8;
        parity ^= parity << 4;
        signs ^= parity & 0xf0000000u;
        factors = ROW_WORDS[](parity >> 28, factors[0]);
    }
    const ROW_FLOATS unit = halves_of(group.scale, row) * (1.0 / float(own.divisor));
    group.scales = ROW_FLOATS[](unit * ROW_FLOATS(2 * factors[0] + 1), unit * ROW_FLOATS(2 * factors[1] + 1));

    ROW_WORDS entries = ROW_WORDS(0);
    [[unroll]] for (uint step = 0; step < 8; ++step) {
        const uint number = own.index_planes == 2 ? step : step / 2;
        if (own.index_planes == 2 || step % 2 == 0) {
            const ROW_WORDS low = (number < 4 ? indices[0] : indices[1]) >> number % 4 * 8 & 0xffu;
            entries = entries_at(format, low | (extras >> number * own.top_bits & (1u << own.top_bits) - 1) << 8);
        }
        const ROW_WORDS lows = own.index_planes == 2 ? entries : entries >> step % 2 * 4 & 0x0f0f0f0fu;
        group.planes[step] = codebook_levels(format, lows, signs >> step % 2 * 4 + step / 2 & 0x01010101u);
    }
}

// Even and odd bytes go apart, so that tripling a fraction carries its next digit into a byte of its own.
void count_out_trits(inout Group group) {
    const uint kEven = 0x00ff00ffu;
    uint digit = group.factors.x;
    const uint power = digit == 4 ? 81 : 0x1b090301u >> 8 * digit & 0xff;
    ROW_WORDS even = (group.planes[0] & kEven) * power;
    ROW_WORDS odd = (group.planes[0] >> 8 & kEven) * power;
    const ROW_WORDS later[2] = {group.planes[1], group.planes[2]};
    [[unroll]] for (uint step = 0; step < 8; ++step, ++digit) {
        if (step != 0 && digit == (step <= 5 ? 5 : 10)) {
            even = later[step <= 5 ? 0 : 1];
            odd = even >> 8;
        }
        even = (even & kEven) * 3;
        odd = (odd & kEven) * 3;
        group.planes[step] = even >> 8 & kEven | odd & ~kEven;
    }
}

// Call this once on a group that was loaded, before its quants or scales are asked for.
void unpack_steps(uint format, inout Group group, uint row) {
#ifndef ONLY_TYPE
    if (family_of(format) == kCodebook) {
        look_up_steps(format, group, row);
    } else if (family_of(format) == kTernary) {
        count_out_trits(group);
    } else if (is_tiny(format)) {
        const ROW_FLOATS scale = is_single(format) ? group.scales[0] : ROW_FLOATS(1);
        [[unroll]] for (uint i = 0; i < 2; ++i) {
            group.scales[i] = scale * uintBitsToFloat((bits_at(group.factors[i], row, 0, 0xff) << 20) + (116 << 23));
        }
    }
#endif
}
