// Reads the strips of backplane/strips.hpp, a group of 32 columns at a time. With FOUR_ROWS an
// invocation works on four neighbouring rows, as the components of vectors; otherwise on one.
//
// Types are specialization constants, so every branch on them disappears.

const uint kF32 = 0, kF16 = 1, kBF16 = 30;
const uint kQ4_0 = 2, kQ4_1 = 3, kQ5_0 = 6, kQ5_1 = 7, kQ8_0 = 8, kIq4_Nl = 20, kMxfp4 = 39;
const uint kQ2_K = 10, kQ3_K = 11, kQ4_K = 12, kQ5_K = 13, kQ6_K = 14, kIq4_Xs = 23;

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
vec4 brains_of(uvec2 shorts, uint row) { return uintBitsToFloat(shorts.xxyy << uvec4(16, 0, 16, 0) & 0xffff0000u); }
vec4 bytes_of(uint word, uint row) { return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24); }
uvec4 bits_at(uint word, uint row, uint first, uint mask) { return uvec4(word) >> uvec4(0, 8, 16, 24) + first & mask; }
#else
#define ROW_WORDS uint
#define ROW_FLOATS float
#define ROW_SHORTS uint
uint load_words(Words strips, uint offset, uint row) { return strips.at[offset + row]; }
uint load_shorts(Words strips, uint offset, uint row) { return strips.at[offset + row / 2]; }
float halves_of(uint shorts, uint row) { return unpackHalf2x16(shorts >> row % 2 * 16).x; }
float brains_of(uint shorts, uint row) { return uintBitsToFloat(shorts >> row % 2 * 16 << 16); }
float bytes_of(uint word, uint row) { return float(bitfieldExtract(int(word), int(row % 4 * 8), 8)); }
uint bits_at(uint word, uint row, uint first, uint mask) { return word >> row % 4 * 8 + first & mask; }
#endif

bool is_float(uint type) { return type == kF32 || type == kF16 || type == kBF16; }
bool is_super(uint type) { return (type >= kQ2_K && type <= kQ6_K) || type == kIq4_Xs; }
bool is_affine(uint type) { return type == kQ4_1 || type == kQ5_1 || type == kQ2_K || type == kQ4_K || type == kQ5_K; }
bool has_levels(uint type) { return type == kIq4_Nl || type == kIq4_Xs; }
bool is_linear(uint type) { return !has_levels(type) && type != kMxfp4; }

// Whether each half of a group has its own scale and offset.
bool is_halved(uint type) { return type == kQ2_K || type == kQ3_K || type == kQ6_K; }

uint bits_of(uint type) {
    const bool has_five = type == kQ5_0 || type == kQ5_1 || type == kQ5_K;
    return type == kQ2_K ? 2 : type == kQ3_K ? 3 : has_five ? 5 : type == kQ6_K ? 6 : type == kQ8_0 ? 8 : 4;
}

// BP_IQ4_LEVELS plus 128, once in each byte of a word, so that four need no shifts to be joined. Those
// of a byte lie in different banks of shared memory, so any invocations can look up any at once.
shared uint levels[4 * 16];

// The whole workgroup calls this first, if it reads a type that has levels.
void share_levels() {
    const int kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    const uint thread = gl_LocalInvocationID.x;
    if (thread < 4 * 16) {
        levels[thread] = uint(kLevels[thread % 16] + 128) << thread / 16 * 8;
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

// `column` counts on through the strips: strip * padded columns + column.
ROW_FLOATS float_weight(uint type, Words strips, uint column, uint row) {
    if (type == kF32) {
        return uintBitsToFloat(load_words(strips, column * kStripRows, row));
    }
    const ROW_SHORTS shorts = load_shorts(strips, column * (kStripRows / 2), row);
    return type == kF16 ? halves_of(shorts, row) : brains_of(shorts, row);
}

struct Group {
    ROW_WORDS planes[8];
    ROW_SHORTS scale;
    ROW_SHORTS second_scale; // the offset, or the scale of the minimums
    uvec2 factors;           // factor and minimum, or the bytes of both halves, or an exponent
};

// `index` counts on through the strips: strip * groups in a row + group.
Group load_group(uint type, Words strips, uint index, uint row) {
    const uint group_words = kStripRows * bits_of(type);
    const uint scale_words = type == kMxfp4 ? 8 : is_affine(type) ? 32 : 16;
    const uint header_words = scale_words + (type == kIq4_Xs ? 64 : is_super(type) ? 128 : 0);
    const uint block_groups = is_super(type) ? 8 : 1;
    const uint block = index / block_groups * (header_words + block_groups * group_words);
    const uint member = index % block_groups;

    Words planes = advanced(strips, block + header_words + member * group_words + row);
    Group group;
    [[unroll]] for (uint plane = 0; plane < 8; ++plane) {
        if (plane < bits_of(type)) {
            group.planes[plane] = load_words(planes, plane * kStripRows, 0);
        }
    }
    Words scales = advanced(strips, block + row / 2);
    if (type == kMxfp4) {
        group.factors.x = strips.at[block + row / 4];
    } else {
        group.scale = load_shorts(scales, 0, 0);
    }
    if (is_affine(type)) {
        group.second_scale = load_shorts(scales, 16, 0);
    }
    if (is_super(type)) {
        Words factors = advanced(strips, block + scale_words + (is_halved(type) ? 16 : 8) * member + row / 4);
        group.factors.x = factors.at[0];
        if (type != kIq4_Xs) {
            group.factors.y = factors.at[is_halved(type) ? 8 : 64];
        }
    }
    return group;
}

// Four quants, as unsigned bytes.
ROW_WORDS step_quants(uint type, Group group, uint step) {
    if (type == kQ8_0) {
        return group.planes[step] ^ 0x80808080u;
    }
    if (type == kQ6_K) {
        const uint first = step / 4 * 3;
        return step % 4 < 3 ? group.planes[first + step % 4] & 0x3f3f3f3fu
                            : (group.planes[first] >> 6 & 0x03030303u) |
                                  (group.planes[first + 1] >> 4 & 0x0c0c0c0cu) |
                                  (group.planes[first + 2] >> 2 & 0x30303030u);
    }
    if (type == kQ3_K) {
        return step < 6 ? group.planes[step / 2] >> (1 - step % 2) * 3 & 0x07070707u
                        : (group.planes[step % 2] >> 6 & 0x03030303u) |
                              (group.planes[2] >> 4 + step % 2 & 0x04040404u);
    }
    if (type == kQ2_K) {
        return group.planes[step / 4] >> step % 4 * 2 & 0x03030303u;
    }
    if (type == kMxfp4) {
        return mxfp4_levels(group.planes[step % 4], step / 4 * 4);
    }
    if (has_levels(type)) {
        return levels_of(group.planes[step % 4] >> step / 4 * 4);
    }
    const ROW_WORDS nibbles = group.planes[step % 4] >> step / 4 * 4 & 0x0f0f0f0fu;
    return bits_of(type) == 5 ? nibbles | (group.planes[4] >> step & 0x01010101u) << 4 : nibbles;
}

// weight = scale * quant + offset.
ROW_FLOATS scale_of(uint type, Group group, uint half_index, uint row) {
    if (type == kMxfp4) {
        return uintBitsToFloat(bits_at(group.factors.x, row, 0, 0xff) << 23);
    }
    const ROW_FLOATS scale = halves_of(group.scale, row);
    if (type == kQ2_K) {
        return scale * ROW_FLOATS(bits_at(group.factors[half_index], row, 0, 15));
    }
    return is_super(type) ? scale * bytes_of(group.factors[is_halved(type) ? half_index : 0], row) : scale;
}

// The quant that stands for a weight of 0, in a type without offsets of its own.
uint zero_of(uint type) { return is_affine(type) ? 0 : is_linear(type) ? 1 << (bits_of(type) - 1) : 128; }

ROW_FLOATS offset_of(uint type, Group group, uint half_index, uint row) {
    if (!is_affine(type)) {
        return scale_of(type, group, half_index, row) * -float(zero_of(type));
    }
    const ROW_FLOATS second = halves_of(group.second_scale, row);
    if (type == kQ2_K) {
        return -second * ROW_FLOATS(bits_at(group.factors[half_index], row, 4, 15));
    }
    return is_super(type) ? -second * bytes_of(group.factors.y, row) : second;
}

#ifndef FOUR_ROWS
// The four weights of a step. A byte under the exponent of 2^23 is that much more than 2^23, which
// spares the slow conversion from integers.
vec4 step_weights(uint type, Words strips, Group group, uint index, uint step, uint row) {
    if (is_float(type)) {
        const uint column = index * kGroupColumns + 4 * step;
        return vec4(float_weight(type, strips, column, row), float_weight(type, strips, column + 1, row),
                    float_weight(type, strips, column + 2, row), float_weight(type, strips, column + 3, row));
    }
    const uvec4 bytes = uvec4(step_quants(type, group, step)) >> uvec4(0, 8, 16, 24) & 0xffu;
    precise const vec4 quants = uintBitsToFloat(bytes | 0x4b000000u) - 8388608.0;
    return quants * scale_of(type, group, step / 4, row) + offset_of(type, group, step / 4, row);
}
#endif
