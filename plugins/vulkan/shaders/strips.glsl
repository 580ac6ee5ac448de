// Reads the strips of backplane/strips.hpp, a group of 32 columns at a time. With FOUR_ROWS an
// invocation works on four neighbouring rows, as the components of vectors; otherwise on one.
//
// A `format` is a word with one row of the table in backplane/blocks.h, as FORMAT_OF(type) makes it.
// Types are constants when a pipeline is compiled, so every branch on a format disappears.
#include "formats.glsl"

// A row with a family, a scaling or levels that are not named here does not compile.
const uint kFloat = 0, kLinear = 1, kLevels = 2, kTernary = 3, kCodebook = 4;
const uint kNone = 0, kHalf = 1, kAffine = 2, kPower = 3, kZeroPoint = 4, kSingle = 5, kSuperOdd = 6, kTiny = 7,
           kSingleTiny = 8, kSuper = 9, kSuperAffine = 10, kSuperNibbles = 11;
const uint kLevelsNO = 0, kLevelsIQ4 = 1, kLevelsMXFP4 = 2, kLevelsSIGN = 3, kLevelsIQ1 = 4, kLevelsIQ2 = 5,
           kLevelsIQ3_XXS = 6, kLevelsIQ3_S = 7;

#define FORMAT_IF(type, TYPE, name, block, length, bytes, family, bits, zero, scaling, group, levels) \
    type == BP_TYPE_##TYPE ? k##family | k##scaling << 3 | uint(group == 16) << 7 | length / 32 << 8 | \
                             bits % 16 << 12 | zero << 16 | kLevels##levels << 24 | BP_TYPE_##TYPE % 32 << 27 :

uint family_of(uint format) { return format & 7; }
uint scaling_of(uint format) { return format >> 3 & 15; }
bool is_halved(uint format) { return (format >> 7 & 1) != 0; } // each half of a group has its own scale
uint block_groups_of(uint format) { return format >> 8 & 15; }
uint bits_of(uint format) { return format >> 12 & 15; } // of a quant
uint table_of(uint format) { return format >> 24 & 7; }
uint type_of(uint format) { return format >> 27; } // of floats of 16 bits or more, and of codebooks

// The quant of a weight of 0.
uint zero_of(uint format) {
    return table_of(format) == kLevelsNO ? format >> 16 & 255 : table_of(format) == kLevelsSIGN ? 1 : 128;
}

bool is_float(uint format) { return scaling_of(format) == kNone; }
bool is_super(uint format) { return scaling_of(format) >= kSuper; }
bool is_tiny(uint format) { return scaling_of(format) == kTiny || scaling_of(format) == kSingleTiny; }
bool is_single(uint format) { return scaling_of(format) == kSingle || scaling_of(format) == kSingleTiny; }
bool is_affine(uint format) {
    return scaling_of(format) == kAffine || scaling_of(format) == kZeroPoint || scaling_of(format) >= kSuperAffine;
}
bool shares_levels(uint format) { return table_of(format) == kLevelsIQ4; }

const uint kStripRows = 32;
const uint kGroupColumns = 32;

// Offsets are in words, and name the field of row 0. Loading and taking apart are separate, so that
// a load need not be waited for at once.
#ifdef FOUR_ROWS
#define ROW_WORDS uvec4
#define ROW_FLOATS vec4
#define ROW_SHORTS uvec2
uvec4 load_words(Words strips, uint offset, uint row) { return Words4(strips).at[(offset + row) / 4]; }
uvec2 load_shorts(Words strips, uint offset, uint row) { return Words2(strips).at[offset / 2 + row / 4]; }
vec4 halves_of(uvec2 shorts, uint row) { return vec4(unpackHalf2x16(shorts.x), unpackHalf2x16(shorts.y)); }
vec4 bf16_of(uvec2 shorts, uint row) { return uintBitsToFloat(shorts.xxyy << uvec4(16, 0, 16, 0) & 0xffff0000u); }
vec4 bytes_of(uint word, uint row) { return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24); }
uvec4 bits_at(uint word, uint row, uint first, uint mask) { return uvec4(word) >> uvec4(0, 8, 16, 24) + first & mask; }
#else
#define ROW_WORDS uint
#define ROW_FLOATS float
#define ROW_SHORTS uint
uint load_words(Words strips, uint offset, uint row) { return strips.at[offset + row]; }
uint load_shorts(Words strips, uint offset, uint row) { return strips.at[offset + row / 2]; }
float halves_of(uint shorts, uint row) { return unpackHalf2x16(shorts >> row % 2 * 16).x; }
float bf16_of(uint shorts, uint row) { return uintBitsToFloat(shorts >> row % 2 * 16 << 16); }
float bytes_of(uint word, uint row) { return float(bitfieldExtract(int(word), int(row % 4 * 8), 8)); }
uint bits_at(uint word, uint row, uint first, uint mask) { return word >> row % 4 * 8 + first & mask; }
#endif

// BP_IQ4_LEVELS plus 128, once in each byte of a word, so that four need no shifts to be joined. Those
// of a byte lie in different banks of shared memory, so any invocations can look up any at once.
shared uint levels[4 * 16];

// The whole workgroup calls this first, if shares_levels is true of a format that it reads.
void share_levels() {
    const int kTable[16] = BP_IQ4_LEVELS;
    const uint thread = gl_LocalInvocationID.x;
    if (thread < 4 * 16) {
        levels[thread] = uint(kTable[thread % 16] + 128) << thread / 16 * 8;
    }
    barrier();
}

uint levels_of(uint nibbles) {
    const uint bytes = nibbles & 0x0f0f0f0fu;
    return levels[bitfieldExtract(bytes, 0, 8)] | levels[bitfieldExtract(bytes, 8, 8) + 16] |
           levels[bitfieldExtract(bytes, 16, 8) + 32] | levels[(bytes >> 24) + 48];
}

uvec4 levels_of(uvec4 nibbles) {
    return uvec4(levels_of(nibbles.x), levels_of(nibbles.y), levels_of(nibbles.z), levels_of(nibbles.w));
}

// BP_MXFP4_LEVELS plus 128, for the nibbles that are `shift` bits up in each byte. Computing them is
// faster than a table: under the sign, 0 to 4 stand for themselves, and 5, 6 and 7 for 6, 8 and 12.
ROW_WORDS mxfp4_levels(ROW_WORDS nibbles, uint shift) {
    const ROW_WORDS past_four = nibbles & (nibbles >> 2 & 0x11111111u) * 3;
    const ROW_WORDS magnitudes = (nibbles & 0x77777777u) + past_four + (past_four * 2 & past_four & 0x22222222u);
    const ROW_WORDS signs = nibbles >> shift + 3 & 0x01010101u;
    return ((magnitudes >> shift & 0x0f0f0f0fu | 0x80808080u) ^ signs * 255) + signs;
}

// Returns bytes 0 and 2 of a word of 8-bit floats, and bytes 1 and 3, as f16 that are 256 times smaller.
uvec2 e4m3_halves(uint word) {
    return uvec2(word << 8, word) & 0x80008000u | uvec2(word << 7, word >> 1) & 0x3f803f80u;
}

vec4 e4m3_256ths(uint word) {
    const uvec2 halves = e4m3_halves(word);
    return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)).xzyw;
}

// `column` counts on through the strips: strip * padded columns + column.
ROW_FLOATS float_weight(uint format, Words strips, uint column, uint row) {
#ifndef ONLY_TYPE
    if (bits_of(format) == 8) {
        const vec4 four = 256 * e4m3_256ths(strips.at[column * (kStripRows / 4) + row / 4]);
#ifdef FOUR_ROWS
        return four;
#else
        return four[row % 4];
#endif
    }
#endif
    if (type_of(format) == BP_TYPE_F32) {
        return uintBitsToFloat(load_words(strips, column * kStripRows, row));
    }
    const ROW_SHORTS shorts = load_shorts(strips, column * (kStripRows / 2), row);
    return type_of(format) == BP_TYPE_F16    ? halves_of(shorts, row)
           : type_of(format) == BP_TYPE_BF16 ? bf16_of(shorts, row)
                                             : ROW_FLOATS(uintBitsToFloat(0x7fc00000u)); // NaN
}

struct Group {
    ROW_WORDS planes[8];
    ROW_SHORTS scale;
    ROW_SHORTS second_scale; // the offset, the zero point, or the scale of the minimums
    uvec3 factors;           // factor and minimum, or the bytes of both halves, or an exponent; see unpack_steps
    ROW_FLOATS scales[2];    // of both halves, for the scalings from kSingle to kSingleTiny
};

#include "packed_steps.glsl"

// `index` counts on through the strips: strip * groups in a row + group.
Group load_group(uint format, Words strips, uint index, uint row) {
#ifndef ONLY_TYPE
    if (family_of(format) == kCodebook) {
        return load_indices(format, strips, index, row);
    }
    if (family_of(format) == kTernary) {
        return load_trits(strips, index, row);
    }
#endif
    const uint group_words = kStripRows * bits_of(format);
    const uint scale_words = scaling_of(format) == kPower ? 8 : scaling_of(format) == kTiny ? 0
                             : is_affine(format) || is_single(format) ? 32 : 16;
    const bool has_factors = is_super(format) || is_tiny(format);
    const bool has_two_bytes = is_halved(format) || is_affine(format); // of factors, in each group
    const uint block_groups = block_groups_of(format);
    const uint header_words = scale_words + block_groups * (!has_factors ? 0 : has_two_bytes ? 16 : 8);
    const uint block = index / block_groups * (header_words + block_groups * group_words);
    const uint member = index % block_groups;

    Words planes = advanced(strips, block + header_words + member * group_words + row);
    Group group;
    [[unroll]] for (uint plane = 0; plane < 8; ++plane) {
        if (plane < bits_of(format)) {
            group.planes[plane] = load_words(planes, plane * kStripRows, 0);
        }
    }
    Words scales = advanced(strips, block + row / 2);
    if (scaling_of(format) == kPower) {
        group.factors.x = strips.at[block + row / 4];
    } else if (is_single(format)) {
        group.scales[0] = uintBitsToFloat(load_words(strips, block, row));
    } else if (!is_tiny(format)) {
        group.scale = load_shorts(scales, 0, 0);
    }
    if (is_affine(format)) {
        group.second_scale = load_shorts(scales, 16, 0);
    }
    if (has_factors) {
        Words factors = advanced(strips, block + scale_words + (is_halved(format) ? 16 : 8) * member + row / 4);
        group.factors.x = factors.at[0];
        if (has_two_bytes) {
            group.factors.y = factors.at[is_halved(format) ? 8 : 64];
        }
    }
    return group;
}

// Returns four quants, as unsigned bytes. The group has been through unpack_steps.
ROW_WORDS step_quants(uint format, Group group, uint step) {
    if (family_of(format) >= kTernary) {
        return group.planes[step];
    }
    if (bits_of(format) == 1) {
        return (group.planes[0] >> step & 0x01010101u) << 1;
    }
    if (bits_of(format) == 8) {
        return group.planes[step] ^ 0x80808080u;
    }
    if (bits_of(format) == 6) {
        const uint first = step / 4 * 3;
        return step % 4 < 3 ? group.planes[first + step % 4] & 0x3f3f3f3fu
                            : (group.planes[first] >> 6 & 0x03030303u) |
                                  (group.planes[first + 1] >> 4 & 0x0c0c0c0cu) |
                                  (group.planes[first + 2] >> 2 & 0x30303030u);
    }
    if (bits_of(format) == 3) {
        return step < 6 ? group.planes[step / 2] >> (1 - step % 2) * 3 & 0x07070707u
                        : (group.planes[step % 2] >> 6 & 0x03030303u) |
                              (group.planes[2] >> 4 + step % 2 & 0x04040404u);
    }
    if (bits_of(format) == 2) {
        return group.planes[step / 4] >> step % 4 * 2 & 0x03030303u;
    }
    if (table_of(format) == kLevelsMXFP4) {
        return mxfp4_levels(group.planes[step % 4], step / 4 * 4);
    }
    if (shares_levels(format)) {
        return levels_of(group.planes[step % 4] >> step / 4 * 4);
    }
    const ROW_WORDS nibbles = group.planes[step % 4] >> step / 4 * 4 & 0x0f0f0f0fu;
    return bits_of(format) == 5 ? nibbles | (group.planes[4] >> step & 0x01010101u) << 4 : nibbles;
}

// weight = scale * quant + offset.
ROW_FLOATS scale_of(uint format, Group group, uint half_index, uint row) {
    if (scaling_of(format) == kPower) {
        return uintBitsToFloat(bits_at(group.factors.x, row, 0, 0xff) << 23);
    }
    if (scaling_of(format) >= kSingle && scaling_of(format) <= kSingleTiny) {
        return group.scales[is_halved(format) ? half_index : 0];
    }
    const ROW_FLOATS scale = halves_of(group.scale, row);
    if (scaling_of(format) == kSuperNibbles) {
        return scale * ROW_FLOATS(bits_at(group.factors[half_index], row, 0, 15));
    }
    return is_super(format) ? scale * bytes_of(group.factors[is_halved(format) ? half_index : 0], row) : scale;
}

ROW_FLOATS offset_of(uint format, Group group, uint half_index, uint row) {
    if (!is_affine(format)) {
        return scale_of(format, group, half_index, row) * -float(zero_of(format));
    }
    const ROW_FLOATS second = halves_of(group.second_scale, row);
    if (scaling_of(format) == kZeroPoint) {
        return -second * halves_of(group.scale, row);
    }
    if (scaling_of(format) == kSuperNibbles) {
        return -second * ROW_FLOATS(bits_at(group.factors[half_index], row, 4, 15));
    }
    return is_super(format) ? -second * bytes_of(group.factors.y, row) : second;
}

#ifndef FOUR_ROWS
// Returns the four weights of a step. A byte under the exponent of 2^23 is that much more than 2^23,
// which spares the slow conversion from integers.
vec4 step_weights(uint format, Words strips, Group group, uint index, uint step, uint row) {
    if (is_float(format)) {
        const uint column = index * kGroupColumns + 4 * step;
        return vec4(float_weight(format, strips, column, row), float_weight(format, strips, column + 1, row),
                    float_weight(format, strips, column + 2, row), float_weight(format, strips, column + 3, row));
    }
#ifndef ONLY_TYPE
    if (family_of(format) == kFloat) {
        return 256 * e4m3_256ths(group.planes[step]) * scale_of(format, group, 0, row);
    }
#endif
    const uvec4 bytes = uvec4(step_quants(format, group, step)) >> uvec4(0, 8, 16, 24) & 0xffu;
    precise const vec4 quants = uintBitsToFloat(bytes | 0x4b000000u) - 8388608.0;
    return quants * scale_of(format, group, step / 4, row) + offset_of(format, group, step / 4, row);
}
#endif
