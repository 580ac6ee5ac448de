// The operand of products with quantized weights. Each 32 columns of a token are twelve words:
//
//     0 to 7   the columns, as signed bytes
//     8        their scale
//     9, 10    the sum of each half
//     11       where the product still has to normalize them, the sum of their squares before the gain

const uint kGroupWords = 12;
const uint kSquaresWord = 11;

// Each shader defines where in shared memory it has the columns, four at a time.
vec4 unrounded_four(uint index);

// Writes one half of a group, whose columns are the `own_group`-th 32 of those.
void round_half_group(Words operand, uint group, uint half_index, uint own_group) {
    vec4 columns[8];
    vec4 highest = vec4(1e-30); // so that zeros can be divided by it
    [[unroll]] for (uint i = 0; i < 8; ++i) {
        columns[i] = unrounded_four(8 * own_group + i);
        highest = max(highest, abs(columns[i]));
    }
    const float largest = max(max(highest.x, highest.y), max(highest.z, highest.w));

    uvec4 words;
    vec4 sums = vec4(0);
    [[unroll]] for (uint i = 0; i < 4; ++i) {
        const vec4 quants = round((half_index == 0 ? columns[i] : columns[4 + i]) * (127 / largest));
        const uvec4 bytes = (uvec4(ivec4(quants)) & 0xffu) << uvec4(0, 8, 16, 24);
        words[i] = bytes.x | bytes.y | bytes.z | bytes.w;
        sums += quants;
    }
    const uint first = group * kGroupWords;
    Words4(operand).at[first / 4 + half_index] = words;
    operand.at[first + 9 + half_index] = floatBitsToUint((sums.x + sums.y + sums.z + sums.w) * (largest / 127));
    if (half_index == 0) {
        operand.at[first + 8] = floatBitsToUint(largest / 127);
    }
}
